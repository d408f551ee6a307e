"""Plain data and tensors come back as they went in, and the rest is refused before anything is written."""

import argparse
import dataclasses
import os
import re
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors import safe_open
from torch import nn

import torchrelay as tr
from tests.checkpoint.helpers import assert_same
from torchrelay.formats.core import limits
from torchrelay.formats.core.dtypes import DTYPES

atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()
keys = st.recursive(atoms, lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3), max_leaves=4)
numpy_values = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
trees = st.recursive(
    atoms | numpy_values | st.complex_numbers() | st.sets(keys, max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=12,
)


@pytest.mark.slow
@given(tree=trees)
def test_random_trees_round_trip(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "tree.safetensors"
    tr.save(path, tree=tree)
    assert_same(tr.load(path)["tree"], tree)


def test_every_kind_of_value_round_trips(path):
    items = {
        "numbers": [-0.0, 1.0, 1, True, 2**53 + 1, -(10**400), 5e-324, float("nan"), float("-inf"), 1 - 2j],
        "containers": [OrderedDict(b=1, a=2), Counter([3, 3, 9]), deque([1, (2,)], 5), range(1, 9, 2), bytearray(b"x")],
        "history": defaultdict(list, loss=[0.5]),
        "lookalikes": [{"tensor": "x"}, {"float": "nan"}, {1: "a", "1": "b"}, "\ud800"],
        "numpy": [np.float32(0.1), np.int8(-3), np.bool_(True), np.str_("é"), np.str_(""), np.datetime64("2020-01-02")],
        "arrays": [
            np.arange(6).reshape(2, 3).T,
            np.array(["ab", "c"]),
            np.broadcast_to(1.5, (2, 2)),
            np.ones(2, ">f4"),
        ],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:3"), {torch.float16: torch.Size([])}],
        "path": Path("runs/a b"),
        "self": None,
    }
    tr.save(path, **items)
    loaded = tr.load(path)
    assert_same(dict(loaded), items)
    assert loaded["history"].default_factory is list
    assert (loaded.missing, loaded.unexpected) == ([], [])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", DTYPES)
def test_every_element_type_round_trips(path, name):
    dtype = getattr(torch, name)
    tensor = torch.randint(2 if name == "bool" else 256, (3, 2 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    tensors = [tensor, tensor[1, 1], tensor[:0]]
    tr.save(path, tensors=tensors)
    assert_same(tr.load(path)["tensors"], tensors)


def test_views_carry_their_own_elements(path):
    base = torch.randn(700, 600)
    z = torch.randn(3, dtype=torch.complex64)
    views = [base.T, base[5:9, ::7], base[0].expand(3, 600), z.conj(), z.conj().imag, base[3]]
    tr.save(path, views=views)
    for actual, expected in zip(tr.load(path)["views"], views, strict=True):
        assert torch.equal(actual, expected)
    tr.save(path, row=base[3])
    assert path.stat().st_size < 600 * 4 + 1000


def test_a_tensor_under_two_names_is_stored_once_and_stays_one(path):
    shared = torch.randn(5)
    tr.save(path, a=shared, b={"c": shared.detach(), "equal": shared.clone()})
    loaded = tr.load(path)
    assert loaded["a"] is loaded["b"]["c"] is not loaded["b"]["equal"]
    with safe_open(path, "pt") as file:
        assert file.keys() == ["a", "b.equal"]


def test_names_that_would_collide_are_kept_apart(path):
    items = {
        "x": {"a.b": torch.tensor(1), "a": {"b": torch.tensor(2)}, 1: torch.tensor(3), "1": torch.tensor(4)},
        "__metadata__": torch.tensor(5),
        "\ud800": torch.tensor(6),
    }
    tr.save(path, **items)
    assert_same(dict(tr.load(path)), items)


def test_a_tensor_is_filled_in_place(path):
    tr.save(path, temperature=nn.Parameter(torch.tensor([2.0])))
    temperature = nn.Parameter(torch.zeros(1))
    assert tr.load(path, temperature=temperature) == {}
    assert temperature.item() == 2


def cycle():
    inner = []
    inner.append(inner)
    return inner


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: print, "plain data"),
        (lambda: argparse.Namespace(func=print), "plain data"),
        (lambda: {dataclasses.make_dataclass("Key", ["a"], frozen=True)(1): 2}, "as the key"),
        (lambda: torch.Generator(), "RandomState"),
        (lambda: np.random.default_rng(), "RandomState"),
        (lambda: np.array([None]), "tolist()"),
        (lambda: np.zeros(2, "i4,f4"), "tolist()"),
        (lambda: np.ma.array([1]), "MaskedArray"),
        (lambda: argparse.Namespace(net=nn.Linear(1, 1)), "item of its own"),
        (lambda: torch.empty(2, device="meta"), "meta"),
        (lambda: nn.UninitializedParameter(), "not initialised"),
        (cycle, "inside itself"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_its_path(path, make, words):
    path.write_bytes(b"older")
    with pytest.raises(tr.TorchrelayError, match=re.escape("config['hooks'][1]") + ".*" + re.escape(words)):
        tr.save(path, model=nn.Linear(2, 2), config={"hooks": [0, make()]})
    assert path.read_bytes() == b"older"
    assert os.listdir(path.parent) == [path.name]


def test_too_much_plain_data_is_refused(path, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_BYTES", 5000)
    with pytest.raises(tr.TorchrelayError, match=r"history cannot be saved.*NumPy arrays"):
        tr.save(path, epoch=1, history=[0.5] * 5000)
    assert not path.exists()


@pytest.mark.parametrize("name", ["select", "strict"])
def test_reserved_names_are_refused(path, name):
    with pytest.raises(tr.TorchrelayError, match=name):
        tr.save(path, **{name: 1})


def test_plain_data_is_not_a_target(path):
    tr.save(path, config={"a": 1})
    with pytest.raises(tr.TorchrelayError, match=r"config cannot be filled.*returned"):
        tr.load(path, config={})
