"""Programs, arrays and archives, against what their own libraries load."""

import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save
from torch import nn

import torchrelay as tr
from tests.formats.support import adam_state, assert_refused, assert_same, network, released, saved, written
from torchrelay.formats.core import limits

pytestmark = pytest.mark.filterwarnings("ignore")


class Program(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
        self.b[0].weight = self.a.weight
        self.view = nn.Parameter(torch.randn(4, 3).bfloat16()[1:].T)
        self.offset = torch.ones(2)  # an attribute, and no buffer

    def forward(self, x):
        return self.b(self.a(x)) + self.offset


@pytest.mark.torchscript
@pytest.mark.parametrize("traced", [False, True])
def test_torchscript(tmp_path, traced):
    module = Program().eval()
    program = torch.jit.trace(module, torch.ones(3, 2)) if traced else torch.jit.script(module)
    torch.jit.save(program, path := tmp_path / "m.pt", {"labels.txt": "cat"})
    assert_same(released(path), torch.jit.load(path).state_dict())
    report = tr.release(path)
    assert report.tied == [["a.weight", "b.0.weight"]]
    assert {"code/", "extra/labels.txt"} < set(report.dropped) and {"offset", "constants/"} & set(report.dropped)


@pytest.mark.slow
@pytest.mark.torchscript
def test_torchscript_without_named_weights(tmp_path):
    torch.jit.freeze(torch.jit.script(network().eval())).save(path := tmp_path / "m.pt")
    assert_refused(path, "frozen TorchScript")
    torch.jit.script(torch.ao.quantization.quantize_dynamic(network(), {nn.Linear})).save(path)
    assert_refused(path, "pickles itself|quantised")


@pytest.mark.slow
def test_exported_program(tmp_path):
    torch.export.save(torch.export.export(Program().eval(), (torch.ones(3, 2),)), path := tmp_path / "m.pt2")
    assert_same(released(path), torch.export.load(path).state_dict)
    report = tr.release(path)
    assert report.tied == [["a.weight", "b.0.weight"]] and "data/constants/tensor_0" in report.dropped


def test_the_export_formats_numbers_for_types():
    from torch._export.serde.serialize import _SERIALIZE_TO_TORCH_DTYPE

    from torchrelay.formats.pytorch.programs import _SCALAR_TYPES

    torchs = {int(k): str(v) for k, v in _SERIALIZE_TO_TORCH_DTYPE.items()}
    ours = {k: f"torch.{v}" for k, v in _SCALAR_TYPES.items()}
    assert len(torchs) >= 18 and torchs.items() <= ours.items()
    assert torchs == ours or torch.__version__ < "2.13"  # An older torch has fewer.


def arrays():
    rng = np.random.default_rng(0)
    return {
        "large.weight": rng.random((600, 500), np.float32),
        "medium.weight": rng.random((150, 150)),
        "fortran.weight": np.asfortranarray(rng.random((3, 4, 2))),
        "swapped.weight": rng.random((2, 3)).astype(">f4"),
        "strided.weight": rng.random((4, 6)).astype(np.float16)[:, ::2],
        "text.weight": np.frombuffer(b"ABCD", np.uint8),
        "z.weight": np.array([1 + 2j], np.complex64),
        "empty.weight": np.zeros((0, 3)),
        "bn.count": np.array(7),
        "bn.mask": np.array([True, False]),
    }


def as_tensors(state):
    return {name: torch.from_numpy(array.astype(array.dtype.newbyteorder("="))) for name, array in state.items()}


WRITERS = {
    "npz": lambda state, out: np.savez(out, **state),
    "compressed npz": lambda state, out: np.savez_compressed(out, **state),
    "torch.save": lambda state, out: torch.save({"model": state}, out),
    "legacy torch.save": lambda state, out: torch.save(state, out, _use_new_zipfile_serialization=False),
    **{f"pickle {n}": lambda state, out, n=n: pickle.dump({"model": state, "by": "me"}, out, n) for n in (2, 3, 4, 5)},
}


@pytest.mark.parametrize("kind", WRITERS)
def test_numpy_arrays(tmp_path, kind):
    (path := tmp_path / "m").write_bytes(written(lambda out: WRITERS[kind](arrays(), out)))
    assert_same(released(path), as_tensors(arrays()))


def test_python_2_strings_as_array_data(tmp_path):
    state = {"conv1_w": np.zeros((2, 2), np.float32), "conv1_b": np.array([0.1, 0.2], np.float32)}
    data = pickle.dumps({"blobs": state}, 3)
    for array in state.values():  # SHORT_BINBYTES becomes SHORT_BINSTRING
        field = bytes([array.nbytes]) + array.tobytes()
        data = data.replace(b"C" + field, b"U" + field)
    (tmp_path / "m.pkl").write_bytes(data)
    assert_same(released(tmp_path / "m.pkl"), as_tensors(pickle.loads(data, encoding="latin1")["blobs"]))


def test_arrays_beside_a_model_do_not_compete_and_load_as_arrays(tmp_path):
    state, mean = {"w": torch.randn(3)}, np.asfortranarray(np.arange(6.0).reshape(2, 3))
    source = saved({"model": {**state, "classes": np.arange(3)}, "stats": {"mean": mean}}, tmp_path / "m.pt")
    assert_same(released(source), state)
    assert sorted(tr.release(source).dropped) == ["model.classes", "stats"]
    np.testing.assert_array_equal(tr.load(source)["stats"]["mean"], mean, strict=True)


def test_tensors_that_xla_saved_as_arrays(tmp_path):
    class Moved:
        def __reduce__(self):
            return torch._utils._rebuild_device_tensor_from_numpy, (np.eye(2, dtype="f"), torch.float32, "xla:0", False)

    assert_same(released(saved({"a.weight": Moved()}, tmp_path / "m.pt")), {"a.weight": torch.eye(2)})


def test_pickles_and_saves_that_hold_no_readable_data(tmp_path):
    (path := tmp_path / "m.pt").write_bytes(pickle.dumps({"model": network().state_dict(), "mean": np.ones((2, 2))}))
    assert_refused(path, "plain pickle")
    with torch.serialization.skip_data():
        saved(network().state_dict(), path)
    assert_refused(path, "skip_data")


def packed(kind, members):
    out = io.BytesIO()
    if kind.startswith("tar"):
        with tarfile.open(fileobj=out, mode="w:gz" if kind == "tar.gz" else "w") as archive:
            for name, data in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    else:
        with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED if kind == "deflated" else zipfile.ZIP_STORED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    return out.getvalue()


def torch_bytes(value):
    return written(lambda out: torch.save(value, out))


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "zip", "deflated"])
def test_a_checkpoint_inside_an_archive(tmp_path, kind):
    state, path = network().state_dict(), tmp_path / "bundle"
    path.write_bytes(packed(kind, {"config.yaml": b"a: 1", "../up/weights.ckpt": torch_bytes(state), "x.bin": b"text"}))
    assert_same(released(path), state)
    assert sorted(tr.release(path).dropped) == ["config.yaml", "x.bin"]
    assert not (tmp_path.parent / "up").exists()

    agent = {"policy.pth": state, "policy.optimizer.pth": adam_state(network()), "pytorch_variables.pth": {}}
    path.write_bytes(packed(kind, {"data": b"{}", **{name: torch_bytes(value) for name, value in agent.items()}}))
    assert_same(released(path), state)

    path.write_bytes(packed(kind, {"a/g.pt": torch_bytes(state), "a/d.pt": torch_bytes(network(1).state_dict())}))
    assert_refused(path, "several sets of weights: 'd' and 'g'")
    assert_same(released(path, select="g"), state)


def test_shards_inside_an_archive(tmp_path):
    items, path = list(network().state_dict().items()), tmp_path / "model.tar.gz"
    shards = {f"model-0000{n + 1}-of-00002.safetensors": save(dict(items[n::2])) for n in range(2)}
    path.write_bytes(packed("tar.gz", shards))
    assert_same(released(path), dict(items))
    shards.popitem()
    path.write_bytes(packed("tar.gz", shards))
    assert_refused(path, "shard number 2 of 2 is missing")


def test_an_archives_checksum_covers_a_file_that_has_none(tmp_path):
    values = torch.tensor([1.5, 2.5])
    data = packed("zip", {"m.safetensors": save({"a.weight": values})})
    (tmp_path / "m.zip").write_bytes(data.replace(values.numpy().tobytes(), bytes(8)))
    assert_refused(tmp_path / "m.zip", "checksum mismatch")


def test_archives_inside_archives_are_bounded(tmp_path, monkeypatch):
    data, path = torch_bytes(network().state_dict()), tmp_path / "m"
    for _ in range(5):
        data = packed("zip", {"m.pt": data})
    path.write_bytes(data)
    assert_refused(path, "nested archives")
    monkeypatch.setitem(limits.check_expansion.__kwdefaults__, "floor", 10**5)
    inner = gzip.compress(save({"a.weight": torch.zeros(10**6)}), 0)
    path.write_bytes(packed("deflated", {"m.safetensors.gz": inner}))
    assert_refused(path, "would expand")


def test_an_unpacked_save(tmp_path):
    source = saved({"model": network().state_dict()}, tmp_path / "best.tar")
    with zipfile.ZipFile(source) as archive:
        archive.extractall(tmp_path / "outer")
    for name in ("outer", "outer/best", "outer/best/data.pkl"):
        assert tr.diff(tmp_path / name, source).ok
    (tmp_path / "outer/best/data/0").unlink()
    assert_refused(tmp_path / "outer", "'data/0' is missing")
