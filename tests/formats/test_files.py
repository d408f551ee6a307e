"""Single files, against what real torch.save and the safetensors library write."""

import argparse
import collections
import gzip
import io
import math
import os
import pickle
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import torchrelay as tr
from tests.formats.support import assert_same, bytes_of, network, released, repacked, save_tar, saved
from torchrelay.formats.core import storage, tensor
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.source import open_source

ORDINARY = [name for name, dtype in DTYPES.items() if dtype.kind != "packed"]
LEGACY = {"_use_new_zipfile_serialization": False}


def noise(dtype, *shape):
    """Every bit pattern, NaNs included."""
    data = torch.randint(
        2 if dtype == torch.bool else 256, (math.prod(shape) * dtype.itemsize + 16,), dtype=torch.uint8
    )
    return data.view(dtype)[: math.prod(shape)].reshape(shape)


@st.composite
def views(draw):
    dtype = getattr(torch, draw(st.sampled_from(ORDINARY)))
    shape = draw(st.lists(st.integers(0, 6), max_size=4))
    strides = [draw(st.sampled_from([0, 1, 2, 3, 7, 40, 300])) for _ in shape]
    torch.manual_seed(0)
    return noise(dtype, 7000).as_strided(shape, strides, draw(st.integers(0, 9)))


leaves = views() | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text(max_size=4) | st.integers() | st.tuples(st.integers()), inner, max_size=4)
        | st.dictionaries(st.text(max_size=4), inner, max_size=4).map(collections.OrderedDict)
    ),
    max_leaves=10,
)


def assert_read_as(found, expected):
    if isinstance(expected, torch.Tensor):
        assert (f"torch.{found.dtype}", found.shape) == (str(expected.dtype), tuple(expected.shape))
        assert b"".join(map(bytes, found.chunks())) == found.numpy().tobytes() == bytes_of(expected)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_read_as(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_read_as(*pair)
    else:
        assert (type(found), found) == (type(expected), expected)


@pytest.fixture
def tiny_buffers(monkeypatch):
    """Makes small tensors take the paths that huge ones do."""
    monkeypatch.setattr(storage, "CHUNK_BYTES", 32)
    for name, size in (("_BLOCK_BYTES", 96), ("_WINDOW_BYTES", 64), ("_GAP_BYTES", 16)):
        monkeypatch.setattr(tensor, name, size)


@pytest.mark.parametrize("options", [{}, LEGACY], ids=["zip", "legacy"])
@pytest.mark.slow
@given(tree=trees, protocol=st.integers(2, 5))
def test_random_trees(tmp_path, tree, protocol, options):
    with open_source(saved(tree, tmp_path / "tree.pt", pickle_protocol=protocol, **options)) as contents:
        assert_read_as(contents.tree, tree)


@pytest.mark.slow
@given(tensors=st.lists(views(), min_size=5, max_size=5))
def test_random_views_in_small_pieces(tmp_path, tiny_buffers, tensors):
    with open_source(saved(tensors, tmp_path / "views.pt")) as contents:
        assert_read_as(contents.tree, tensors)


@pytest.mark.slow
def test_large_views(tmp_path):
    base = torch.randn(3600, 3000)
    state = {"t.weight": base.T, "column.weight": base[:, 7], "blocks.weight": base.view(72, 50, 3000).permute(2, 0, 1)}
    assert_same(released(saved(state, tmp_path / "large.pt")), state)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_type_through_every_output(tmp_path):
    state = {name: noise(getattr(torch, name), 3, 2) for name in DTYPES}
    source = saved(state, tmp_path / "types.pt")
    assert_same(torch.load(tr.release(source, tmp_path / "all.pt").output, weights_only=True), state)
    with pytest.raises(tr.TorchrelayError, match=r"'complex128' cannot be stored.*\.pt"):
        tr.release(source)
    storable = {name: value for name, value in state.items() if DTYPES[name].code}
    assert_same(released(saved(storable, source)), storable)
    save_file({name: value.clone() for name, value in storable.items()}, tmp_path / "theirs.safetensors")
    assert_same(released(tmp_path / "theirs.safetensors"), storable)


def test_lazy_conjugate_and_negative_views(tmp_path):
    z = torch.randn(3, 4, dtype=torch.complex64)
    state = {"z": z, "conj": z.conj(), "neg": z.clone().conj().imag, "both": z.conj().T._neg_view()}
    assert state["neg"].is_neg()
    assert_same(released(saved(state, tmp_path / "flags.pt")), state)


def test_big_endian(tmp_path, monkeypatch):
    types = [torch.float64, torch.float32, torch.bfloat16, torch.complex64, torch.int16, torch.int8]
    state = {str(dtype): (torch.randn(4, 3) * 50).to(dtype).T for dtype in types}
    swapped = {name: value.clone() for name, value in state.items()}
    for value in swapped.values():
        value.untyped_storage().byteswap(value.dtype)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "byteorder", "big")
        source = saved(swapped, tmp_path / "big.pt")
    assert_same(torch.load(source), state)
    assert_same(released(source), state)


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_tar_layout(tmp_path):
    state = {**network().state_dict(), "view": torch.randn(4, 6)[1:, ::2].T}
    state["tied"] = state["0.weight"]
    source = save_tar(state, tmp_path / "resnet.pth")
    assert_same(torch.load(source, weights_only=False), state)
    assert_same(released(source), state)
    assert tr.inspect(source).tied == [["0.weight", "tied"]]


@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_whole_model_in_any_protocol(tmp_path, protocol):
    model = network()
    assert_same(released(saved(model, tmp_path / "m.pt", pickle_protocol=protocol, **LEGACY)), model.state_dict())


def test_zip64(tmp_path, monkeypatch):
    state = network().state_dict()
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1)
        patch.setattr(zipfile, "ZIP64_LIMIT", 1)
        source = repacked(saved(state, tmp_path / "m.pt"), force_zip64=True)
    assert b"PK\x06\x06" in source.read_bytes()
    assert_same(released(source), state)


def test_deflated_from_several_threads(tmp_path):
    state = {str(index): torch.randn(300, 300).T for index in range(8)}
    source = repacked(saved(state, tmp_path / "m.pt"), compression=zipfile.ZIP_DEFLATED)
    with open_source(source) as contents, ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda lazy: lazy.numpy().tobytes(), contents.tree.values()))
    assert found == [bytes_of(value) for value in state.values()]


@pytest.mark.parametrize("write", [torch.save, save_file, lambda state, path: torch.save(state, path, **LEGACY)])
def test_gzip_in_several_members(tmp_path, write):
    state = network().state_dict()
    write(state, tmp_path / "m")
    data = (tmp_path / "m").read_bytes()
    (tmp_path / "m").write_bytes(gzip.compress(data[:3]) + gzip.compress(data[3:]))
    assert_same(released(tmp_path / "m"), state)


def test_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        source = saved(network().state_dict(), tmp_path / "m.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(released(source), network().state_dict())
    assert tr.inspect(source, check=True).check.verified == 0


def test_header_length_that_looks_like_gzip(tmp_path):
    state, path = {"w": torch.ones(2)}, tmp_path / "m.safetensors"
    header = b'{"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}'.ljust(0x8B1F)
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes_of(state["w"]))
    assert_same(released(path), state)


def test_without_positional_reads(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "preadv")
    assert_same(released(saved(network().state_dict(), tmp_path / "m.pt")), network().state_dict())


class Tagged(torch.Tensor):
    pass


class Settings(dict):
    pass


class Slotted:
    __slots__ = ("depth",)


@pytest.mark.parametrize("protocol", [2, 5])
def test_foreign_objects_beside_the_weights(tmp_path, protocol):
    cycle, slotted = argparse.Namespace(), Slotted()
    cycle.me, slotted.depth = cycle, 3
    state = {"a.weight": torch.randn(2, 2).as_subclass(Tagged), "b.weight": torch.nn.Parameter(torch.randn(2))}
    state["b.weight"].note = "an attribute"
    extras = [
        cycle,
        {1, (2, 3)},
        frozenset("ab"),
        collections.deque([1]),
        collections.defaultdict(list, a=[1]),
        10**800,
    ]
    extras += [np.float32(0.5), np.arange(4), np.str_("x"), np.datetime64("2020"), bytearray(b"x"), 1j, range(3), len]
    extras += [torch.device("cpu"), torch.float16, torch.Generator(), io.BytesIO(b"x"), {torch.ones(1): 1}, "x".join]
    tree = {"model": Settings(state), "extras": extras, "slots": slotted, "best": np.float64(0.25), "epoch": np.int8(7)}
    source = saved(tree, tmp_path / "m.pt", pickle_protocol=protocol)
    assert_same(released(source), state)
    assert tr.inspect(source).scalars == {"best": 0.25, "epoch": 7, "slots.depth": 3}


def test_large_array_in_the_pickle_is_measured_and_not_loaded(tmp_path):
    source = saved({"model": network().state_dict(), "replay": np.zeros(500_000)}, tmp_path / "m.pt")
    largest = tr.inspect(source).parts[0]
    assert (largest.name, largest.size // 1000) == ("replay", 4000)
    assert_same(released(source), network().state_dict())


def test_no_code_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = saved({"model": network().state_dict(), "payload": Payload()}, tmp_path / "m.pt")
    assert_same(released(source), network().state_dict())
    assert f"{os.mkdir.__module__}.mkdir" in tr.inspect(source, check=True).classes
    assert not (tmp_path / "ran").exists()
    pickle.loads(pickle.dumps(Payload()))
    assert (tmp_path / "ran").exists()


@pytest.mark.cuda
def test_saved_from_a_gpu(tmp_path):
    model = torch.nn.DataParallel(network().cuda())
    source = saved(model.state_dict(), tmp_path / "m.pt")
    assert_same(released(source), network().state_dict())
    assert list(tr.inspect(source).devices) == ["cuda:0"]


def test_a_model_pickled_by_dill_keeps_only_its_persistent_buffers(tmp_path):
    def respelled(name, data):
        by_dill = b"cdill._dill\n_load_type\nX\3\0\0\0set\x85R"
        assert b"c__builtin__\nset\n" in data or not name.endswith("data.pkl")
        return data.replace(b"c__builtin__\nset\n", by_dill)

    model = network()
    model.register_buffer("cache", torch.ones(2), persistent=False)
    assert_same(released(repacked(saved(model, tmp_path / "m.pt"), respelled)), model.state_dict())
