"""`torch7.load` and `torch7.save`."""

import copy
import gzip
import json
import math
import mmap
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest
import torchfile
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support.corpus import corpus_files, needs_corpus
from tests.torch7.helpers import TORCH7, layer, linear, longs, on_gpu, random, saved, sequential
from torchrelay import DamagedFileError, TorchrelayError, torch7
from torchrelay.formats.t7 import values as lua
from torchrelay.formats.t7.reader import load_document

ENCODINGS = [{}, {"long_size": 4}, {"mode": "ascii"}]


def assert_described(value, description, objects):
    """Compare with the JSON in which real Torch7 described what it had loaded."""
    value = value.value if isinstance(value, torch7.Key) else value
    if not isinstance(description, dict):
        assert value == description and isinstance(value, bool) == isinstance(description, bool)
    elif "number" in description:
        assert str(float(value)) == description["number"]
    elif "bytes" in description:
        assert (value.encode() if isinstance(value, str) else value).hex() == description["bytes"]
    elif "ref" in description:
        assert value is objects[description["ref"]]
    else:
        objects[description["id"]] = value
        assert_described_object(value, description, objects)


def assert_described_object(value, description, objects):
    if name := description.get("tensor") or description.get("storage"):
        element, cuda = lua.PREFIXES[name.removesuffix("Tensor").removesuffix("Storage")]
        storage = lua.storage_of(value)
        assert (value.dtype, storage.cuda, value is storage) == (lua.ELEMENTS[element], cuda, "storage" in description)
        numbers = [float(each["number"]) if isinstance(each, dict) else each for each in description["values"]]
        np.testing.assert_array_equal(value.reshape(-1), np.array(numbers, value.dtype))
        if description.get("size"):
            assert list(value.shape) == description["size"]
            assert lua.placement(value, storage) == (description["offset"], tuple(description["stride"]))
        if description.get("data"):
            assert_described(storage, description["data"], objects)
    elif "tds_counter" in description:
        assert value.value == description["tds_counter"]
    elif "function" in description:
        assert value.bytecode.startswith(b"\x1bL") and len(value.upvalues) == len(description["function"])
    else:
        assert getattr(value, "class_name", None) == description.get("object")
        pairs = next(description[kind] for kind in ("table", "fields", "tds_hash", "tds_vec") if kind in description)
        remaining = lua.entries(value)
        for key, item in enumerate(pairs, 1) if "tds_vec" in description else pairs:
            found = remaining.pop(next(at for at, (k, _) in enumerate(remaining) if fits(k, key, objects)))
            assert_described(found[0], key, objects)
            assert_described(found[1], item, objects)
        assert not remaining


def fits(value, description, objects):
    try:
        assert_described(value, description, dict(objects))
    except (AssertionError, AttributeError, StopIteration, TypeError, ValueError):
        return False
    return True


@pytest.mark.parametrize("path", corpus_files("torch7/values/*.t7"))
def test_values_are_those_that_torch7_loaded(path, tmp_path):
    expected = json.loads(path.with_suffix(".json").read_text())
    value = torch7.load(path)
    assert_described(value, expected["value"], {})
    for encoding in ({}, {"mode": "ascii"}):
        torch7.save(tmp_path / "again.t7", value, **encoding)
        assert_described(torch7.load(tmp_path / "again.t7"), expected["value"], {})


@needs_corpus
@pytest.mark.slow
def test_models_are_written_again_byte_for_byte(tmp_path):
    for path in [*TORCH7.glob("models/*.t7"), *TORCH7.glob("opennmt/*.t7")]:
        document = load_document(path)
        torch7.save(tmp_path / "again.t7", document.value, mode=document.mode, long_size=document.long_size)
        assert (tmp_path / "again.t7").read_bytes() == path.read_bytes(), path.name


tensors = arrays.arrays(st.sampled_from(["u1", "i1", "i2", "i4", "f2", "f4", "f8"]), arrays.array_shapes(max_side=3))
texts = st.text(max_size=5) | st.binary(max_size=3).map(b"\xff".__add__)
scalars = st.booleans() | st.integers(-(2**53), 2**53) | st.floats() | texts
keys = texts | st.integers(-3, 0) | st.floats(0.1, 0.9)
values = st.recursive(
    scalars | tensors,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=4)
        | st.dictionaries(keys, inner, max_size=4)
        | st.builds(torch7.Object, st.just("my.Class"), st.dictionaries(texts, inner, max_size=3))
        | st.builds(torch7.TdsVec, st.lists(inner, max_size=3))
    ),
    max_leaves=10,
)


def assert_equal(found, expected):
    if isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    elif isinstance(expected, list | dict | torch7.Object):
        assert type(found) is type(expected)
        found, expected = dict(lua.entries(found)), dict(lua.entries(expected))
        assert found.keys() == expected.keys()
        for key in expected:
            assert_equal(found[key], expected[key])
    elif isinstance(expected, float):
        assert repr(float(found)) == repr(expected)
    else:
        assert found == expected and type(found) is type(expected)


@pytest.mark.slow
@given(values, st.sampled_from(ENCODINGS))
def test_any_value_round_trips(tmp_path, value, encoding):
    torch7.save(tmp_path / "value.t7", value, **encoding)
    assert_equal(torch7.load(tmp_path / "value.t7"), value)


def sample():
    weight = random(2, 3)
    return {
        "net": sequential(linear(3, 2), layer("View", size=longs(2))),
        "tied": {"a": weight, "b": weight.T},
        1: True,
    }


@pytest.fixture(scope="module", params=ENCODINGS, ids=["binary", "long4", "ascii"])
def sample_bytes(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("sample") / "sample.t7"
    torch7.save(path, sample(), **request.param)
    return path.read_bytes()


@pytest.mark.slow
def test_every_truncation_is_refused_with_an_offset(sample_bytes, tmp_path):
    for length in range(0, len(sample_bytes), 7):
        (tmp_path / "cut.t7").write_bytes(sample_bytes[:length])
        with pytest.raises(TorchrelayError, match=r"cut\.t7.*offset \d+"):
            torch7.load(tmp_path / "cut.t7")


@pytest.mark.slow
@settings(max_examples=150)
@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_mutated_file_is_read_or_refused(sample_bytes, tmp_path, changes):
    data = bytearray(sample_bytes)
    for position, byte in changes:
        data[int(position * len(data))] = byte
    (tmp_path / "changed.t7").write_bytes(data)
    try:
        value = torch7.load(tmp_path / "changed.t7")
    except TorchrelayError as error:
        assert "offset" in str(error) or "not a Torch7 file" in str(error)
    else:
        assert isinstance(value, dict)


def test_another_reader_agrees(tmp_path):
    value = torchfile.load(str(saved(tmp_path, sample())))
    np.testing.assert_array_equal(value[b"tied"][b"b"], random(2, 3).T)
    np.testing.assert_array_equal(value[b"net"].modules[0].weight, random(2, 3))


def test_views_share_a_storage_and_a_lone_slice_does_not_drag_its_own_along(tmp_path):
    whole = np.arange(10_000.0)
    rows, tail, backwards = torch7.load(saved(tmp_path, [whole.reshape(100, 100), whole[9_000:], whole[::-1]]))
    rows[-1, -1] = -1
    assert tail[-1] == -1 and backwards[0] == 9_999
    assert saved(tmp_path, whole[:3]).stat().st_size < 200


def test_tensors_are_mapped_and_changes_stay_out_of_the_file(tmp_path):
    path = saved(tmp_path, on_gpu(random(300, 300)))
    tensor = torch7.load(path)
    assert type(tensor) is np.ndarray and isinstance(tensor.base.base, mmap.mmap) and tensor.base.cuda
    tensor[0] = 7
    np.testing.assert_array_equal(torch7.load(path), random(300, 300))
    torch7.save(path, tensor)
    assert torch7.load(path)[0, 0] == 7 and b"torch.CudaTensor" in path.read_bytes()


def test_cycles_and_odd_keys(tmp_path):
    ring, tensor = [1], random(2)
    ring.append(ring)
    table = {1: "one", torch7.Key(True): "true", False: "false", torch7.Key(ring): ring, torch7.Key(tensor): tensor}
    found = torch7.load(saved(tmp_path, [table, ring, tensor, {True: "not a list"}, {1: "a", 3: "c"}]))
    table, ring, tensor, boolean, sparse = found
    assert type(ring) is list and ring[1] is ring and table[torch7.Key(ring)] is ring
    assert table[torch7.Key(tensor)] is tensor
    assert (table[1], table[torch7.Key(True)], table[False]) == ("one", "true", "false")
    assert boolean == {True: "not a list"} and sparse == {1: "a", 3: "c"}


@pytest.mark.slow
def test_depth_costs_no_recursion(tmp_path):
    value = "bottom"
    for _ in range(5_000):
        value = [torch7.Object("Link", {"next": value})]
    value, depth = torch7.load(saved(tmp_path, value)), 0
    while value != "bottom":
        value, depth = value[0].next, depth + 1
    assert depth == 5_000


def test_objects_are_comfortable():
    generator = torch7.Object("onmt.Generator", {"version": 2})
    generator.size = 3
    for each in (generator, copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))):
        assert (each.version, each["size"], each.class_version, "size" in each) == (2, 3, 1, True)
        assert not hasattr(each, "bias")


@pytest.mark.parametrize("name", ["nn.DataParallelTable", "nn.GPU", "my.ManyGpus"])
def test_classes_that_write_two_values(name, tmp_path):
    wrapper = torch7.Object(name, {"modules": [linear(2, 2)]}, preamble=[1, 2])
    found = torch7.load(saved(tmp_path, {"model": wrapper, "epoch": 3}))
    assert found["model"].preamble == [1, 2] and found["model"].modules[0].class_name == "nn.Linear"
    assert found["epoch"] == 3


def test_a_class_with_a_body_of_its_own_is_named(tmp_path):
    (tmp_path / "own.t7").write_bytes(struct.pack("<iii3si6sid", 4, 1, 3, b"V 1", 6, b"my.Own", 1, 0.5))
    with pytest.raises(TorchrelayError, match=r"offset 29.*'my\.Own'"):
        torch7.load(tmp_path / "own.t7")


def test_a_view_outside_its_storage_is_refused(tmp_path):
    data = saved(tmp_path, random(5)).read_bytes()
    (tmp_path / "wide.t7").write_bytes(data.replace(struct.pack("<iq", 1, 5), struct.pack("<iq", 1, 6)))
    with pytest.raises(TorchrelayError, match="outside its storage"):
        torch7.load(tmp_path / "wide.t7")


def test_ascii_with_windows_line_ends(tmp_path):
    torch7.save(tmp_path / "a.t7", {"weight": random(2, 2)}, mode="ascii")
    (tmp_path / "a.t7").write_bytes((tmp_path / "a.t7").read_bytes().replace(b"\n", b"\r\n"))
    np.testing.assert_array_equal(torch7.load(tmp_path / "a.t7")["weight"], random(2, 2))


@pytest.mark.parametrize(
    ("start", "advice"), [(b"\x80\x02}q", "PyTorch"), (b"PK\x03\x04", "PyTorch"), (b"version https://git-lfs", "LFS")]
)
def test_other_files_are_told_apart(start, advice, tmp_path):
    (tmp_path / "model.t7").write_bytes(start)
    with pytest.raises(TorchrelayError, match=f"not a Torch7 file.*{advice}"):
        torch7.load(tmp_path / "model.t7")


@pytest.mark.parametrize(
    "value", [{1, 2}, np.zeros(2, np.uint32), 2**53 + 1, {math.nan: 1}, {"a": 1, b"a": 2}, np.array([2**40])]
)
def test_what_cannot_be_saved_leaves_the_old_file(value, tmp_path):
    path = saved(tmp_path, "old")
    with pytest.raises(TorchrelayError):
        torch7.save(path, [value], long_size=4)
    assert torch7.load(path) == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_files_are_handled_without_torch(tmp_path):
    code = """
import sys
sys.modules["torch"] = None
import torchrelay as tr
tr.torch7.save("copy.t7", tr.torch7.load("model.t7"))
assert tr.diff(tr.release("copy.t7").output, "model.t7").ok and tr.inspect("copy.t7").layers
try:
    tr.torch7.load_module
except tr.TorchrelayError as error:
    print(error)
"""
    saved(tmp_path, sequential(linear(2, 2)))
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "'torch' extra" in result.stdout, result.stderr


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_several_values_share_their_objects(encoding, tmp_path):
    weight = random(2)
    torch7.save(tmp_path / "two.t7", torch7.Several([{"lr": 1, "w": weight}, {"again": weight}, 7]), **encoding)
    values = torch7.load(tmp_path / "two.t7")
    assert type(values) is torch7.Several and values[1]["again"] is values[0]["w"] and values[2] == 7


def test_a_value_that_was_appended_later_has_its_own_indices(tmp_path):
    parts = [saved(tmp_path, value).read_bytes() for value in ({"a": random(2)}, {"b": random(3)})]
    (tmp_path / "model.t7").write_bytes(b"".join(parts))
    assert_equal(list(torch7.load(tmp_path / "model.t7")), [{"a": random(2)}, {"b": random(3)}])


def test_leftovers_are_damage_and_not_more_values(tmp_path):
    whole = saved(tmp_path, {"a": 1, "b": random(2)}).read_bytes()
    for data in (whole + bytes(8), whole[:8] + struct.pack("<i", 1) + whole[12:]):
        (tmp_path / "model.t7").write_bytes(data)
        with pytest.raises(DamagedFileError, match="bytes follow the value"):
            torch7.load(tmp_path / "model.t7")


def test_opencl_tensors_are_floats_that_keep_their_class(tmp_path):
    data = saved(tmp_path, [on_gpu(random(2, 3))]).read_bytes()
    for word in (b"Tensor", b"Storage"):
        old, new = (struct.pack("<i", len(name + word)) + name + word for name in (b"torch.Cuda", b"torch.Cl"))
        data = data.replace(old, new)
    (tmp_path / "cl.t7").write_bytes(data)
    value = torch7.load(tmp_path / "cl.t7")
    assert_equal(value, [random(2, 3)])
    assert b"Cuda" not in data and saved(tmp_path, value).read_bytes() == data


def test_a_gzipped_file_is_read_and_a_web_page_is_named(tmp_path):
    large = random(100_000)  # past the size at which a file is mapped
    (tmp_path / "packed.t7").write_bytes(gzip.compress(saved(tmp_path, [large]).read_bytes(), 1))
    assert_equal(torch7.load(tmp_path / "packed.t7"), [large])
    (tmp_path / "page.t7").write_text("<!DOCTYPE html><html>Sign in</html>")
    with pytest.raises(TorchrelayError, match="an HTML page"):
        torch7.load(tmp_path / "page.t7")


def test_a_timer_has_no_body(tmp_path):
    path = saved(tmp_path, [torch7.Object("torch.Timer"), 5])
    timer, number = torch7.load(path)
    assert (timer.class_name, number) == ("torch.Timer", 5) and b"Timer\x01\x00\x00\x00" in path.read_bytes()
