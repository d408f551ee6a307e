"""Whatever a file holds, the outcome is a result or a TorchrelayError, soon and in little memory."""

import contextlib
import gzip
import json
import os
import pickle
import random
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import torchrelay as tr
from tests.formats.support import (
    adam_state,
    assert_refused,
    assert_same,
    network,
    repacked,
    save_tar,
    saved,
    with_aliases,
    with_pickle,
    written,
)
from torchrelay.formats.core import limits
from torchrelay.formats.core.assembled import TiledTensor
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.storage import Memory, Storage
from torchrelay.formats.core.tensor import StridedTensor


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, stop, shape):
    return {"dtype": "U8", "shape": shape, "data_offsets": [start, stop]}


def tar_of_a_file(buffer):
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("model.pt"))


FILES = [
    (b"", "is empty"),
    (b"PK\x03", "truncated"),
    (b"\xef\xbb\xbf\r\n<!doctype HTML><html>", "HTML page.*Download it again"),
    (b'<?xml version="1.0"?><Error>AccessDenied</Error>', "XML document"),
    (b"version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\nsize 12\r\n", "Git LFS pointer.*git lfs pull"),
    (b"GGUF\x03\0\0\0" + bytes(40), "GGUF"),
    (b"\x08\x09\x12\x07pytorch\x1a\x052.1.0", "ONNX"),
    (b"\x89HDF\r\n\x1a\n" + bytes(40), "HDF5"),
    (b'{"error": "Entry not found"}', "JSON document"),
    (b"Entry not found", "starts with b'Entry not found'"),
    (bytes(5000), "zeros"),
    (pickle.dumps({"weights": [1.0]}), "plain pickle"),
    (gzip.compress(b"<html></html>"), "HTML page"),
    (gzip.compress(gzip.compress(b"data")), "more than once"),
    (written(lambda buffer: np.save(buffer, np.ones(3))), "NumPy array"),
    (written(tar_of_a_file), "tar archive of other files"),
    ((10**9).to_bytes(8, "little") + b"{}", "header .* past the limit"),
    (b"\xff" * 8 + b"{}", "past the limit of 100,000,000"),
    (safetensors_bytes(b'{"a":' + b"[" * 100_000), "nested past the limit"),
    (safetensors_bytes({"w": entry(0, 8, [8])}, bytes(4)), "truncated"),
    (safetensors_bytes({"w": entry(0, 4, [8])}, bytes(4)), "does not fit"),
    (safetensors_bytes({"w": entry(0, 4, [-2, -2])}, bytes(4)), "shape"),
    (safetensors_bytes({"a": entry(0, 4, [4]), "b": entry(2, 6, [4])}, bytes(6)), "overlap"),
    (safetensors_bytes({"w": {**entry(0, 3, [4]), "dtype": "F6_E2M3"}}, bytes(3)), "type 'F6_E2M3'"),
]


@pytest.mark.parametrize(("data", "cause"), FILES, ids=[cause for _, cause in FILES])
def test_foreign_and_damaged_files(tmp_path, data, cause):
    (tmp_path / "model.pt").write_bytes(data)
    assert_refused(tmp_path / "model.pt", cause)


def test_paths_that_are_no_files(tmp_path):
    assert_refused(tmp_path / "absent.pt", "absent.pt does not exist")
    (tmp_path / "link.pt").symlink_to("absent.pt")
    assert_refused(tmp_path / "link.pt", "link to a file that does not exist")
    os.mkfifo(tmp_path / "pipe.pt")
    assert_refused(tmp_path / "pipe.pt", "not a regular file")
    with pytest.raises(tr.TorchrelayError, match="not a regular file"):
        tr.release(saved(network().state_dict(), tmp_path / "m.pt"), tmp_path / "pipe.pt", force=True)
    for value in ("", None, "a\0b", "x" * 5000):
        with pytest.raises(tr.TorchrelayError):
            tr.inspect(value)


class View:
    def __init__(self, *geometry):
        self.geometry = geometry

    def __reduce__(self):
        function, (storage, *_) = torch.zeros(10).__reduce_ex__(2)
        return function, (storage, *self.geometry, False, {})


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    ("geometry", "cause"),
    [
        ((1, (10,), (1,)), "outside its storage"),
        ((0, (3, 3), (4, 1)), "outside its storage"),
        ((-1, (2,), (1,)), "before its storage"),
        ((5, (2,), (-1,)), "impossible strides"),
        ((0, (2**40, 2**40), (0, 0)), "impossible shape"),
        ((0, (2**20, 2**20), (0, 0)), "would expand"),
    ],
)
def test_impossible_views(tmp_path, geometry, cause, is_zip):
    assert_refused(
        saved({"a.weight": View(*geometry)}, tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip), cause
    )


def test_checksum_covers_the_whole_storage_of_a_view(tmp_path):
    base = torch.arange(100.0)
    source = saved({"a.weight": base[10:20], "b.weight": base.view(10, 10).T}, tmp_path / "m.pt")
    source.write_bytes(source.read_bytes().replace(base[12:14].numpy().tobytes(), bytes(8)))
    for select in ("a", "b"):
        assert_refused(source, "checksum mismatch in tensor 'weight'", select=select)


def test_tiles_must_not_overlap():
    def tile(*shape):
        return StridedTensor(Storage(Memory("data", bytes(9)), 0, 9), DTYPES["uint8"], shape)

    pinwheel = [((0, 0), tile(1, 2)), ((0, 2), tile(2, 1)), ((2, 1), tile(1, 2)), ((1, 0), tile(2, 1))]
    assert TiledTensor("w", DTYPES["uint8"], (3, 3), [*pinwheel, ((1, 1), tile(1, 1))]).numpy().shape == (3, 3)
    with pytest.raises(tr.TorchrelayError, match="do not cover"):
        TiledTensor("w", DTYPES["uint8"], (3, 3), [*pinwheel, ((0, 0), tile(1, 1))])


DOUBLING = b"N" + b"2\x86" * 200  # a tuple with 2**200 leaves
PICKLES = {
    "deep lists": (b"]" * 20_000 + b"a" * 19_999 + b".", "nesting"),
    "deep marks": (b"(" * 1_000_000, "nesting"),
    "deep key": (b"}N" + b"\x85" * 100_000 + b"Ns.", "nesting"),
    "doubling key": (b"}" + DOUBLING + b"Ns.", "nesting"),
    "doubling set": (b"c__builtin__\nset\n]" + DOUBLING + b"a\x85R.", "nesting"),
    "doubling value": (DOUBLING + b".", "no tensors"),
    "huge memo": (b"Nr\xff\xff\xff\x7f.", "no tensors"),
    "huge bytes": (b"\x96" + (2**40).to_bytes(8, "little"), "truncated"),
    "huge integer": (b"\x8b\xff\xff\xff\x7f", "truncated"),
    "list in itself": (b"]2a.", "no tensors"),
    "module in itself": (b"cm\nM\n)Rq\0}U\x08_modules}U\x01ah\0ssb.", "nesting"),
}


@pytest.mark.parametrize("case", PICKLES)
@pytest.mark.slow
def test_hostile_pickles(tmp_path, case):
    data, cause = PICKLES[case]
    source = with_pickle(tmp_path / "m.pt", b"\x80\x02" + data)
    tracemalloc.start()
    try:
        assert_refused(source, cause)
        with contextlib.suppress(tr.TorchrelayError):
            str(tr.inspect(source, check=True, depth=32))
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def test_expansion(tmp_path, monkeypatch):
    assert_refused(with_pickle(tmp_path / "m.pt", b"N" * 20_000_000, compression=zipfile.ZIP_DEFLATED), "would expand")
    monkeypatch.setitem(limits.check_expansion.__kwdefaults__, "floor", 10**6)
    source = saved({"a.weight": torch.zeros(10**6)}, tmp_path / "m.pt")
    packed = gzip.compress(source.read_bytes())
    for data in (packed, packed + gzip.compress(b"")):  # the second does not state its size
        (tmp_path / "m.gz").write_bytes(data)
        assert_refused(tmp_path / "m.gz", "would expand")
    assert_refused(repacked(source, compression=zipfile.ZIP_DEFLATED), "would expand")


def valid_source(kind, folder):
    """A source, and the file of it to spoil."""
    model, path = network(), folder / "m.pt"
    tree = {"model": model if "whole" in kind else model.state_dict(), "optimizer": adam_state(network())}
    if kind == "dcp":
        dcp.save({"model": tree["model"], "epoch": 1}, checkpoint_id=folder / "dcp", no_dist=True)
        return folder / "dcp", folder / "dcp" / ".metadata"
    if kind == "index":
        tr.release(saved(tree, path), folder / "shards", max_shard_size=100)
        return folder / "shards", folder / "shards" / "model.safetensors.index.json"
    if kind in ("npz", "pickle"):
        arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
        path.write_bytes(
            written(lambda out: np.savez_compressed(out, **arrays) if kind == "npz" else pickle.dump(arrays, out, 2))
        )
    elif kind == "script":
        torch.jit.trace(model.eval(), torch.ones(2, 5)).save(path)
    elif kind == "export":
        path.write_bytes(
            written(lambda out: torch.export.save(torch.export.export(model.eval(), (torch.ones(2, 5),)), out))
        )
    elif kind == "bundle":
        with tarfile.open(path, "w") as archive:
            archive.add(saved(tree, folder / "inner.pt"), "inner.pt")
    elif kind == "safetensors":
        save_file(tree["model"], path)
    elif kind == "tar":
        save_tar(tree["model"], path)
    else:
        saved(tree, path, _use_new_zipfile_serialization="legacy" not in kind)
    if kind == "deflated":
        repacked(path, compression=zipfile.ZIP_DEFLATED)
    if kind == "gzip":
        path.write_bytes(gzip.compress(path.read_bytes()))
    return path, path


def spoiled(data, generator):
    data = bytearray(data)
    if generator.random() < 0.2:
        return data[: generator.randrange(len(data))]
    filled = [position for position, byte in enumerate(data) if byte]
    for position in generator.sample(filled, generator.choice([1, 1, 3])):
        data[position] = generator.choice(
            [0, 255, data[position] ^ 1, generator.randrange(256), generator.choice(data)]
        )
    return data


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    [
        "zip",
        "deflated",
        "gzip",
        "legacy",
        "whole legacy",
        "tar",
        "safetensors",
        "index",
        "dcp",
        "npz",
        "pickle",
        pytest.param("script", marks=pytest.mark.torchscript),
        "export",
        "bundle",
    ],
)
@pytest.mark.slow
def test_truncated_and_mutated(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    source, victim = valid_source(kind, tmp_path)
    data, generator, refusals = victim.read_bytes(), random.Random(kind), 0
    for _ in range(100):
        victim.write_bytes(spoiled(data, generator))
        with contextlib.suppress(tr.TorchrelayError):
            str(tr.inspect(source, check=True))
        try:
            report = tr.release(source, tmp_path / "out.safetensors", force=True)
        except tr.TorchrelayError:
            refusals += 1
            continue
        if kind in ("zip", "deflated", "gzip"):  # these have checksums, so a result is the right one
            assert_same(with_aliases(report.output), network().state_dict())
    assert refusals >= 15
