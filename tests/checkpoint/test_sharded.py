"""FSDP2, tensor parallelism, ZeRO and each rank's own state, in real jobs of 2, 3 and 4 ranks. See sharded_job.py."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import torchrelay as tr
from tests.checkpoint.helpers import Language, language_run, train_language
from tests.checkpoint.test_format import VERSION_2
from tests.support import jobs

pytestmark = pytest.mark.slow

SCENARIOS = {
    2: [
        "start_on_2",
        "write_dcp",
        "zero_redundancy",
        "a_meta_model_needs_no_to_empty",
        "loading_code_gets_shards",
        "a_mismatch_on_one_rank_changes_none",
        "a_failed_write_on_one_rank_leaves_the_last_checkpoint",
        "a_background_save_has_its_own_copy",
        "state_of_another_shape_is_replicated",
        "parts_go_with_their_checkpoint_unless_it_was_copied",
        "dropout_resumes_with_the_same_bits",
        "each_rank_resumes_as_itself",
        "ranks_that_start_apart_stay_apart_after_a_save_by_rank_0",
        "a_save_that_a_rank_never_reached_is_refused",
        "version_2_items",
    ],
    3: [
        "go_on_with_3",
        "read_dcp",
        "zero_redundancy",
        "a_rank_reads_its_share",
        "column_shards_are_verified_in_even_parts",
        "damage_on_one_rank_changes_none",
        "one_ranks_signal_stops_all",
        "on_another_count_generators_part_and_the_rest_is_refused",
    ],
    4: ["finish_on_a_grid", "every_layout_saves_the_plain_state", "tensors_of_any_placement"],
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder, outputs = tmp_path_factory.mktemp("sharded"), {}
    for ranks, scenarios in SCENARIOS.items():
        if ranks == 4:
            language_run(folder / "run", Language(seed=2), 6)
        with jobs.agent(
            ranks, "-m", "tests.checkpoint.sharded_job", folder, *scenarios, forked=jobs.TRAINING
        ) as process:
            outputs[ranks] = process.communicate(timeout=280)[0]
    return SimpleNamespace(folder=folder, outputs=outputs)


def unbroken(steps):
    model = Language()
    train_language(model, torch.optim.AdamW(model.parameters(), lr=0.01), range(steps))
    return model.state_dict()


@pytest.mark.parametrize(("ranks", "scenario"), [(ranks, each) for ranks in SCENARIOS for each in SCENARIOS[ranks]])
def test_in_the_job(ran, ranks, scenario):
    assert (ran.folder / f"{scenario} on {ranks}").exists(), ran.outputs[ranks]


def test_from_2_ranks_to_3_to_a_plain_module_to_a_grid_and_released(ran):
    assert [path.stem for path in tr.Checkpoints(ran.folder / "run").paths] == [f"step-0000000{n}" for n in (4, 6, 8)]
    released = load_file(tr.release(ran.folder / "run", ran.folder / "released.safetensors").output)
    expected = unbroken(8)
    assert len(released) == len(expected) - 1  # The tie is stored once.
    torch.testing.assert_close(released, {name: expected[name] for name in released}, rtol=0, atol=1e-10)


@pytest.mark.parametrize("way", ["unconsolidated", "every rank", "rank 0"])
def test_zero_from_2_ranks_to_3_to_a_plain_optimizer(ran, way):
    model = Language(seed=1)
    language_run(ran.folder / f"zero {way}", model, 6)
    torch.testing.assert_close(model.state_dict(), unbroken(6), rtol=0, atol=1e-10)


def test_a_dcp_folder_fills_a_plain_model_and_its_optimizer(ran):
    model = Language(seed=1)
    optimizer = torch.optim.AdamW([*model.parameters()][::-1])
    tr.load(ran.folder / "dcp", model=model, optimizer=optimizer)
    train_language(model, optimizer, range(2, 4))
    torch.testing.assert_close(model.state_dict(), unbroken(4), rtol=0, atol=1e-10)


def test_a_sharded_save_is_still_written_as_version_2_was(ran):
    report = tr.diff(ran.folder / VERSION_2.name, VERSION_2, state=True)
    # Later versions of torch add settings to an optimizer's groups.
    assert not report.differences and all("param_groups" in name for name in report.only_in_a + report.only_in_b)
