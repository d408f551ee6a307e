"""Runs that began without a launcher go on in a job of two ranks, with the same bits."""

import pytest
import torch

from tests.integrations import mixing, runs, subclasses
from tests.support import jobs

pytestmark = pytest.mark.slow


def test_trainer_and_lightning_resume_in_a_job(tmp_path):
    from tests.integrations import lit

    alone = runs.with_dropout(tmp_path / "alone", 1)
    alone.train()
    logged = runs.history(alone)
    expected = alone.model.state_dict(), alone.evaluate()["eval_loss"]
    of_lightning = lit.with_dropout(tmp_path / "lit-alone", 1)
    repaired = [mixing.results(build, 1, micro_batch_size=2)[0] for build in mixing.IN_A_JOB]
    of_grpo = runs.finished(subclasses.sampling(tmp_path, 1))
    embedder = subclasses.of_sentence_transformers(tmp_path / "embedder", None)
    of_stock = (runs.finished(embedder), embedder.evaluate()["eval_mean_accuracy"]), lit.with_habits_of_ddp("auto")
    with jobs.agent(2, "-m", "tests.integrations.runs", tmp_path) as job:
        jobs.finish(job)
    for rank in range(2):
        found = torch.load(tmp_path / f"rank{rank}.pt")
        torch.testing.assert_close(found["trainer"][:2], expected, rtol=0, atol=0)
        assert found["trainer"][2][: len(logged) - 1] == logged[:-1]
        torch.testing.assert_close(found["lightning"], of_lightning, rtol=0, atol=0)
        torch.testing.assert_close([values for values, _ in found["mixing"]], repaired, rtol=0, atol=0)
        assert max(rows for _, rows in found["mixing"]) <= 2
        torch.testing.assert_close(found["grpo"], of_grpo, rtol=0, atol=0)
        torch.testing.assert_close((found["embedder"], found["habits"]), of_stock, rtol=1e-3, atol=1e-4)
        assert found["preempted"] == 2 and found["habits"][1] == [34, 34, 34]
    assert [path.name for path in (tmp_path / "preempted").iterdir()] == ["checkpoint-2"]
    names = [{path.name for path in (tmp_path / run / "checkpoint-8").iterdir()} for run in ("alone", "job")]
    assert names[0] == names[1]
    assert sorted(path.name for path in (tmp_path / "lit-job").iterdir()) == ["epoch=1.ckpt", "epoch=2.ckpt"]
