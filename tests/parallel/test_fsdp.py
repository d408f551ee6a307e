"""`parallelize` over FSDP2, in real jobs of 1 to 4 ranks (see fsdp_job.py), and `clip_grad_norm_`."""

import json
import os
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import torchrelay as tr
from tests.parallel.fsdp_models import STEPS, Language, steps_with_clipping, train, trainer
from tests.support import jobs

SCENARIOS = {
    2: [
        "start_on_2",
        "zero_redundancy",
        "mixed_precision",
        "activation_checkpointing",
        "frozen_layers_and_lora",
        "what_cannot_be_right_is_refused",
        "the_check_allows_for_mixed_precision",
        "backward_enters_a_unit_from_the_side",
        "a_wrong_cut_is_repaired",
        "the_example_is_stopped",
        "the_trainer_starts",
    ],
    3: [
        "go_on_from_the_meta_device_with_own_rows",
        "zero_redundancy",
        "gradients_are_one_devices",
        "ranks_take_different_paths",
        "batch_norm_and_recurrent_layers",
        "a_failure_on_one_rank_is_an_error_on_all",
        "the_example_finishes",
        "the_trainer_resumes",
    ],
    1: ["go_on_alone", "mixed_precision"],
    4: ["mixed_precision", "other_layouts", "clipping", "tensor_and_pipeline_parallelism_are_refused"],
}
HEAVY = ["peft", "transformers.models.gpt2.modeling_gpt2", "torchrelay.integrations.transformers"]


@pytest.fixture(autouse=True)
def float64():
    """This takes the place of the folder's own fixture, since the jobs are in float32."""


def run_jobs(folder, scenarios, imports=()):
    command = [sys.executable, "-m", "tests.parallel.fsdp_job", folder, json.dumps([imports, scenarios])]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=jobs.ROOT, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def save_tiny_gpt(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = ["[END]", "[UNK]", "The", "the", "relay", "baton", "on", "and", "to", ".", ","]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="[END]").save_pretrained(folder)
    sizes = {"n_embd": 10, "n_layer": 2, "n_head": 2, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(words), **sizes)).save_pretrained(folder)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    save_tiny_gpt(folder / "gpt")
    return SimpleNamespace(folder=folder, output=run_jobs(folder, SCENARIOS, HEAVY))


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_same_files(found, expected):
    (weights,) = expected.glob("*.safetensors")
    assert_same_bits(load_file(found / weights.name), load_file(weights))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*all its work on one")
class TestJobs:
    @pytest.mark.parametrize(("ranks", "name"), [(ranks, each) for ranks in SCENARIOS for each in SCENARIOS[ranks]])
    def test_in_the_job(self, ran, ranks, name):
        assert (ran.folder / f"{name} on {ranks}").exists(), ran.output

    def test_a_run_on_2_3_and_1_ranks_ends_unsharded_with_an_unbroken_runs_bits(self, ran, tmp_path):
        assert tr.load(ran.folder / "run", model=Language())["step"] == STEPS - 2
        resumed = train(Language(seed=9), ran.folder / "run", STEPS)
        assert_same_bits(resumed.state_dict(), train(Language(), tmp_path, STEPS).state_dict())

    def test_zero_redundancy_on_2_and_3_ranks_has_plain_adams_bits(self, ran):
        plain, found = tr.parallelize(Language(), devices=1, micro_batch_size=2), Language(seed=1)
        tr.load(ran.folder / "zero", model=found)
        torch.manual_seed(0)
        steps_with_clipping(plain, torch.optim.AdamW(plain.parameters(), lr=0.01), 4)
        assert_same_bits(found.state_dict(), plain.state_dict())

    def test_mixed_precision_has_the_same_bits_on_every_count(self, ran):
        first, *others = (torch.load(ran.folder / f"mixed {ranks}.pt") for ranks in (1, 2, 4))
        assert_same_bits(others, [first, first])
        assert not torch.equal(*(each["head.bias"] for each in first.values()))  # by the type of the sum

    def test_the_example_has_an_unbroken_runs_bits(self, ran, root, tmp_path):
        from transformers import AutoModelForCausalLM

        runpy.run_path(root / "examples" / "finetune_fsdp.py")["main"](ran.folder / "gpt", tmp_path / "unbroken", 4)
        folders = ran.folder / "example-released", tmp_path / "unbroken-released", ran.folder / "gpt"
        found, expected, start = (AutoModelForCausalLM.from_pretrained(each).state_dict() for each in folders)
        assert_same_bits(found, expected)
        assert not any(torch.equal(found[name], start[name]) for name in start)
        assert re.findall(r"step (\d): loss", ran.output) == list("1234")

    def test_the_trainer_has_the_bits_of_one_process(self, ran):
        """It ran on 2 ranks, went on from there on 3, and goes on from those here."""
        (unbroken := trainer(ran.folder, "unbroken")).train()
        (ended := trainer(ran.folder, "ended")).train(str(ran.folder / "resumed" / "checkpoint-3"))
        (lora := trainer(ran.folder, "plain lora", lora=True)).train()
        lora.save_model(ran.folder / "plain lora" / "best")
        for name in ("trainer", "resumed", "ended"):
            assert_same_files(*(ran.folder / each / "checkpoint-4" for each in (name, "unbroken")))
        assert_same_files(*(ran.folder / each / "best" for each in ("lora", "plain lora")))
        losses = [[x["eval_loss"] for x in made.state.log_history if "eval_loss" in x] for made in (ended, unbroken)]
        assert losses[0] == losses[1] != []

    @pytest.mark.parametrize(
        "config", [{"version": 1}, {"state_dict_type": "SHARDED_STATE_DICT"}, {"auto_wrap_policy": "SIZE_BASED_WRAP"}]
    )
    def test_settings_that_the_trainer_refuses(self, ran, config):
        with pytest.raises(tr.UsageError, match=f"fsdp_config: .*{next(iter(config.values()))}"):
            trainer(ran.folder, "refused", fsdp_config=config)


@pytest.mark.slow
@pytest.mark.cuda
def test_on_4_gpus_each_holds_under_half_of_a_replica(tmp_path):
    if torch.cuda.device_count() < 4:
        pytest.skip("It needs four GPUs.")
    print(output := run_jobs(tmp_path, {4: ["on_gpus"]}))
    assert (tmp_path / "on_gpus on 4").exists(), output


def with_gradients(gradients):
    parameters = [nn.Parameter(torch.zeros(each.shape, dtype=each.dtype)) for each in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    return parameters


@pytest.mark.parametrize("scale", [0, 1e-25, 1e-3, 1, 1e25])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_clipping_is_torchs_in_float64(dtype, scale):
    gradients = [torch.randn(shape, dtype=dtype) * scale for shape in ((600, 500), (), (0, 3), (7,))]
    ours, theirs = with_gradients(gradients), with_gradients([each.double() for each in gradients])
    found = [tr.clip_grad_norm_([*ours, nn.Parameter(torch.ones(1))], 2), *(each.grad for each in ours)]
    expected = [nn.utils.clip_grad_norm_(theirs, 2), *(each.grad for each in theirs)]
    tolerance = 1e-12 if dtype == torch.float64 else 3e-7
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0, check_dtype=False)


def test_the_norm_has_the_same_bits_however_the_values_are_cut():
    values = torch.randn(300_000) * torch.randn(300_000).exp()
    cuts = [values], values.flip(0).split(70_001), values.view(-1, 3).unbind(1)
    assert len({tr.clip_grad_norm_(with_gradients(cut), 1).item() for cut in cuts}) == 1


def test_clipping_other_gradients():
    def norm(*gradients):
        return tr.clip_grad_norm_(with_gradients(gradients), 1).item()

    sparse = torch.sparse_coo_tensor([[0, 0, 1]], [1.0, 2.0, 4.0], (3,), check_invariants=True)
    assert norm(sparse) == norm(torch.tensor([3 + 4j])) == norm(torch.tensor([3.0]).half(), torch.tensor([4.0])) == 5
    assert norm() == 0 and norm(torch.tensor([1, -torch.inf])) == torch.inf
    assert str(norm(torch.ones(2), torch.tensor([torch.nan, torch.inf]))) == "nan"
