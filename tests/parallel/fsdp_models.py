"""A small language model and its training loop, for FSDP2's jobs and for the plain process that is their oracle."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torchrelay as tr

WORDS, WIDTH, STEPS = 23, 13, 8  # No count of ranks divides the sizes.


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 37), nn.Linear(37, WIDTH)
        self.gate, self.unused, self.drop = nn.Linear(WIDTH, 1), nn.Linear(2, 2), nn.Dropout(dropout)

    def forward(self, x, context):
        """Every block uses `context` twice, so FSDP2's own nodes would sum its gradient in another order."""
        return x + self.drop(self.down(F.gelu(self.up(self.norm(x) + context)))) * self.gate(context).sigmoid()


class Language(nn.Module):
    def __init__(self, dropout=0.1, seed=0, reentrant=None):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks, self.reentrant = nn.ModuleList(Block(dropout) for _ in range(2)), reentrant
        self.head.weight = self.embed.weight

    def forward(self, tokens, labels=None):
        x = self.embed(tokens)
        context = x.cumsum(1).tanh()
        for block in (*self.blocks, self.blocks[0]):
            if self.reentrant is None:
                x = block(x, context)
            else:
                x = checkpoint(block, x, context, use_reentrant=self.reentrant)
        logits = self.head(x)
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def tokens(rows, seed=0):
    return torch.randint(WORDS, (rows, 5), generator=torch.Generator().manual_seed(seed))


def loss_of_the_batch(logits, labels):
    """It compares each row with all the others."""
    pooled = F.normalize(logits.mean(1), dim=1)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + (pooled @ pooled.T).logsumexp(1).mean()


def steps_with_clipping(model, optimizer, count):
    for _ in range(count):
        optimizer.zero_grad()
        model(tokens(5), tokens(5, 1)).backward()
        tr.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def trainer(root, name, *, lora=False, **settings):
    """For the tiny GPT-2 that the test has saved. An epoch has a step of three micro-batches, and one of two."""
    import transformers

    from torchrelay.integrations.transformers import Trainer

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel.from_pretrained(root / "gpt")
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=3, fan_in_fan_out=True))
    defaults = {"per_device_train_batch_size": 2, "max_steps": 4, "learning_rate": 0.01, "max_grad_norm": 0.01}
    defaults |= {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "load_best_model_at_end": lora}
    args = transformers.TrainingArguments(
        root / name, fsdp=True, use_cpu=True, report_to=[], disable_tqdm=True, **defaults | settings
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens(9) % 11]
    given = {
        "train_dataset": rows,
        "eval_dataset": rows[:3],
        "parallel_options": {"check": name == "trainer" and "auto"},
    }
    made = Trainer(model, args, **given, global_batch_size=6, devices=1)
    made.remove_callback(transformers.PrinterCallback)
    return made


def train(model, folder, stop, *, sharded=False):
    """An epoch has a batch of 9 micro-batches, the last of them short, and then a batch of one."""
    tr.parallelize(model, devices=1, micro_batch_size=2, sharded=sharded, check=sharded and "error")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = tr.DataLoader(tokens(19), batch_size=17, shuffle=True, seed=0)
    loader = tr.shard(loader, model) if sharded else loader
    run, items = tr.Checkpoints(folder), {"model": model, "optimizer": optimizer, "loader": loader}
    run.resume(**items, rng=tr.RandomState())
    for step, batch in loader.steps(stop):
        optimizer.zero_grad()
        labels = batch.roll(1, 1)
        if step % 3:
            loss_of_the_batch(model(batch), tr.gather(labels) if sharded else labels).backward()
        else:
            model(batch, labels).backward()
        assert tr.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
    run.save(stop, **items, rng=tr.RandomState())
    return model
