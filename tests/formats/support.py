"""What the tests of the file tools share."""

import io
import pickle
import struct
import tarfile
import zipfile

import pytest
import torch
from click.testing import CliRunner
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import torchrelay as tr
from torchrelay.cli import main


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))


def tied_network():
    model = nn.ModuleDict({"embed": nn.Embedding(9, 4), "head": nn.Linear(4, 9, bias=False)})
    model.head.weight = model.embed.weight
    return model


def adam_state(model):
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    return optimizer.state_dict()


def saved(value, path, **options):
    torch.save(value, path, **options)
    return path


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def bytes_of(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes() if dense.numel() else b""


def assert_same(found, expected):
    """Equal names, types, shapes and bytes."""
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert bytes_of(found[name]) == bytes_of(tensor), name


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def with_aliases(path):
    """A release as the safetensors library reads it, with its tied names restored."""
    tensors = load_file(path)
    return {**tensors, **{alias: tensors[kept] for alias, kept in metadata_of(path).items() if kept in tensors}}


def released(source, **options):
    return with_aliases(tr.release(source, source.parent / "released.safetensors", force=True, **options).output)


def assert_refused(source, cause, **options):
    """A one-line error that matches `cause`, and nothing left behind."""
    before = sorted(source.parent.iterdir())
    with pytest.raises(tr.TorchrelayError, match=cause) as caught:
        tr.release(source, source.parent / "new" / "refused.safetensors", **options)
    assert "\n" not in str(caught.value)
    assert sorted(source.parent.iterdir()) == before


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def repacked(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED, **options):
    """Write a zip archive again, with `change` applied to each member."""
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            with archive.open(name, "w", **options) as member:
                member.write(data)
    return path


def with_pickle(path, data, **options):
    """A zip checkpoint whose pickle is `data`."""
    return repacked(saved({}, path), lambda name, old: data if name.endswith("data.pkl") else old, **options)


class _EarlyParameter:
    """Pickles as a Parameter did before PyTorch 0.4: made empty, and then given its state."""

    def __init__(self, data):
        self.data = data

    def __reduce__(self):
        return nn.Parameter, (), (self.data, None, None, False, False)


def save_tar(state, path):
    """Write the oldest layout. Every other tensor is a Parameter, and each sees its storage through a view."""
    tensors = list({id(tensor): tensor for tensor in state.values()}.values())
    storages, table, views = [pickle.dumps(len(tensors), 2)], [pickle.dumps(len(tensors), 2)], []
    for index, tensor in enumerate(tensors):
        kind = {torch.float32: "Float", torch.int64: "Long"}[tensor.dtype]
        data = bytes(tensor.element_size()) + bytes(tensor.untyped_storage())
        count = len(data) // tensor.element_size()
        storages += [pickle.dumps((index, "cpu", getattr(torch, f"{kind}Storage")), 2), struct.pack("<q", count), data]
        views.append((1000 + index, index, 1, count - 1))
        sizes = [*tensor.shape, *tensor.stride(), tensor.storage_offset()]
        table += [
            pickle.dumps((2000 + index, 1000 + index, None), 2),
            struct.pack(f"<i4x{len(sizes)}q", tensor.ndim, *sizes),
        ]
    keys = {id(tensor): str(2000 + index) for index, tensor in enumerate(tensors)}
    wrapped = {id(tensor): _EarlyParameter(tensor) for tensor in tensors[::2] if tensor.is_floating_point()}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return keys.get(id(value))

    tree = io.BytesIO()
    Pickler(tree, 2).dump({name: wrapped.get(id(tensor), tensor) for name, tensor in state.items()})
    members = {
        "sys_info": pickle.dumps({"protocol_version": 1000, "little_endian": True}, 2),
        "pickle": tree.getvalue(),
        "tensors": b"".join(table),
        "storages": b"".join([*storages, pickle.dumps(views, 2)]),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path
