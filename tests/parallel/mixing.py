"""Modules whose samples mix, or that cannot be cut as they are called. They run with workers and under torchrun."""

import copy
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import cross_entropy as cross_entropy_by_name
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import torchrelay as tr
from tests.parallel.models import Lambda, quiet, state, triplet_loss

ROWS = 12
CASES = {}


class Spy(nn.Linear):
    """Prints how many rows it is given."""

    def forward(self, x):
        print(len(x), flush=True)
        return super().forward(x)


class Unseen(nn.Module):
    """Mixes only in batches that are larger than any that the check tries."""

    def forward(self, x):
        return x - x.mean(0) if len(x) > 20 else x


def case(function):
    """It gets the body's features and the labels, and may return a loss."""
    CASES[function.__name__] = lambda: Lambda(function)


def layer(cls):
    CASES[cls.__name__] = cls


@layer
class memory_bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.randn(30, 4))

    def forward(self, h, y):
        scores = h @ self.queue.clone().T
        self.queue.copy_(torch.cat([h.detach(), self.queue])[:30])
        return scores


@layer
class large_bank_by_index(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(1 << 17, 4))

    def forward(self, h, y):
        self.bank.index_add_(0, y, h.detach())
        return h


@layer
class codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(5, 4))

    def forward(self, h, y):
        chosen = F.one_hot(torch.cdist(h, self.codes).argmin(1), 5).to(h.dtype)
        quantised = chosen @ self.codes
        self.codes.data.lerp_(chosen.T @ h.detach() / (chosen.sum(0)[:, None] + 1), 0.1)
        return h + (quantised - h).detach()


@layer
class observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantise = torch.ao.quantization.FakeQuantize()

    def forward(self, h, y):
        return self.quantise(h.float()).to(h.dtype)


@layer
class rare_write(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("events", torch.zeros(()))

    def forward(self, h, y):
        self.calls += 1
        if self.calls > 2 and (y == 2).any():
            self.events += (y == 2).sum()
        return h


@layer
class counts_rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.full((), 1e6))

    def forward(self, h, y):
        self.seen += len(h)
        return h


@layer
class hidden_state(nn.GRUCell):
    def __init__(self):
        super().__init__(4, 4)
        self.hidden = None

    def forward(self, h, y):
        self.hidden = (h := super().forward(h, self.hidden)).detach()
        return h


@layer
class held_generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator(torch.get_default_device()).manual_seed(0)

    def forward(self, h, y):
        return h + torch.randn(h.shape, generator=self.generator)


@layer
class padding_before_batch_norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm = nn.GRU(1, 3, batch_first=True), nn.BatchNorm1d(3)

    def forward(self, h, y):
        packed = pack_padded_sequence(h[..., None], y.cpu() + 1, batch_first=True, enforce_sorted=False)
        return self.norm(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0].mT)[..., 0]


@layer
class batch_norm_of_shared_values(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres, self.norm = nn.Parameter(torch.randn(3, 4)), nn.BatchNorm1d(4)

    def forward(self, h, y):
        return h @ self.norm(self.centres).T


@layer
class scale_grad_by_freq(nn.Embedding):
    def __init__(self):
        super().__init__(3, 4, scale_grad_by_freq=True)

    def forward(self, h, y):
        return h * super().forward(y)


@layer
class mixing_under_a_checkpoint(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), Lambda(lambda self, h: h.softmax(0)))

    def forward(self, h, y):
        return checkpoint(self.block, h, use_reentrant=False)


@layer
class switched_on_later(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, h, y):
        self.calls += 1
        return h - h.mean(0) if self.calls > 2 else h


@layer
class experts_with_a_balancing_loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(4, 2), nn.ModuleList(nn.Linear(4, 3) for _ in range(2))

    def forward(self, h, y):
        chances, scores = self.gate(h - h.detach().mean(1, keepdim=True)).softmax(1), h.new_zeros(len(h), 3)
        chosen = F.one_hot(chances.argmax(1), 2)
        for mask, expert in zip(chosen.T.bool(), self.experts, strict=True):
            scores[mask] = expert(h[mask])
        return F.cross_entropy(scores, y) + (chosen.to(h.dtype).mean(0) * chances.mean(0)).sum()


@case
def minibatch_statistics(self, h, y):
    return torch.cat([h, h.std(0).expand_as(h)], 1)


@case
def contrastive_loss(self, h, y):
    return F.cross_entropy(h[:, :2] @ h[:, 2:].T, torch.arange(len(h)))


@case
def triplets(self, h, y):
    return triplet_loss(h, y)


@case
def hardest_rows(self, h, y):
    return h.square().sum(1).topk(7).values.mean()


@case
def rows_in_groups(self, h, y):
    return h + h.view(-1, 4, 4).mean(1).repeat_interleave(4, 0)


def ignoring(y):
    return y.where(y != 2, -100)


@case
def padded_loss(self, h, y):
    return F.cross_entropy(h, ignoring(y))


@case
def padded_loss_imported_by_name(self, h, y):
    return 0.5 * cross_entropy_by_name(h, ignoring(y), label_smoothing=0.1)


@case
def weighted_classes(self, h, y):
    return nn.NLLLoss(torch.tensor([1.0, 5, 2, 1]))(h.log_softmax(1), y)


@case
def padded_loss_and_penalty(self, h, y):
    loss = F.cross_entropy(h, ignoring(y))
    loss += 0.1 * h.square().mean()
    return loss


@case
def summed_loss_and_penalty(self, h, y):
    return F.mse_loss(h, h.detach().sin(), reduction="sum") + 3


@case
def two_losses_over_other_targets(self, h, y):
    return F.cross_entropy(h, ignoring(y)) + F.l1_loss(h, h.detach().sin())


@case
def masked_mean_of_losses(self, h, y):
    return F.cross_entropy(h, ignoring(y), reduction="none").sum() / (y != 2).sum()


NEED_NO_REPAIR = ("padded_loss", "padded_loss_imported_by_name", "weighted_classes")
MEANS = ("padded_loss", "padded_loss_and_penalty", "masked_mean_of_losses", "contrastive_loss")


def train(name, *, dropout=0.0, after_step=lambda: None, **options):
    """Four steps. The first two batches have no label 2, which the losses ignore, and the others have a few."""
    torch.manual_seed(0)
    body = nn.Sequential(Spy(4, 4), nn.Tanh(), nn.Dropout(dropout))
    model, results = Lambda(lambda self, x, y: self.head(self.body(x), y), body=body, head=CASES[name]()), []
    batches = [(torch.randn(ROWS, 4), torch.randint(2, (ROWS,))) for _ in range(4)]
    batches[2][1][-2:] = batches[3][1][[0, 1, 2, 7]] = 2
    if options:
        tr.parallelize(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        after_step()
        if options.get("sharded"):
            (batch,) = tr.shard([batch], model)
        optimizer.zero_grad()
        with warnings.catch_warnings():
            warnings.simplefilter("error" if name in NEED_NO_REPAIR else "ignore", tr.TorchrelayWarning)
            output = model(*batch)
        (output * torch.arange(1, output.numel() + 1).view(output.shape).sin()).sum().backward()
        optimizer.step()
        results.append((output.detach(), state(model)))
    return results


def check(name, printed=None, **options):
    """`printed` gives what has been printed since it was last called."""
    expected = train(name)
    for rule in ({}, {"combine": "mean"}) if name in MEANS else ({},):
        found = train(name, after_step=printed or (lambda: None), **options, **rule)
        torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)
        if printed:  # In the last step the body has had shards, and at most the check's two of them as one.
            assert min(map(int, printed().split())) <= ROWS // 2


def _encoder(**options):
    return nn.TransformerEncoderLayer(4, 2, 8, 0.0, **options)


def _causal():
    return nn.Transformer.generate_square_subsequent_mask(5)


STOCK_CALLS = {
    "a causal mask": lambda rows: (_encoder(batch_first=True), torch.randn(rows, 5, 4), _causal()),
    "time-major": lambda rows: (_encoder(), torch.randn(5, rows, 4)),
    "time-major with masks": lambda rows: (_encoder(), torch.randn(5, rows, 4), _causal(), torch.randn(rows, 5)),
    "an LSTM": lambda rows: (nn.LSTM(4, 3, 4, batch_first=True), torch.randn(rows, 5, 4)),
    "a time-major GRU with its state": lambda rows: (nn.GRU(4, 3, 2), torch.randn(5, rows, 4), torch.randn(2, rows, 3)),
    "attention": lambda rows: (nn.MultiheadAttention(4, 2), *[torch.randn(5, rows, 4)] * 3),
    "a time-major layer inside": lambda rows: (
        Lambda(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(4, 3)),
        torch.randn(5, rows, 4),
    ),
}


def check_stock(name, rows, **options):
    """The rules are found, so nothing gets the whole batch."""
    plain, *arguments = STOCK_CALLS[name](rows)
    results = []
    for model in plain, tr.parallelize(copy.deepcopy(plain), **options):
        with quiet():
            output = model(*arguments)
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        results.append((output, state(model)))
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)
