"""The oracle is the stock trainer of TRL or sentence-transformers, on one device with the whole batch."""

import pytest
import torch

import torchrelay as tr
from tests.integrations import mixing, runs, subclasses

pytestmark = pytest.mark.slow

CASES = [
    ("SFT", 2, {}),
    ("SFT", 1, {"padding_free": True, "max_length": None}),
    ("SFT", 1, {"packing": True, "max_length": 8}),
    ("DPO", 1, {}),
    ("DPO", 1, {"precompute_ref_log_probs": True}),
    ("KTO", 1, {}),
    ("Reward", 1, {}),
    ("GRPO", 1, {"num_generations": 4, "gradient_accumulation_steps": 2, "num_iterations": 2}),
    ("GRPO", 2, {"num_generations": 4, "generation_batch_size": 8, "beta": 0.1, "gradient_checkpointing": True}),
    ("RLOO", 1, {"num_generations": 4, "steps_per_generation": 2}),
    ("Distillation", 1, {}),
]


def trained(trainer, rounds):
    (subclasses.sharing_rollouts(trainer, rounds) if hasattr(trainer, "reward_funcs") else trainer).train()
    return trainer.model.state_dict(), runs.history(trainer)


@pytest.mark.parametrize(("name", "devices", "settings"), CASES, ids=[f"{n}-{'-'.join(s)}" for n, _, s in CASES])
def test_trl(tmp_path, name, devices, settings):
    ours = subclasses.of_trl(name, tmp_path, devices, **settings)
    others = [getattr(ours, "ref_model", None), *getattr(ours, "teacher_models", {}).values()]
    counted = next(filter(None, [*others, ours.model]))
    mixing.count_rows(counted.base_model, dim=int("padding_free" in settings))
    found = trained(ours, rounds := [])
    assert mixing.last_rows() <= (12 if "padding_free" in settings else 2)
    expected = trained(subclasses.of_trl(name, tmp_path, None, **settings), rounds)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    assert expected[1][0]["grad_norm"] > 1e-3


def test_rollouts_and_other_models_in_mixed_precision(tmp_path):
    settings = {"num_generations": 2, "beta": 0.1, "bf16": True, "max_steps": 1}
    trainers, rounds = [subclasses.of_trl("GRPO", tmp_path, devices, **settings) for devices in (2, None)], []
    found, expected = (trained(trainer, rounds)[0] for trainer in trainers)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.005)


def test_sentence_transformers(tmp_path):
    found, expected = (trained(subclasses.of_sentence_transformers(tmp_path, devices), []) for devices in (2, None))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_a_round_that_does_not_fill_whole_steps_is_refused(tmp_path):
    with pytest.raises(tr.UsageError, match=r"6 completions.*global_batch_size=4"):
        subclasses.of_trl("GRPO", tmp_path, 1, num_generations=2, generation_batch_size=6)
