"""Builds small Torch7 networks, and compares modules with recorded results."""

import numpy as np
import torch

from tests.corpus import CORPUS, corpus_files
from torchrelay import torch7

TORCH7 = CORPUS / "torch7"
RECORDED = corpus_files("torch7/[mp]*/*.npz")


def random(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def longs(*values):
    return np.array(values, np.int64).view(torch7.Storage)


def on_gpu(array):
    storage = array.reshape(-1).view(torch7.Storage)
    storage.cuda = True
    return np.ndarray(array.shape, array.dtype, storage)


def layer(name, *modules, **fields):
    fields = {"output": random(3), "gradInput": random(4), "_type": "torch.FloatTensor", "train": True, **fields}
    if modules:
        fields["modules"] = list(modules)
    return torch7.Object(name if "." in name else f"nn.{name}", fields)


def sequential(*modules):
    return layer("Sequential", *modules)


def linear(inputs, outputs, seed=0, **fields):
    weights = {"weight": random(outputs, inputs, seed=seed), "bias": random(outputs, seed=seed)}
    return layer("Linear", **{**weights, "gradWeight": random(outputs, inputs), "gradBias": random(outputs), **fields})


def saved(folder, value, name="model.t7"):
    torch7.save(folder / name, value)
    return folder / name


def module_of(folder, value):
    return torch7.load_module(saved(folder, value))


def nested(arrays, name):
    """The tensor or the nested list that an .npz holds as `name`, `name.0`, `name.0.1` and so on."""
    if name in arrays:
        return torch.from_numpy(arrays[name])
    items = []
    while any(f"{key}.".startswith(f"{name}.{len(items)}.") for key in arrays):
        items.append(nested(arrays, f"{name}.{len(items)}"))
    return items


def leaves(value):
    return [value] if isinstance(value, torch.Tensor) else [leaf for item in value for leaf in leaves(item)]


def assert_matches_recording(module, recording):
    arrays = dict(np.load(recording))
    x, has_gradients = nested(arrays, "input"), bool(leaves(nested(arrays, "grad_input")))
    for leaf in leaves(x):
        leaf.requires_grad_(has_gradients)
    y = module(x)
    atol = 1e-3 if recording.stem == "style_instancenorm" else 1e-5  # its output is scaled by 150
    torch.testing.assert_close(y, nested(arrays, "output"), rtol=1e-4, atol=atol)
    if has_gradients:
        found = torch.autograd.grad(leaves(y), leaves(x), leaves(nested(arrays, "grad_output")), materialize_grads=True)
        torch.testing.assert_close(list(found), leaves(nested(arrays, "grad_input")), rtol=1e-3, atol=1e-4)
