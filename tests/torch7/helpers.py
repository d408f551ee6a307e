"""Builds small Torch7 networks, and compares modules with recorded results."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.corpus import CORPUS
from torchrelay import torch7

TORCH7 = CORPUS / "torch7"
OWN = Path(__file__).parent / "recorded"


def _recordings():
    """Networks that real Torch7 wrote, with its results: those kept here, and any others in the corpus."""
    own = {path.stem: path for path in sorted(OWN.glob("*.npz"))}
    others = [path for path in sorted(TORCH7.glob("[mpt]*/*.npz")) if path.stem not in own]
    return [
        pytest.param(path, id=path.stem, marks=pytest.mark.slow if path in others else ())
        for path in [*own.values(), *others]
    ]


RECORDED = _recordings()


def random(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def longs(*values):
    return np.array(values, np.int64).view(torch7.Storage)


def on_gpu(array):
    storage = torch7.Storage(array.size, array.dtype)
    storage[:], storage.cuda = array.reshape(-1), True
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


def tensor(*shape, seed=0):
    return torch.from_numpy(random(*shape, seed=seed))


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


def convolution(name, inputs, outputs, axes="HW", *, groups=1, **fields):
    kernel = (2, 3, 2)[-len(axes) :]
    planes = (inputs, outputs // groups) if "Full" in name else (outputs, inputs // groups)
    windows = {f"k{axis}": size for axis, size in zip(axes, kernel, strict=True)} | {f"d{axis}": 1 for axis in axes}
    weights = {"weight": on_gpu(random(*planes, *kernel)), "bias": on_gpu(random(outputs))}
    return layer(name, nInputPlane=inputs, nOutputPlane=outputs, groups=groups, **windows | weights | fields)


def batch_norm(name, size):
    return layer(name, weight=random(size), bias=random(size), running_mean=random(size), running_var=random(size) ** 2)


_VOLUME = {"kT": 2, "kH": 3, "kW": 2, "dT": 2, "dH": 2, "dW": 1, "padT": 1, "padH": 1, "padW": 0}
_TEMPORAL = {"inputFrameSize": 4, "outputFrameSize": 3, "kW": 4, "dW": 1, "kH": 3, "dH": 2}
_EVERY_RANK = [(4,), (1,), (3, 4), (1, 4), (3, 1), (2, 3, 4), (1, 3, 4), (2, 3, 4, 2), (1, 1, 4, 2), (2, 1, 1, 1)]
_IMAGES, _VOLUMES = [(4, 5, 6), (2, 4, 5, 6)], [(4, 5, 6, 4), (2, 4, 5, 6, 4)]

# Layers whose nn form is more than a new name, with the shapes of input that they take.
CUDNN_LAYERS = {
    "softmax": (layer("cudnn.SoftMax"), _EVERY_RANK),
    "log-softmax": (layer("cudnn.LogSoftMax"), _EVERY_RANK),
    "volume-softmax": (layer("cudnn.VolumetricSoftMax"), _VOLUMES),
    "volume-log-softmax": (layer("cudnn.VolumetricLogSoftMax"), _VOLUMES),
    "clipped": (layer("cudnn.ClippedReLU", ceiling=0.5, inplace=False), _IMAGES),
    "grouped": (convolution("cudnn.SpatialConvolution", 4, 6, groups=2, padH=1, padW=0), _IMAGES),
    "depthwise": (convolution("cudnn.SpatialConvolution", 4, 4, groups=4, bias=None), _IMAGES),
    "grouped-full": (convolution("cudnn.SpatialFullConvolution", 4, 6, groups=2, dH=2, adjH=1), _IMAGES),
    "dilated": (convolution("cudnn.SpatialDilatedConvolution", 4, 6, groups=2, dilationH=2, dilationW=1), _IMAGES),
    "grouped-volume": (convolution("cudnn.VolumetricConvolution", 4, 6, "THW", groups=2), _VOLUMES),
    "dilated-volume": (convolution("cudnn.VolumetricDilatedConvolution", 4, 6, "THW", dilationH=2), _VOLUMES),
    "full-volume": (convolution("cudnn.VolumetricFullConvolution", 4, 6, "THW", adjW=0), _VOLUMES),
    "volume-norm": (batch_norm("cudnn.VolumetricBatchNormalization", 4), _VOLUMES),
    "volume-max": (layer("cudnn.VolumetricMaxPooling", **_VOLUME, ceil_mode=True), _VOLUMES),
    "volume-average": (layer("cudnn.VolumetricAveragePooling", **_VOLUME), _VOLUMES),
    "average": (layer("cudnn.SpatialAveragePooling", **_VOLUME, ceil_mode=True, count_include_pad=False), _IMAGES),
    "temporal-from-nn": (
        layer("cudnn.TemporalConvolution", inputFrameSize=4, kW=3, dW=2, weight=random(3, 12), bias=random(3)),
        [(2, 7, 4)],
    ),
    **{
        f"temporal-{padding}": (
            layer("cudnn.TemporalConvolution", **_TEMPORAL, padH=padding, weight=random(3, 12), bias=random(3)),
            [(7, 4), (2, 7, 4)],
        )
        for padding in (0, 2)
    },
}


def graph(*steps):
    """An nn.gModule from (layer, inputs) pairs. Input 0 is the graph's own, and the last step gives its output."""
    data = [{"mapindex": {}}]
    for module, inputs in steps:
        data.append({"module": module, "mapindex": [data[index] for index in inputs]})
    data.append({"mapindex": [data[-1]]})
    nodes = [torch7.Object("nngraph.Node", {"data": each}) for each in data]
    return layer("gModule", forwardnodes=nodes, innode=nodes[0], outnode=nodes[-1])


def tied_autoencoder():
    encoder = linear(4, 3)
    return sequential(encoder, layer("Tanh"), linear(3, 4, weight=encoder.weight.T))


def preactivation_block():
    """Its shortcut carries the input as the in-place ReLU left it."""
    branch = sequential(layer("ReLU", inplace=True), linear(4, 4, seed=1))
    return sequential(layer("ConcatTable", linear(4, 4), layer("Identity"), branch), layer("CAddTable", inplace=True))


def unpooling():
    pool = layer("SpatialMaxPooling", kW=2, kH=2, dW=2, dH=2)
    return sequential(convolution("nn.SpatialConvolution", 2, 2), pool, layer("SpatialMaxUnpooling", pooling=pool))
