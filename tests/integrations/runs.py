"""Small runs of Trainer and Lightning. As a script, it is one rank of a job that goes on with them."""

import sys
from pathlib import Path

import torch

from tests.integrations import tiny

GLOBAL, MICRO = 6, 2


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


if __name__ == "__main__":
    import warnings

    import torchrelay as tr
    from tests.integrations import lit, mixing

    warnings.simplefilter("error", tr.TorchrelayWarning)
    folder = Path(sys.argv[1])
    found = {"mixing": [mixing.results(build, "auto", micro_batch_size=2) for build in mixing.BUILDERS]}
    resumed = with_dropout(folder / "job", "auto")
    resumed.train(str(folder / "alone/checkpoint-4"))
    resumed.save_model()
    found["trainer"] = resumed.model.state_dict(), resumed.evaluate()["eval_loss"], history(resumed)
    found["lightning"] = lit.with_dropout(folder / "lit-job", "auto", folder / "lit-alone/epoch=0.ckpt")
    torch.save(found, folder / f"rank{torch.distributed.get_rank()}.pt")
