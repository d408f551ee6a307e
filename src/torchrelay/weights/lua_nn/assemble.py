"""Makes layers of Torch7's `nn` package, with the fields that their constructors would have set."""

import numpy as np

from torchrelay.formats.t7.values import Array, Object, Storage, empty_tensor


def lua_layer(name: str, **fields: object) -> Object:
    state = {"output": empty_tensor(np.float32), "gradInput": empty_tensor(np.float32), "_type": "torch.FloatTensor"}
    return Object(f"nn.{name}", state | fields)


def sequential(*layers: Object, **fields: object) -> Object:
    return lua_layer("Sequential", modules=list(layers), **fields)


def branches(*layers: Object) -> Object:
    return lua_layer("ConcatTable", modules=list(layers), output={})


def combine(name: str, *layers: Object) -> Object:
    """The layers' results on one input, folded by a layer such as "CAddTable"."""
    return sequential(branches(*layers), lua_layer(name, gradInput={}))


def join(*layers: Object, dimension: int, rank: int) -> Object:
    """The layers' results on one input, concatenated."""
    table = lua_layer("JoinTable", dimension=dimension, nInputDims=rank, size=longs(), gradInput={})
    return sequential(branches(*layers), table)


def bottle(layer: Object) -> Object:
    """Runs a layer that takes a matrix on the last dimension of any tensor."""
    shapes = {"inShape": np.zeros(2), "outShape": np.zeros(2)}
    return lua_layer("Bottle", modules=[layer], nInputDim=2, nOutputDim=2, dimDelta=0, **shapes)


def linear(weight: Array, bias: Array) -> Object:
    gradients = {"gradWeight": empty_tensor(np.float32), "gradBias": empty_tensor(np.float32)}
    return lua_layer("Linear", weight=weight, bias=bias, **gradients)


def longs(*values: int) -> Storage:
    return np.array(values, np.int64).view(Storage)
