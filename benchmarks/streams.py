"""An epoch of a stream of `datasets` on 4 shards, tokenised and packed. A resume is timed up to its first batch.

Batches have 32 rows, and the workers' start is included. "Lines" parses JSON lines in plain Python. "JSONL" and
"Parquet" are packed into blocks of 128 tokens. Under `torchrun`, both loaders go through `shard`. Memory is the
process's peak. That row and the resume have a buffer of 10,000 rows.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import torchrelay as tr
from benchmarks.harness import Row, in_turn, run_python, timed

ROUNDS, SHARDS, DOCUMENTS, BUFFER = 4, 4, 4000, 10_000
WORDS = {f"word{number}": number for number in range(5000)}


class Lines(torch.utils.data.IterableDataset):
    num_shards = SHARDS

    def __init__(self, folder):
        self.files = sorted(Path(folder).glob("*.json"))

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        for path in self.files[info.id :: info.num_workers] if info else self.files:
            with path.open() as lines:
                yield from (torch.tensor(tokenise(json.loads(line)["text"])[:64]) for line in lines)


class Counted(torch.utils.data.IterableDataset):
    """A stream with a state. Each row is a number, or `width` bytes."""

    def __init__(self, length, width=0):
        self.length, self.width, self.done = length, width, 0

    def __iter__(self):
        while self.done < self.length:
            self.done += 1
            yield torch.ones(self.width, dtype=torch.uint8) if self.width else self.done

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def tokenise(text):
    return [WORDS[word] for word in text.split()]


def pack(documents):
    tokens = [token for text in documents["text"] for token in tokenise(text)]
    return {"tokens": [tokens[at : at + 128] for at in range(0, len(tokens) - 127, 128)]}


def packed(kind, folder):
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    files = sorted(map(str, Path(folder).glob(f"*.{kind}")))
    stream = datasets.load_dataset(kind, data_files=files, split="train", streaming=True, cache_dir=f"{folder}/cache")
    return stream.map(pack, batched=True, remove_columns="text")


def collate(rows):
    return torch.stack(rows) if isinstance(rows[0], torch.Tensor) else torch.tensor([row["tokens"] for row in rows])


def write_shards(folder):
    import pyarrow
    from pyarrow import parquet

    draws, words = random.Random(0), list(WORDS)
    for shard in range(SHARDS):
        documents = [{"text": " ".join(draws.choices(words, k=draws.randint(64, 256)))} for _ in range(DOCUMENTS)]
        Path(folder, f"{shard}.json").write_text("".join(json.dumps(document) + "\n" for document in documents))
        parquet.write_table(pyarrow.Table.from_pylist(documents), Path(folder, f"{shard}.parquet"))


def epochs(stream, workers, shuffle_buffer=0, wrap=lambda loader: loader):
    loaders = {
        "ours": tr.DataLoader(stream, 32, num_workers=workers, collate_fn=collate, shuffle_buffer=shuffle_buffer),
        "peer": torch.utils.data.DataLoader(stream, 32, num_workers=workers, collate_fn=collate),
    }
    return in_turn({side: timed(partial(drain, wrap(loader))) for side, loader in loaders.items()}, ROUNDS)


def drain(loader):
    for _ in loader:
        pass


def resume_at(row):
    def build():
        return tr.DataLoader(Counted(10**9), 100, shuffle_buffer=BUFFER, seed=0)

    def resume():
        (loader := build()).load_state_dict(saved.state_dict())
        next(iter(loader))

    drain((saved := build()).steps(row // 100))
    return resume


PEAK = """
import sys, torchrelay as tr
from benchmarks.streams import BUFFER, Counted, drain
drain(tr.DataLoader(Counted(int(sys.argv[1]), 4096), 32, shuffle_buffer=BUFFER))
"""


def rows():
    with tempfile.TemporaryDirectory() as folder:
        write_shards(folder)
        streams = {"lines": Lines(folder), "JSONL": packed("json", folder), "Parquet": packed("parquet", folder)}
        for name, stream in streams.items():
            for workers, buffer in [(0, 0), (2, 0), (2, 1000)][: 3 if name == "JSONL" else 2]:
                costs = epochs(stream, workers, buffer)
                case = f"{name}, {workers} workers" + f", ours with a buffer of {buffer:,}" * bool(buffer)
                yield Row(case, costs["ours"], "torch's DataLoader", costs["peer"])
        command = (
            "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m benchmarks.streams"
        )
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        costs = json.loads(subprocess.check_output([sys.executable, *command.split(), folder], env=environment))
        yield Row("JSONL on 2 ranks, 0 workers", costs["ours"], "torch's DataLoader", costs["peer"])
    costs = in_turn({"late": timed(resume_at(10**7)), "early": timed(resume_at(100))}, ROUNDS)
    yield Row("resume at row 10 million", costs["late"], "at row 100", costs["early"])
    long, short = (run_python(PEAK, length)[1] for length in (50 * BUFFER, 5 * BUFFER))
    yield Row("memory for 500,000 rows of 4 KiB", [long], "for 50,000", [short], unit="B")


if __name__ == "__main__":
    found = epochs(packed("json", sys.argv[1]), 0, wrap=tr.shard)
    if tr.is_main_process():
        print(json.dumps(found))
