"""Programs whose results must not depend on the device count.

Each takes `wrap`, which is `parallelize` with the devices filled in, or does nothing, and returns what it computed.
The same programs run on both transports, under torchrun and on a GPU.
"""

import copy
import dataclasses
import warnings
from collections import UserDict, namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import batch_norm as batch_norm_by_name
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint

import torchrelay as tr
from tests.parallel.models import Lambda, convnet, mlp, normed, state, step, triplet_loss

CASES = {}


def case(function=None, *, tolerance=1e-10, **variants):
    """Register a program, once for each value of its one keyword if it has one."""
    if function is None:
        return partial(case, tolerance=tolerance, **variants)
    for keyword, values in variants.items():
        for name, value in values.items():
            CASES[f"{function.__name__}-{name}"] = partial(function, **{keyword: value}), tolerance
    if not variants:
        CASES[function.__name__] = function, tolerance
    return function


# Programs that differentiate a gradient, which recomputation cannot.
NEED_A_GRAPH = ("third_derivative", "functional_call")


def check(name, devices, **common):
    program, tolerance = CASES[name]
    results = []
    for wrap in (lambda module, **options: module, partial(tr.parallelize, devices=devices, **common)):
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("error", tr.TorchrelayWarning)  # A program that is right stays quiet.
            warnings.filterwarnings("ignore", "micro_batch_size saves no memory|torch.utils.checkpoint around")
            if common:
                warnings.filterwarnings("ignore", ".*does all its work on one")
            results.append(program(wrap))
    expected, found = results
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_stride=False)


# Batches and losses outside the module


@case
def uneven_and_tiny_batches(wrap):
    model = wrap(convnet())
    return [step(model, torch.randn(rows, 2, 5, 5)) for rows in (7, 1, 2, 3, 8)]


@case
def empty_batch(wrap):
    return wrap(mlp())(torch.randn(0, 4)).detach()


@case(
    loss={
        "sum": lambda out, y: F.cross_entropy(out, y, reduction="sum"),
        "mean": F.cross_entropy,
        "masked": lambda out, y: F.cross_entropy(out, y, ignore_index=0),
        "triplet": triplet_loss,
        "contrastive": lambda out, y: F.cross_entropy(out @ out.flip(0).T, torch.arange(len(out))),
    }
)
def outside_loss(wrap, loss):
    model = wrap(normed())
    value = loss(model(torch.randn(7, 4)), torch.tensor([0, 0, 0, 0, 1, 2, 1]))
    value.backward()
    return value, state(model)


@case
def training_with_upstream_layer_and_penalty(wrap):
    stem, body, head = nn.Linear(4, 4), normed(), nn.Linear(3, 1)
    model = nn.Sequential(stem, body, head)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)  # made before wrapping
    wrap(body)
    for rows in (5, 6, 7, 2, 5):
        optimizer.zero_grad(set_to_none=rows != 6)
        loss = model(torch.randn(rows, 4)).square().mean() + 0.1 * sum(p.square().sum() for p in body.parameters())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return state(model)


@case
def fused_adam(wrap):
    model = wrap(mlp())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    for _ in range(4):
        step(model, torch.randn(5, 4))
        optimizer.step()
    return state(model)


# Losses inside forward


@case
def losses_and_images_in_a_tuple(wrap):
    def forward(self, x):
        features = self.encoder(x)
        if not self.training:
            return features
        images = self.decoder(features)
        return (images - x).square().sum(), features.abs().mean(), images.exp().mean(), images

    model = Lambda(forward, encoder=normed(), decoder=mlp(3, 4))
    wrap(model, combine=lambda output: ("sum", "mean", "mean", 0) if isinstance(output, tuple) else 0)
    x = torch.randn(7, 4)
    outputs = model(x)
    (outputs[0] + 2 * outputs[1] + 3 * outputs[2]).backward()
    return outputs, state(model), model.eval()(x)


@case(layout={"padded": 0, "flat": None})
def ctc_on_each_replica(wrap, layout):
    def forward(self, x, input_lengths, targets, target_lengths):
        logits = self.net(x).log_softmax(-1)
        return {"loss": F.ctc_loss(logits, targets, input_lengths, target_lengths), "logits": logits}

    rules = {"split": {"x": 1, "targets": layout}, "combine": {"loss": "mean", "logits": None}}
    model, targets = (
        wrap(Lambda(forward, net=mlp(4, 6)), **rules),
        torch.randint(1, 6, (5, 3) if layout == 0 else (11,)),
    )
    lengths = {"input_lengths": torch.tensor([9, 8, 7, 9, 6]), "target_lengths": torch.tensor([3, 1, 2, 3, 2])}
    loss = model(x=torch.randn(9, 5, 4), targets=targets, **lengths)["loss"]
    loss.backward()
    return loss, state(model)


@case(net={"plain": mlp, "batch_norm": normed})
def fully_masked_shard(wrap, net):
    def forward(self, x, mask):
        return (self.net(x).square().sum(1) * mask).sum() / mask.sum()

    model = wrap(Lambda(forward, net=net()), combine=tr.Mean(weight=lambda x, mask: mask.sum()))
    loss = model(torch.randn(6, 4), torch.tensor([0.0, 0, 0, 1, 0, 1]))
    loss.backward()
    return loss, state(model)


@case(tolerance=1e-6)
def transformers_language_model(wrap):
    from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

    quiet = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2, use_cache=False, **quiet)
    tokens = tr.Mean(weight=lambda labels, **_: (labels[:, 1:] != -100).sum())
    model = wrap(GPT2LMHeadModel(config), combine={"loss": tokens})
    ids = torch.randint(20, (5, 6))
    mask = (torch.arange(6) < torch.tensor([6, 3, 5, 1, 1])[:, None]).long()
    output = model(**BatchEncoding({"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}))
    output.loss.backward()
    assert type(output).__name__ == "CausalLMOutputWithCrossAttentions"
    layers = [model(ids, output_hidden_states=True).hidden_states for _ in range(2)]
    return output.loss, output["logits"], state(model), layers


# Batch norm


class NormThenTanh(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training).tanh()


@case(
    kind={
        "1d": (nn.BatchNorm1d, (5, 3), {}),
        "1d_sequence": (nn.BatchNorm1d, (5, 3, 4), {}),
        "2d": (nn.BatchNorm2d, (5, 3, 2, 4), {"eps": 1e-2, "momentum": 0.3}),
        "3d": (nn.BatchNorm3d, (2, 3, 2, 3, 2), {}),
        "sync": (nn.SyncBatchNorm, (5, 3, 2, 2), {}),
        "cumulative": (nn.BatchNorm1d, (5, 3), {"momentum": None}),
        "no_affine": (nn.BatchNorm1d, (5, 3), {"affine": False}),
        "no_statistics": (nn.BatchNorm1d, (5, 3), {"track_running_stats": False}),
        "subclass": (NormThenTanh, (5, 3, 2, 2), {}),
    }
)
def batch_norm(wrap, kind):
    cls, shape, options = kind
    if cls is nn.SyncBatchNorm and not isinstance(wrap, partial):
        cls = nn.BatchNorm2d  # In a job, the stock layer would talk to the other ranks.
    model = wrap(nn.Sequential(nn.PReLU(3), cls(3, **options)))
    results = []
    for training in (True, True, False, True):
        x = (torch.randn(shape) * 2 + 100).requires_grad_()
        results.append((step(model.train(training), x), x.grad))
    assert type(model[1]) is cls
    return results


@case(norm={"imported_by_name": partial(batch_norm_by_name, training=True), "functional": None})
def functional_batch_norm(wrap, norm):
    def forward(self, x):
        normal = (norm or partial(F.batch_norm, training=True))(self.net(x), None, None)
        per_sample = F.batch_norm(x.view(1, -1, 4), None, None, training=True)  # as adaptive instance norm does it
        return normal + per_sample.view_as(x)

    return step(wrap(Lambda(forward, net=nn.Conv1d(2, 2, 1))), torch.randn(7, 2, 4))


class BatchInstanceNorm(nn.BatchNorm2d):
    def forward(self, x):
        per_sample = F.batch_norm(x.reshape(1, -1, *x.shape[2:]), None, None, self.weight.repeat(len(x)), None, True)
        return super().forward(x) + per_sample.view_as(x)


@case(
    norm={
        "batch_instance": lambda: BatchInstanceNorm(2),
        "instance_with_statistics": lambda: nn.InstanceNorm2d(2, affine=True, track_running_stats=True),
        "aten": lambda: Lambda(lambda self, x: torch.ops.aten.batch_norm(x, *[None] * 4, True, 0.1, 1e-5, False)),
        "aten_overload": lambda: Lambda(
            lambda self, x: torch.ops.aten.batch_norm.default(x, *[None] * 4, True, 0.1, 1e-5, False)
        ),
    }
)
def other_norms(wrap, norm):
    model = wrap(nn.Sequential(nn.Conv2d(2, 2, 1), norm()))
    return [step(model.train(training), torch.randn(7, 2, 3, 3)) for training in (True, True, False)]


@case
def statistics_refreshed_after_averaging(wrap):
    model = wrap(normed())
    torch.optim.swa_utils.update_bn([torch.randn(rows, 4) for rows in (7, 5)], model)
    return state(model)


@case
def normaliser_and_balancing_loss_by_all_sum(wrap):
    def forward(self, x, positive):
        p = self.net(x).softmax(1)
        rows = tr.all_sum(len(x))
        balance = (tr.all_sum(F.one_hot(p.argmax(1), 3).sum(0)) * tr.all_sum(p.sum(0))).sum() / rows**2
        return (p[:, 0] * positive).sum() / tr.all_sum(positive.sum()), balance

    model = wrap(Lambda(forward, net=mlp()), combine=("sum", "mean"))
    losses = model(torch.randn(7, 4), torch.tensor([1, 0, 0, 0, 1, 1, 1]))
    (losses[0] + 2 * losses[1]).backward()
    return losses, state(model)


@case
def layers_dropped_by_a_generator_that_the_module_holds(wrap):
    def forward(self, x):
        for block in self.blocks:
            if torch.rand((), generator=self.generator, device="cpu") > 0.4:
                x = x + block(x)
        return x + self.blocks[0][0].bias[0]

    blocks = nn.ModuleList(normed(4, 4) for _ in range(3))
    model = wrap(Lambda(forward, blocks=blocks, generator=torch.Generator().manual_seed(1)))
    return [step(model, torch.randn(6, 4)) for _ in range(3)]


@case
def loss_on_one_item_through_batch_norm(wrap):
    model = wrap(Lambda(lambda self, x: list(self.net(x)), net=normed()), combine="items")
    model(torch.randn(6, 4))[5].square().sum().backward()
    return state(model)


@case
def batch_norm_frozen_in_one_layer(wrap):
    model = wrap(convnet())
    model[1].eval()
    return step(model, torch.randn(5, 2, 5, 5))


@case
def batch_norm_channels_last(wrap):
    model = wrap(convnet()[:5].to(memory_format=torch.channels_last))
    output, after = step(model, torch.randn(5, 2, 5, 5).contiguous(memory_format=torch.channels_last))
    return output, output.is_contiguous(memory_format=torch.channels_last), after


@case
def batch_norm_over_selected_tokens(wrap):
    model = wrap(Lambda(lambda self, x, keep: self.net(x[keep]), net=normed()), combine=tr.Join(0))
    keep = torch.tensor([[False, False]] * 3 + [[True, False], [True, True], [True, True]])
    return step(model, torch.randn(6, 2, 4), keep)


@case(reentrant={"reentrant": True, "non_reentrant": False})
def activation_checkpointing(wrap, reentrant):
    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self.block, x, use_reentrant=reentrant)
        return self.head(x)

    model = wrap(Lambda(forward, block=normed(4, 4), head=mlp()))
    return [step(model, torch.randn(rows, 4, requires_grad=True)) for rows in (7, 2)]


@case(reentrant={"reentrant": True, "non_reentrant": False})
def checkpoint_around_the_module(wrap, reentrant):
    model = wrap(mlp())
    x = torch.randn(5, 4, requires_grad=True)
    checkpoint(lambda x: model(x.sin()).sin(), x, use_reentrant=reentrant).sum().backward()
    return x.grad, state(model)


# The shapes of arguments and outputs

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    scale: float


@case
def nested_arguments_and_outputs(wrap):
    def forward(self, pair, *, record, extras):
        first = self.net(pair.left + pair.right[0]) * record.scale
        second = self.net(record.x) + extras["more"].shift
        assert type(extras) is UserDict and extras["none"] is None
        return {"pair": Pair(first, [second]), "sample": Sample(first * second, None), "tag": "same"}

    model = wrap(Lambda(forward, net=mlp()))
    a, b, c = (torch.randn(5, 4, requires_grad=True) for _ in range(3))
    extras = UserDict(more=SimpleNamespace(shift=torch.randn(5, 3)), none=None)
    output = model(Pair(a, (b,)), record=Sample(c, 2.0), extras=extras)
    assert output["tag"] == "same" and type(output["pair"]) is Pair
    (output["pair"].left.sum() + output["sample"].x.sum()).backward()
    return tuple(output["pair"]), output["sample"].x, a.grad, b.grad, c.grad, state(model)


@case
def whole_and_scalar_arguments(wrap):
    def forward(self, x, table, scale, weights):
        return self.net(x) @ table * scale * torch.as_tensor(weights)[:, None]

    model = wrap(Lambda(forward, net=mlp()), split={"table": None})
    table, scale = torch.randn(3, 2, requires_grad=True), torch.tensor(1.5, requires_grad=True)
    return step(model, x=torch.randn(5, 4), table=table, scale=scale, weights=np.arange(5.0)), table.grad, scale.grad


@case
def per_sample_lists(wrap):
    def forward(self, sequences, names):
        encoded = [self.net(sequence) * len(name) for sequence, name in zip(sequences, names, strict=True)]
        return {"padded": pad_sequence(encoded, True, -1.0), "each": encoded, "names": [n.upper() for n in names]}

    rules = {"padded": tr.Join(0, pad=-1.0), "each": "items", "names": "items"}
    model = wrap(Lambda(forward, net=mlp()), split="items", combine=rules)
    sequences = [torch.randn(length, 4, requires_grad=True) for length in (2, 1, 3, 5, 1)]
    output = model(sequences, ["a", "bb", "c", "ddd", "e"])
    assert output["names"] == ["A", "BB", "C", "DDD", "E"]
    (output["padded"].sin().sum() + output["each"][3].sum()).backward()
    return output["padded"], output["each"], [sequence.grad for sequence in sequences], state(model)


@case
def recurrent_state_on_dimension_one(wrap):
    model = wrap(nn.LSTM(4, 3, num_layers=2, batch_first=True), split={"hx": 1}, combine=(0, 1))
    hidden = tuple(torch.randn(2, 5, 3, requires_grad=True) for _ in range(2))
    first, carried = model(torch.randn(5, 6, 4), hidden)
    second, carried = model(torch.randn(5, 2, 4), carried)
    (first.sum() + second.square().sum() + carried[1].sum()).backward()
    return first, second, carried, [h.grad for h in hidden], state(model)


@case(lengths={"sorted": [6, 4, 4, 2, 1], "unsorted": [2, 6, 1, 4, 4]})
def packed_sequences(wrap, lengths):
    model = wrap(nn.GRU(4, 3, bidirectional=True), combine=(0, 1))
    x = torch.randn(6, 5, 4, requires_grad=True)
    packed, hidden = model(pack_padded_sequence(x, lengths, enforce_sorted=lengths[0] == 6))
    (pad_packed_sequence(packed)[0].sin().sum() + hidden.sum()).backward()
    return tuple(packed), hidden, x.grad, state(model)


@case
def self_attention(wrap):
    model = wrap(
        nn.MultiheadAttention(4, 2), split={"query": 1, "key": 1, "value": 1, "attn_mask": None}, combine=(1, 0)
    )
    x = torch.randn(3, 5, 4, requires_grad=True)
    output, weights = model(x, x, x, attn_mask=torch.randn(3, 3))
    (output.sum() + weights.square().sum()).backward()
    return output, weights, x.grad, state(model)


@case
def outputs_without_gradients(wrap):
    model = wrap(Lambda(lambda self, x: (y := self.net(x), y.argmax(1), y.detach(), x), net=mlp()))
    outputs = model(torch.randn(5, 4))
    assert [output.requires_grad for output in outputs] == [True, False, False, False]
    return outputs


@case
def first_layer_in_place(wrap):
    x = torch.randn(5, 4, requires_grad=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*forward changed one of its arguments")
        return step(wrap(nn.Sequential(nn.ReLU(inplace=True), mlp())), x * 1), x.grad


# Autograd


@case
def two_forwards_retained_graph_and_accumulation(wrap):
    model = wrap(normed())
    first, second = model(torch.randn(5, 4)), model(torch.randn(4, 4))
    loss = (first @ second.T).sin().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    model(torch.randn(3, 4)).square().sum().backward()
    return state(model)


@case
def separate_backward_for_each_head(wrap):
    model = wrap(Lambda(lambda self, x: (self.a(x), self.b(x)), a=normed(), b=normed()))
    first, second = model(torch.randn(5, 4))
    first.square().sum().backward()
    halfway = state(model)
    second.square().sum().backward()
    return halfway, state(model)


@case(rows={"7": 7, "2": 2})
def gradient_penalty(wrap, rows):
    model = wrap(convnet())
    x = torch.randn(rows, 2, 5, 5, requires_grad=True)
    score = model(x).sin().sum()
    (gradient,) = torch.autograd.grad(score, x, create_graph=True)
    assert all(p.grad is None for p in model.parameters())
    (score + (gradient.flatten(1).norm(dim=1) - 1).square().mean()).backward()
    return gradient, x.grad, state(model)


@case
def third_derivative_by_parameters(wrap):
    model = wrap(nn.Sequential(nn.Linear(4, 3), nn.Tanh()))
    value = model(torch.randn(5, 4)).exp().sum()
    for _ in range(3):
        value = sum(g.sin().sum() for g in torch.autograd.grad(value, list(model.parameters()), create_graph=True))
    return value


@case
def derivative_inside_forward(wrap):
    def forward(self, x):
        x.requires_grad_()
        return torch.autograd.grad(self.net(x).sum(), x, create_graph=True)[0]

    return step(wrap(Lambda(forward, net=mlp())), torch.randn(5, 4))


@case
def unused_frozen_and_tied_parameters(wrap):
    parts = {name: nn.Linear(4, 4) for name in ("first", "second", "frozen", "unused")}
    parts["second"].weight = parts["first"].weight
    parts["frozen"].requires_grad_(False)
    model = wrap(Lambda(lambda self, x: self.second(self.frozen(self.first(x))), **parts))
    results = [step(model, torch.randn(5, 4)) for _ in range(2)]
    assert model.unused.weight.grad is None and model.frozen.weight.grad is None
    return results


@case
def expert_that_one_replica_uses(wrap):
    def forward(self, x, route):
        return torch.stack([self.experts[index](row) for row, index in zip(x, route.tolist(), strict=True)])

    model = wrap(Lambda(forward, experts=nn.ModuleList(nn.Linear(4, 3) for _ in range(3))))
    return step(model, torch.randn(5, 4), torch.tensor([0, 0, 0, 0, 1]))


@case
def gradients_that_share_memory(wrap):
    a, b = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4))
    model = wrap(Lambda(lambda self, x: x * (self.a + self.b), a=a, b=b))
    return step(model, torch.randn(5, 4)), torch.autograd.grad(model(torch.randn(5, 4)).sum(), [a, b])


@case
def large_and_complex_parameters(wrap):
    phase = nn.Parameter(torch.randn(600, dtype=torch.complex128))
    layers = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600))
    model = wrap(Lambda(lambda self, x: (self.layers(x) * self.phase).abs(), layers=layers, phase=phase))
    return step(model, torch.randn(5, 4))


@case
def sparse_embedding(wrap):
    model = wrap(nn.Sequential(nn.Embedding(10, 4, sparse=True), mlp()))
    model(torch.tensor([1, 1, 7, 3, 1])).square().sum().backward()
    assert model[0].weight.grad.is_sparse
    return model[0].weight.grad.to_dense(), state(model[1])


@case(kind={"single": nn.Embedding, "bag": nn.EmbeddingBag})
def embedding_with_max_norm(wrap, kind):
    model = wrap(kind(10, 4, max_norm=1.0))
    return [step(model, torch.tensor(rows)[:, None]) for rows in ([1, 1, 7, 3, 1], [2, 9, 4], [5])]


@case
def hooks_on_parameters_see_the_whole_gradient_once(wrap):
    model = wrap(Lambda(lambda self, x: self.net(x), net=mlp(), unused=nn.Linear(2, 2)))
    seen = []
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        parameter.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.abs().sum().item()))
    return [step(model, torch.randn(5, 4)) for _ in range(2)], sorted(seen)


@case
def optimizer_that_steps_in_backward(wrap):
    from torch.distributed.optim import _apply_optimizer_in_backward

    model = wrap(mlp())
    _apply_optimizer_in_backward(torch.optim.Adam, model.parameters(), {"lr": 0.1})
    for _ in range(3):
        model(torch.randn(5, 4)).square().sum().backward()
    return state(model)


@case(tolerance=1e-6)
def saved_tensors_hooks_that_change_the_gradient(wrap):
    model = wrap(mlp())
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor / 2):
        output = model(torch.randn(5, 4))
    output.sum().backward()
    return state(model)


@case(mode={"no_grad": torch.no_grad, "inference_mode": torch.inference_mode})
def without_gradients(wrap, mode):
    model = wrap(normed())
    with mode():
        outputs = [model(torch.randn(5, 4)) for _ in range(3)]
    assert not outputs[0].requires_grad
    return outputs, step(model, torch.randn(5, 4))


@case(tolerance=0.05)
def autocast(wrap):
    model = wrap(convnet().float())
    x = torch.randn(6, 2, 5, 5).float()
    with torch.autocast(x.device.type, torch.bfloat16):
        output = model(x)
    assert output.dtype == torch.bfloat16
    output.float().square().mean().backward()
    return output, state(model)


def _old(function):
    def apply(layer):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return function(layer)

    return apply


@case(
    norm={
        "spectral": parametrizations.spectral_norm,
        "weight": parametrizations.weight_norm,
        "old_spectral": nn.utils.spectral_norm,
        "old_weight": _old(nn.utils.weight_norm),
    }
)
def weight_normalisation(wrap, norm):
    results = []
    for model in (norm(nn.Linear(4, 3)), nn.Sequential(norm(nn.Linear(4, 4)), nn.Tanh(), norm(nn.Linear(4, 3)))):
        optimizer = torch.optim.SGD(wrap(model).parameters(), lr=0.01)
        for rows in (5, 1, 4):
            results.append(step(model, torch.randn(rows, 4)))
            optimizer.step()
    return results


@case
def functional_call_with_adapted_weights(wrap):
    model = wrap(mlp())
    weights = dict(model.named_parameters())
    inner = torch.autograd.grad(model(torch.randn(5, 4)).square().mean(), list(weights.values()), create_graph=True)
    adapted = {name: weight - 0.1 * gradient for (name, weight), gradient in zip(weights.items(), inner, strict=True)}
    torch.func.functional_call(model, adapted, torch.randn(5, 4)).square().mean().backward()
    return state(model)


@case
def function_transforms(wrap):
    model = wrap(mlp())
    return torch.func.jacrev(model)(torch.randn(3, 4))


@case
def lazy_layers(wrap):
    model = wrap(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()))
    return [step(model, torch.randn(5, 2)) for _ in range(3)]


# Several modules


@case
def children_under_a_triplet_loss(wrap):
    def forward(self, x, labels):
        return triplet_loss(self.head(self.body(x)), labels)

    model = Lambda(forward, body=wrap(normed(4, 5)), head=wrap(mlp(5, 3)))
    groups = [{"params": model.body.parameters(), "lr": 0.1}, {"params": model.head.parameters(), "lr": 0.01}]
    optimizer = torch.optim.SGD(groups)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(7, 4), torch.tensor([0, 1, 0, 1, 2, 2, 0])).backward()
        optimizer.step()
    return state(model)


@case
def parallelized_inside_parallelized(wrap):
    model = wrap(nn.Sequential(wrap(normed(4, 4)), mlp()))
    return step(model, torch.randn(5, 4)), step(model[0], torch.randn(5, 4))


@case
def gan(wrap):
    generator, critic = wrap(normed(2, 4)), wrap(normed(4, 1))
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in (generator, critic)]
    for _ in range(3):
        fake = generator(torch.randn(6, 2))
        optimizers[1].zero_grad()
        (F.softplus(critic(fake.detach())) + F.softplus(-critic(torch.randn(6, 4)))).mean().backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        critic.requires_grad_(False)
        F.softplus(-critic(fake)).mean().backward()
        critic.requires_grad_(True)
        optimizers[0].step()
    return state(generator, critic)


# Changes after wrapping


@dataclasses.dataclass
class Config:
    factors: list


class Adjustable(nn.Module):
    bonus = 0.0

    def __init__(self):
        super().__init__()
        self.net = normed()
        self.scale = 1.0
        self.config = Config([1.0])
        self.table = np.ones(3)
        self.offset = torch.zeros(3)
        self.register_buffer("mask", torch.ones(3))

    def forward(self, x):
        y = self.net(x.to(self.mask.dtype)) * self.mask * self.scale * sum(self.config.factors) * GAIN
        y = y * getattr(self.net[0].weight, "boost", 1.0)
        return y * torch.as_tensor(self.table).to(y) + self.offset.to(y) + self.bonus


GAIN = 1.0


def _assign_state(model):
    model.load_state_dict({name: value * 2 for name, value in copy.deepcopy(model).state_dict().items()}, assign=True)


@case(
    change={
        "child_eval": lambda m: m.net[1].eval(),
        "freeze": lambda m: m.net[0].requires_grad_(False),
        "attribute": lambda m: setattr(m, "scale", 3.0),
        "layer_attribute": lambda m: setattr(m.net[1], "eps", 0.5),
        "nested_attribute": lambda m: m.config.factors.append(2.0),
        "array": lambda m: m.table.fill(2),
        "tensor_attribute": lambda m: setattr(m, "offset", torch.randn(3)),
        "buffer_data": lambda m: m.mask.data.mul_(2),
        "layer": lambda m: m.net.__setitem__(2, nn.Sigmoid()),
        "new_layer": lambda m: m.net.append(nn.Linear(3, 3)),
        "parameter": lambda m: setattr(m.net[0], "weight", nn.Parameter(torch.randn(8, 4))),
        "parameter_attribute": lambda m: setattr(m.net[0].weight, "boost", 2.0),
        "hook": lambda m: m.net[0].register_forward_hook(lambda layer, args, output: output.cos()),
        "root_hook": lambda m: m.register_forward_hook(lambda layer, args, output: output - output.mean(0)),
        "backward_hook": lambda m: m.net[3].register_full_backward_hook(lambda layer, gs, _: (gs[0] * 2,)),
        "load_state_dict": lambda m: m.load_state_dict(Adjustable().state_dict()),
        "assign": _assign_state,
        "data": lambda m: setattr(m.net[0].weight, "data", torch.randn(8, 4)),
        "data_in_place": lambda m: m.net[0].weight.data.mul_(3),
        "transposed_data": lambda m: setattr(m.net[0].weight, "data", torch.randn(4, 8).T),
        "float_and_back": lambda m: m.float().double(),
        "parametrization": lambda m: parametrizations.weight_norm(m.net[3]),
        "class_attribute": lambda m: setattr(Adjustable, "bonus", 1.0),
        "global": lambda m: globals().update(GAIN=2.0),
    }
)
def change(wrap, change):
    Adjustable.bonus = 0.0
    globals().update(GAIN=1.0)
    model = wrap(Adjustable())
    results = [step(model, torch.randn(5, 4)) for _ in range(2)]  # From the second call on, parameters are shared.
    change(model)
    return results + [step(model, torch.randn(5, 4)) for _ in range(3)]


@case
def doubled_after_use(wrap):
    model = wrap(mlp().float())
    for _ in range(2):
        model(torch.randn(5, 4).float())
    return [step(model.double(), torch.randn(5, 4)) for _ in range(2)]


@case
def views_taken_before_the_first_call_stay_live(wrap):
    model = wrap(mlp())
    views = model.state_dict()
    for _ in range(3):
        model(torch.randn(5, 4))
        views["0.weight"].mul_(2)
    return step(model, torch.randn(5, 4))


@case
def teacher_that_starts_equal_to_its_student(wrap):
    def forward(self, x):
        for theirs, ours in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            theirs.data.lerp_(ours.data, 0.5)
        return self.student(x) - self.teacher(x).sin()

    student = mlp()
    model = wrap(Lambda(forward, student=student, teacher=copy.deepcopy(student).requires_grad_(False)))
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
    for _ in range(4):
        step(model, torch.randn(5, 4))
        optimizer.step()
    return state(model)


@case
def state_that_forward_writes(wrap):
    def forward(self, x):
        self.calls += 1
        self.decay = self.decay * 0.5
        self.total.add_(1)
        self.net[0].weight.data.mul_(0.9)
        return self.net(x) * self.calls * self.decay * self.total

    model = Lambda(forward, net=mlp(), calls=0, decay=torch.ones(()).double())
    model.register_buffer("total", torch.zeros(()))
    wrap(model)
    return [(step(model, torch.randn(rows, 4)), model.calls, model.decay) for rows in (5, 1, 5, 5)]
