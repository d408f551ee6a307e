"""A Trainer that is resumed has the bits of the unbroken run."""

import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

import torchrelay as tr
from tests.integrations import runs

pytestmark = pytest.mark.slow

RANDOM = {"train_sampling_strategy": "group_by_length", "eval_strategy": "epoch", "remove_unused_columns": False}


def build(folder, devices=1, dropout=0.2, given=(), **settings):
    data = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in runs.rows()]
    given = {"train_dataset": data, "eval_dataset": data[:2], "data_collator": runs.masked_at_random} | dict(given)
    settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 7} | settings
    return runs.trainer(folder, devices, runs.Tagger(dropout), given=given, **settings)


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    return trainer.model.state_dict(), runs.history(trainer)[:-1]


def assert_resumes(make, folder, steps):
    whole = trained(make(folder / "whole"))
    for step in steps:
        found = trained(make(folder / "resumed", save_strategy="no"), folder / f"whole/checkpoint-{step}")
        torch.testing.assert_close(found[0], whole[0], rtol=0, atol=0)
        assert found[1] == whole[1] or step == 7
    return whole


def test_random_order_and_masks_are_the_stock_trainers_and_survive_a_resume(tmp_path):
    make = partial(build, dropout=0.0, **RANDOM)
    whole = assert_resumes(
        make, tmp_path, (1, 2, 3, 7)
    )  # in an epoch, before its last batch, at its end, and the run's
    torch.testing.assert_close(whole, trained(make(tmp_path / "stock", None)), rtol=1e-4, atol=1e-4)


def test_a_save_after_the_epochs_evaluation(tmp_path):
    assert_resumes(partial(build, save_strategy="epoch", **RANDOM), tmp_path, [3])


@pytest.mark.parametrize("persistent", [False, True])
def test_loader_workers_that_draw(tmp_path, persistent):
    make = partial(build, dataloader_num_workers=1, dataloader_persistent_workers=persistent, max_steps=5)
    assert_resumes(partial(make, train_sampling_strategy="group_by_length"), tmp_path, [4])


class Masker:
    generator = None

    def __call__(self, rows):
        self.generator = self.generator or torch.Generator().manual_seed(0)
        batch = torch.utils.data.default_collate(rows)
        return batch | {"labels": torch.randint(9, batch["labels"].shape, generator=self.generator)}


def test_a_collator_that_makes_its_own_generator(tmp_path):
    assert_resumes(lambda *args, **kwargs: build(*args, given={"data_collator": Masker()}, **kwargs), tmp_path, [4])


def stream(rows=17):
    import datasets

    data = [{"input_ids": [index] * 3, "labels": [index + 1] * 3} for index in range(rows)]
    return datasets.Dataset.from_list(data).to_iterable_dataset(2).with_format("torch")


def test_a_stream_in_any_pass(tmp_path):
    given = {"train_dataset": stream().shuffle(seed=0, buffer_size=4)}
    assert_resumes(partial(build, given=given, eval_strategy="epoch"), tmp_path, (1, 3, 5))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_has_the_stock_trainers_order(tmp_path, workers):
    given = {"train_dataset": stream(36).shuffle(seed=0, buffer_size=4), "data_collator": None}
    settings = {"given": given, "dropout": 0.0, "dataloader_num_workers": workers, "save_strategy": "no"}
    found, expected = (trained(build(tmp_path, devices, **settings)) for devices in (1, None))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("hook", "step"), [("on_step_begin", 1), ("on_pre_optimizer_step", 2), ("on_step_end", 4)])
def test_sigterm(tmp_path, hook, step):
    import transformers

    def send(self, args, state, control, **_):
        if state.global_step == step:
            os.kill(os.getpid(), signal.SIGTERM)

    make = partial(build, save_strategy="no", enable_jit_checkpoint=True, **RANDOM)
    before, sender = signal.getsignal(signal.SIGTERM), type("Sender", (transformers.TrainerCallback,), {hook: send})
    make(tmp_path, given={"callbacks": [sender]}).train()
    (saved,) = tmp_path.iterdir()
    assert saved.name == f"checkpoint-{step + (hook != 'on_step_end')}" and signal.getsignal(signal.SIGTERM) == before
    torch.testing.assert_close(trained(make(tmp_path), saved), trained(make(tmp_path)), rtol=0, atol=0)


def test_a_resume_that_cannot_be_exact_is_refused(tmp_path):
    build(tmp_path, max_steps=1).train()
    other = build(tmp_path)
    other.global_batch_size = other._train_batch_size = 4
    with pytest.raises(tr.MismatchError, match="6 rows a step, so global_batch_size=4"):
        other.train(True)
    with pytest.raises(tr.MismatchError, match=r"does not give the batches.*ignore_data_skip=True"):
        build(tmp_path, data_seed=1).train(True)
    assert build(tmp_path, data_seed=1, ignore_data_skip=True, save_only_model=True).train(True).global_step == 7
    with pytest.raises(tr.MismatchError, match="no optimizer state"):
        build(tmp_path).train(True)


def test_a_checkpoint_is_released_as_the_stock_trainers_is(tmp_path):
    import safetensors.torch

    weights = trained(build(tmp_path / "run", max_steps=1))[0]
    tr.release(tmp_path / "run/checkpoint-1", tmp_path / "model.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), dict(weights))


def test_a_checkpoint_of_release_0_2(tmp_path):
    make = partial(build, tmp_path, dropout=0.0, save_strategy="no", **RANDOM)
    found = trained(make(), Path(__file__).with_name("trainer-0.2.0"))
    torch.testing.assert_close(found, trained(make(None)), rtol=1e-4, atol=1e-4)


def test_a_checkpoint_of_the_stock_trainer_in_a_streams_second_pass(tmp_path):
    make = partial(build, dropout=0.0, given={"train_dataset": stream(), "data_collator": None})
    expected = trained(make(tmp_path, None))[0]
    torch.testing.assert_close(trained(make(tmp_path), tmp_path / "checkpoint-4")[0], expected)
