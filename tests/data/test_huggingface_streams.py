"""Streams of the `datasets` library, on files that the tests write. The oracle is the library's own iteration."""

import json
import random
import warnings
from collections import Counter

import pytest

import torchrelay as tr
from tests.data.test_loader import resumed_from

pytestmark = pytest.mark.slow
SHARDS, ROWS = 3, 60


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    import datasets
    import pyarrow
    from pyarrow import parquet

    folder = tmp_path_factory.mktemp("shards")
    for shard in range(2 * SHARDS):
        rows = [{"id": row, "text": "xy" * (1 + row % 5)} for row in range(shard * ROWS, (shard + 1) * ROWS)]
        (folder / f"{shard}.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
        parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{shard}.parquet", row_group_size=16)

    def load(kind="json", first=0):
        files = [str(folder / f"{shard}.{kind}") for shard in range(first, first + SHARDS)]
        return datasets.load_dataset(kind, data_files=files, split="train", streaming=True, cache_dir=folder / "cache")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)
        yield load


def noise(row):
    return {"noise": random.random()}


def pack(documents):
    tokens = [number for number, text in zip(documents["id"], documents["text"], strict=True) for _ in text]
    return {"id": [tokens[at : at + 8] for at in range(0, len(tokens) - 7, 8)]}


def mixed(load):
    from datasets import interleave_datasets

    sources = [load().map(noise), load("parquet", SHARDS).map(noise)]
    return interleave_datasets(sources, [0.6, 0.4], seed=0, stopping_strategy="all_exhausted_without_replacement")


# Each has whether its own state can be trusted.
STREAMS = {
    "jsonl": (lambda load: load().with_format("torch"), True),
    "filtered": (lambda load: load("parquet").map(noise).filter(lambda row: row["id"] % 3), True),
    "packed": (lambda load: load().map(pack, batched=True, batch_size=20, remove_columns=["id", "text"]), True),
    "shuffled": (lambda load: load("parquet").map(noise).shuffle(seed=1, buffer_size=20), False),
    "interleaved": (mixed, None),  # The draws that it has read ahead are not in its state.
}


def make(stream, **options):
    return tr.DataLoader(stream, 8, **{"seed": 0, "shuffle_buffer": 16, "collate_fn": as_text} | options)


def as_text(rows):
    return [(str(row["id"]), row.get("noise")) for row in rows]


@pytest.mark.parametrize("name", STREAMS)
def test_every_row_comes_once_whatever_the_workers_and_the_stops(load, name, tmp_path):
    build, has_state = STREAMS[name]
    stream = build(load)
    before, unbroken = random.getstate(), make(stream)
    epochs = [list(unbroken), list(unbroken)]
    assert random.getstate() == before and unbroken.readers == SHARDS
    expected, rows = epochs[0] + epochs[1], [row for batch in epochs[1] for row in batch]
    assert Counter(key for key, _ in rows) == Counter(str(row["id"]) for row in stream)
    draws = [draw for batch in expected for _, draw in batch if draw is not None]
    assert len(set(draws)) == len(draws)

    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tr.TorchrelayWarning)
        for workers, stop in (0, 9), (2, len(epochs[0]) + 7), (0, len(expected) - 3), (0, len(expected)):
            loader = make(stream, num_workers=workers)
            (run := tr.Checkpoints(tmp_path)).resume(loader=loader)
            found += [batch for _, batch in loader.steps(stop)]
            run.save(stop, loader=loader)
    assert found == expected
    assert has_state in (None, not any("was read again" in str(warning.message) for warning in caught))
    assert "xyxy" not in str(loader.state_dict())


@pytest.mark.filterwarnings("ignore:.*was read again")
def test_other_files_and_an_unseeded_shuffle_are_refused(load):
    for saved, other in (load(), load(first=1)), (load().shuffle(buffer_size=20), load().shuffle(buffer_size=20)):
        list((loader := make(saved)).steps(9))
        with pytest.raises(tr.MismatchError, match="does not give the rows that it gave"):
            next(iter(resumed_from(loader, make(other))))
