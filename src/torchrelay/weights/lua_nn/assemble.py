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


def select(*path: int) -> Object:
    """An element of a nested table."""
    return sequential(*(lua_layer("SelectTable", index=index, gradInput={}) for index in path))


def sequencer(step: Object, sizes: list[list[int]]) -> Object:
    """Runs `step`, which takes `{input, state}` to the next state, along a tensor's first dimension. It needs `rnn`.

    The state is one vector, or a table of them whose first is the output.
    """
    one = len(sizes) == 1
    state = {"outputSize": sizes[0] if one else sizes, "nInputDim": 1, "typeTensor": empty_tensor(np.float32)}
    inner = _recurrent("Recurrence", step, **state)
    outer = inner if one else _recurrent("Recursor", sequential(inner, select(1)))
    tables: dict[str, object] = {name: {} for name in ("output", "tableoutput", "tablegradInput", "_output")}
    return lua_layer("Sequencer", module=outer, modules=[outer], _remember="neither", **tables)


def _recurrent(name: str, step: Object, **fields: object) -> Object:
    fields |= {key: {} for key in ("outputs", "gradInputs", "gradOutputs", "_gradOutputs")}
    held = {"module": step, "recurrentModule": step, "modules": [step], "sharedClones": [step]}
    return lua_layer(name, rho=9999, step=1, **held | fields)


def without_views(layers: list[Object], merging: list[Object], parting: list[Object]) -> list[Object]:
    """For a chain whose class resizes its Views in each pass, to merge time and batch and to part them again.

    The Views hold the sizes of the last batch. They become identities, and each layer between a pair gets a Bottle.
    """
    result, merged = [], False
    for layer in layers:
        if layer in merging or layer in parting:
            result.append(lua_layer("Identity"))
            merged = layer in merging
        else:
            result.append(bottle(layer) if merged else layer)
    return result


def longs(*values: int) -> Storage:
    return np.array(values, np.int64).view(Storage)
