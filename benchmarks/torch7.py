"""Loading a model is timed with reading every weight, since a mapped file costs nothing until then. The LSTM has 512
units, and its peer masks nothing.

The peer is the `torchfile` package, and files are in the page cache. The model has 400 MB of float weights in 100
layers. The tables map 200,000 words to their numbers, the numbers to the words, and the numbers to records of two
fields.

The release runs in a new process, on that model as a GPU would have saved it, with gradients as large again. Its peak
resident memory is set against `torchfile` merely loading the same file, since no other tool can release it without a
GPU.

The LSTM is an `nn.SeqLSTM` on 32 sequences of 100 steps, forward and backward. The sequences are padded in front by up
to 10 steps.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import torchfile

from benchmarks.harness import Row, in_turn, run_python, timed
from torchrelay import torch7

_RELEASE = "import sys; from torchrelay.cli import main; main(['release', sys.argv[1], '--force'])"
_PEER = "import sys, torchfile; torchfile.load(sys.argv[1])"


def _model(*, from_gpu):
    block = np.random.default_rng(0).standard_normal((1000, 1000), np.float32)

    def tensor(values):
        storage = torch7.Storage(values.size, np.float32)
        storage[:], storage.cuda = values.reshape(-1), from_gpu
        return np.ndarray(values.shape, np.float32, storage)

    def linear():
        fields = {"weight": tensor(block), "bias": tensor(block[0])}
        return torch7.Object("nn.Linear", fields | ({"gradWeight": tensor(block)} if from_gpu else {}))

    return torch7.Object("nn.Sequential", {"modules": [linear() for _ in range(100)]})


def _read_weights(load, path):
    return sum(layer.weight.sum() + layer.bias.sum() for layer in load(path).modules)


def _row(case, read, path):
    times = in_turn(
        {"ours": timed(lambda: read(torch7.load, path)), "peer": timed(lambda: read(torchfile.load, path))}, 7
    )
    return Row(case, times["ours"], "torchfile", times["peer"])


def _lstm_row(path, *, masked):
    generator = np.random.default_rng(0)
    weights = {"weight": generator.normal(0, 0.02, (1024, 2048)), "bias": np.zeros(2048)}
    torch7.save(path, torch7.Object("nn.SeqLSTM", {**weights, "maskzero": masked}))
    ours, peer, x = torch7.load_module(path), torch.nn.LSTM(512, 512), torch.randn(100, 32, 512)
    x[:10] *= torch.arange(10)[:, None, None] >= torch.randint(11, (32, 1))
    runs = {"ours": timed(lambda: ours(x).sum().backward()), "peer": timed(lambda: peer(x)[0].sum().backward())}
    times = in_turn(runs, 5)
    case = "train a loaded LSTM, with maskzero" if masked else "train a loaded LSTM"
    return Row(case, times["ours"], "torch.nn.LSTM", times["peer"])


def rows():
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "file.t7")
        torch7.save(path, _model(from_gpu=False))
        yield _row("load a 400 MB model and read every weight", _read_weights, path)

        words = [f"word{number}" for number in range(200_000)]
        for name, table in {
            "by word": {word: at for at, word in enumerate(words, 1)},
            "by number": words,
            "each a small table": [{"word": word, "count": at} for at, word in enumerate(words)],
        }.items():
            torch7.save(path, table)
            yield _row(f"load a table of 200,000 entries, {name}", lambda load, path: load(path), path)

        torch7.save(path, _model(from_gpu=True))
        peaks = in_turn({"ours": lambda: run_python(_RELEASE, path)[1], "peer": lambda: run_python(_PEER, path)[1]}, 3)
        yield Row("release a 400 MB model: peak memory", peaks["ours"], "torchfile.load", peaks["peer"], unit="B")

        for masked in (False, True):
            yield _lstm_row(path, masked=masked)
