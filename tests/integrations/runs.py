"""Small runs of Trainer and Lightning. As a script, it is one rank of a job that goes on with them."""

import os
import signal
import sys
from pathlib import Path

import torch

from tests.integrations import tiny

GLOBAL, MICRO = 6, 2


class Tagger(torch.nn.Embedding):
    """The cheapest model that a Trainer takes."""

    def __init__(self, dropout=0.0):
        torch.manual_seed(0)
        super().__init__(tiny.VOCABULARY, tiny.VOCABULARY)
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, input_ids, labels):
        logits = self.dropout(super().forward(input_ids))
        return {"loss": torch.nn.functional.cross_entropy(logits.mT, labels), "logits": logits}


def masked_at_random(rows):
    batch = torch.utils.data.default_collate(rows)
    return batch | {"labels": batch["input_ids"].where(torch.rand(batch["input_ids"].shape) < 0.7, -100)}


def rows(head="CausalLM", count=17):
    batch = tiny.batch(head, count)
    return [{name: value[row] for name, value in batch.items()} for row in range(count)]


def trainer(folder, devices, model=None, *, kind="Trainer", head="CausalLM", given=(), **settings):
    """Ours, or with `devices=None` the stock one."""
    import transformers

    from torchrelay.integrations import transformers as ours

    defaults = {
        "per_device_train_batch_size": MICRO if devices else GLOBAL,
        "per_device_eval_batch_size": 5,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": 0.3,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    args = getattr(transformers, kind.replace("Trainer", "TrainingArguments"))(str(folder), **defaults | settings)
    given = {"train_dataset": rows(head), "eval_dataset": rows(head, 11), **dict(given)}
    given |= {"global_batch_size": GLOBAL, "devices": devices} if devices else {}
    model = tiny.model(head, "llama") if model is None else model
    made = getattr(ours if devices else transformers, kind)(model, args, **given)
    made.remove_callback(transformers.PrinterCallback)
    return made


def with_dropout(folder, devices):
    return trainer(
        folder,
        devices,
        tiny.model("CausalLM", "gpt2", dropout=0.2),
        optim="adamw_torch",
        learning_rate=0.01,
        num_train_epochs=3,
        save_strategy="steps",
        save_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        load_best_model_at_end=True,
    )


def history(trainer):
    """What was logged, less the timings."""
    is_timing = lambda key: key.endswith(("runtime", "per_second", "_time"))  # noqa: E731
    return [{k: float(v) for k, v in entry.items() if not is_timing(k)} for entry in trainer.state.log_history]


def preempted(folder):
    """Only the second rank gets the signal, inside the second step."""
    import transformers

    class Sender(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1 and torch.distributed.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    return (
        trainer(folder, "auto", Tagger(), given={"callbacks": [Sender]}, enable_jit_checkpoint=True).train().global_step
    )


def finished(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    return trainer.model.state_dict()


if __name__ == "__main__":
    import gc
    import warnings

    import torchrelay as tr
    from tests.integrations import lit, mixing, subclasses

    warnings.simplefilter("error", tr.TorchrelayWarning)
    folder = Path(sys.argv[1])
    found = {"mixing": [mixing.results(build, "auto", micro_batch_size=2) for build in mixing.IN_A_JOB]}
    gc.freeze()
    resumed = with_dropout(folder / "job", "auto")
    resumed.train(str(folder / "alone/checkpoint-4"))
    resumed.save_model()
    found["trainer"] = resumed.model.state_dict(), resumed.evaluate()["eval_loss"], history(resumed)
    found["preempted"] = preempted(folder / "preempted")
    found["grpo"] = finished(subclasses.sampling(folder, "auto"), folder / "run/checkpoint-3")
    embedder = subclasses.of_sentence_transformers(folder / "embedder", "auto")
    found["embedder"] = finished(embedder), embedder.evaluate()["eval_mean_accuracy"]
    found["lightning"] = lit.with_dropout(folder / "lit-job", "auto", folder / "lit-alone/epoch=0.ckpt")
    found["habits"] = lit.with_habits_of_ddp(lit.RelayStrategy())
    torch.save(found, folder / f"rank{torch.distributed.get_rank()}.pt")
