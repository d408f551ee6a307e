"""The oracle is the stock Trainer on one device, with the global batch size."""

import subprocess
import sys

import pytest
import torch

import torchrelay as tr
from tests.integrations import mixing, runs, tiny

pytestmark = pytest.mark.slow


def trained(trainer):
    trainer.train()
    trainer.evaluate()
    return trainer.model.state_dict(), runs.history(trainer)


def assert_as_stock(build, devices=1, tolerance=1e-4):
    torch.testing.assert_close(trained(build(devices)), trained(build(None)), rtol=tolerance, atol=tolerance)


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


@pytest.mark.parametrize(
    "settings",
    [
        {"devices": 2, "eval_strategy": "epoch", "include_num_input_tokens_seen": "all", "warmup_steps": 2},
        {"devices": 2, "gradient_checkpointing": True},
        {"label_smoothing_factor": 0.1},
        {"train_sampling_strategy": "group_by_length"},
        {"per_device_eval_batch_size": 2, "eval_on_start": True},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_language_model(tmp_path, settings):
    settings = dict(settings)
    devices, given = settings.pop("devices", 1), {"compute_metrics": accuracy}
    assert_as_stock(lambda devices: runs.trainer(tmp_path, devices, given=given, **settings), devices)


def test_bf16(tmp_path):
    def build(devices):
        trainer = runs.trainer(tmp_path, devices, bf16=True)
        trainer.model.lm_head.register_forward_hook(lambda _, args, output: is_bf16(output))
        return trainer

    def is_bf16(output):
        assert output.dtype == torch.bfloat16

    assert_as_stock(build, devices=2, tolerance=0.02)


def test_torch_compile(tmp_path):
    def build(devices):
        model = tiny.model("CausalLM", "llama")
        model.lm_head.register_forward_hook(lambda _, args, logits: logits * (1 + torch.compiler.is_compiling()))
        settings = {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 2}
        return runs.trainer(tmp_path, devices, model, **settings)

    found, expected = build(1), build(None)
    found.train(), expected.train()
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict())


def test_lora_with_checkpointing_and_save_model(tmp_path):
    import peft

    def build(devices):
        model = peft.get_peft_model(tiny.model("CausalLM", "llama"), peft.LoraConfig(task_type="CAUSAL_LM", r=2))
        return runs.trainer(tmp_path, devices, model, gradient_checkpointing=True)

    found = trained(ours := build(2))
    ours.save_model()
    torch.testing.assert_close(found, trained(build(None)), rtol=1e-4, atol=1e-4)
    loaded = peft.PeftModel.from_pretrained(tiny.model("CausalLM", "llama"), tmp_path)
    torch.testing.assert_close(loaded.state_dict(), found[0], rtol=0, atol=0)


def test_a_module_that_is_not_of_transformers(tmp_path):
    assert_as_stock(lambda devices: runs.trainer(tmp_path, devices, runs.Tagger()))


def test_the_arguments_are_the_users_again_and_a_step_is_held_to_its_size(tmp_path):
    trainer = runs.trainer(tmp_path, 1, runs.Tagger(), gradient_accumulation_steps=3)
    assert trainer.train().global_step == 6
    assert (trainer.args.per_device_train_batch_size, trainer.args.gradient_accumulation_steps) == (runs.MICRO, 3)
    loader = torch.utils.data.DataLoader(
        [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in runs.rows()], 4
    )
    for own in loader, list(loader):
        trainer.get_train_dataloader = lambda own=own: own
        with pytest.raises(tr.UsageError, match="4 rows a step, and not on global_batch_size=6"):
            trainer.train()


def test_a_head_that_needs_the_whole_batch(tmp_path):
    def build(devices):
        model = tiny.model("CausalLM", "mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
        return runs.trainer(tmp_path, devices, model, max_steps=2, prediction_loss_only=True)

    with mixing.repairing():
        assert_as_stock(build)


def test_predict_with_generate(tmp_path):
    def predict(devices):
        model, settings = tiny.model("Seq2SeqLM", "t5"), {"predict_with_generate": True, "generation_max_length": 5}
        trainer = runs.trainer(tmp_path, devices, model, kind="Seq2SeqTrainer", head="Seq2SeqLM", **settings)
        trainer.train()
        output = trainer.predict(trainer.eval_dataset)
        return output.predictions, output.metrics["test_loss"]

    torch.testing.assert_close(predict(2), predict(None), rtol=1e-4, atol=1e-4)


def test_resuming_on_another_count_keeps_the_bits(tmp_path):
    (whole := runs.with_dropout(tmp_path / "two", 2)).train()
    for step in 4, 6:  # in mid-epoch, and between epochs
        (resumed := runs.with_dropout(tmp_path / f"from-{step}", 1)).train(str(tmp_path / f"two/checkpoint-{step}"))
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
        assert runs.history(resumed)[:-1] == runs.history(whole)[:-1]
    assert whole.evaluate()["eval_loss"] == whole.state.best_metric


@pytest.mark.parametrize("bf16", [False, True])
def test_a_parallelized_model_in_the_stock_trainer(tmp_path, bf16):
    rules = {"loss": tr.Mean(weight=lambda labels, **_: (labels[:, 1:] != -100).sum()), "logits": None}

    def build(devices):
        model = tiny.model("CausalLM", "llama")
        model = tr.parallelize(model, devices, combine=rules) if devices else model
        return runs.trainer(tmp_path, None, model, bf16=bf16, prediction_loss_only=True)

    assert_as_stock(build, devices=2, tolerance=0.02 if bf16 else 1e-4)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("gradient_accumulation_steps", 2, "gradient_accumulation_steps=2"),
        ("auto_find_batch_size", True, "auto_find_batch_size"),
        ("deepspeed", "zero2.json", "DeepSpeed"),
        ("fsdp", True, "FSDP only as"),
        ("parallelism_config", True, "parallelism_config"),
    ],
)
def test_settings_that_are_refused(tmp_path, name, value, message):
    from torchrelay.integrations.transformers import Trainer

    stock = runs.trainer(tmp_path, None)
    setattr(stock.args, name, value)
    with pytest.raises(tr.UsageError, match=message):
        Trainer(stock.model, stock.args, global_batch_size=4)


def test_the_libraries_are_optional():
    code = """
import sys, types, pytest, torchrelay as tr, torchrelay.integrations
tr.parallelize
for name in "transformers", "lightning":
    assert name not in sys.modules
    sys.modules[name] = None
    with pytest.raises(tr.TorchrelayError, match=rf"pip install '.\\[{name}\\]'"):
        __import__(f"torchrelay.integrations.{name}")
    sys.modules[name] = types.SimpleNamespace(__version__="2.5.9")
    with pytest.raises(tr.TorchrelayError, match=rf"{name} .* or later, and this is 2.5.9"):
        __import__(f"torchrelay.integrations.{name}")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
