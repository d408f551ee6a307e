"""Strips one layer of what only training needs, as Torch7's `clearState` and OpenNMT's release tool do."""

from typing import Any

import numpy as np

from torchrelay.formats.t7.values import Array, Object, empty_tensor, is_tensor, sequence
from torchrelay.weights.lua_nn.structure import family

_EVERY_LAYER = "output gradInput gradWeight gradBias _gradOutput"
_CONVOLUTION = "finput fgradInput _input"
_BATCH_NORM = "save_mean save_std _input buffer buffer2 centered std normalized"

# Fields that a layer fills again by itself. `nn.Add._ones` and `nn.WeightNorm._norm` look alike, but it does not.
_SCRATCH = {
    name: fields.split()
    for names, fields in {
        "Linear LinearNoBias": "addBuffer",
        "Bilinear": "buff1 buff2",
        "SpatialConvolution SpatialConvolutionMM SpatialDilatedConvolution SpatialFullConvolution": _CONVOLUTION,
        "SpatialConvolutionLocal SpatialDepthWiseConvolution TemporalRowConvolution": _CONVOLUTION,
        "VolumetricConvolution VolumetricDilatedConvolution VolumetricFullConvolution": _CONVOLUTION,
        "TemporalConvolution": f"{_CONVOLUTION} buffer _output",
        "BatchNormalization SpatialBatchNormalization VolumetricBatchNormalization": _BATCH_NORM,
        "SpatialMaxPooling SpatialDilatedMaxPooling SpatialAdaptiveMaxPooling TemporalMaxPooling": "indices",
        "VolumetricMaxPooling VolumetricDilatedMaxPooling SpatialMaxUnpooling VolumetricMaxUnpooling": "indices",
        "Dropout SpatialDropout VolumetricDropout RReLU WhiteNoise": "noise",
        "LookupTable LookupTableMaskZero": "_count _input _sorted _indices",
        "Reshape SpatialUpSamplingBilinear": "_input",
        "Max Min": "_indices _output",
        "SpatialCrossMapLRN": "scale paddedRatio accumRatio",
        "PReLU": "gradWeightBuf gradWeightBuf2",
        "CMulTable": "tout",
        "CMaxTable CMinTable": "mask maskByteTensor maxIdx minIdx maxVals minVals gradMaxVals gradMinVals",
        "FlattenTable": "input_map",
        "CMul": "_input _output _weight _gradWeight _expand _repeat _sum _gradInput",
        "CAdd": "_gradBias _expand _output _bias _repeat",
        "Normalize": "_output _indices _gradInput buffer norm normp cross",
        "PairwiseDistance": "diff outExpand grad ones",
        "DotProduct LogSigmoid": "buffer",
        "CosineDistance": "buffer w1 w22 w w32 ones _input1 _input2",
        "Cosine": "_input _weight _sum _inputNorm _weightNorm",
        "Euclidean": "_input _output _weight _div _sum _expand _expand2 _expand3 _repeat _repeat2",
        "MixtureTable": "_gaterView _expert _expertView _sum _expert2 _expertView2",
        "SoftMin": "mininput",
        "SoftSign": "temp tempgrad",
        "PixelShuffle": "_intermediateShape _outShape _shuffleIn _shuffleOut",
        "SpatialSubtractiveNormalization": "_inpsz ones _coef localsums adjustedsums",
        "SpatialDivisiveNormalization": "coef ones _coef localstds adjustedstds thresholdedstds",
        "TotalVariation": "x_diff y_diff",
        "WeightNorm": "gradG",
    }.items()
    for name in names.split()
}
# Old GPU layers held indices in floating tensors, which their CPU forms refuse.
_INDEX_TYPES = {"indices": np.int64, "_indices": np.int64, "_sorted": np.int64, "_count": np.int32}
# These hold another layer's tensor as their output, and so must get an empty one of their own.
_BORROWERS = frozenset({"nn.Identity", "nn.SelectTable", "nn.NarrowTable"})


class Clearer:
    """Clears layers in place. Layers that shared a scratch tensor share an empty one, as they do in Torch7."""

    def __init__(self) -> None:
        self._emptied: dict[tuple[int, Any], tuple[Array, Array]] = {}

    def clear(self, layer: Object) -> None:
        name, fields = family(layer), layer.fields
        names = _EVERY_LAYER.split() + (_SCRATCH.get(name[3:], []) if name.startswith("nn.") else [])
        if name == "onmt.VariationalDropout":
            names.append("sharedNoise")
            fields["noiseInit"] = np.zeros(1, np.float32)
        for key in names:
            value = fields.get(key)
            if is_tensor(value):
                borrowed = key in ("output", "gradInput") and ("modules" in fields or name in _BORROWERS)
                fields[key] = self._empty(value, _scratch_type(name, key, value), borrowed)
            elif isinstance(value, dict | list):
                # nn.Index fills the two tensors that it finds here, and never makes them.
                fields[key] = [empty_tensor(np.float32) for _ in value] if name == "nn.Index" else {}
            elif isinstance(value, np.ndarray):
                del fields[key]
        _finish(layer, name)

    def _empty(self, tensor: Array, dtype: Any, borrowed: bool) -> Array:
        if borrowed:
            return empty_tensor(dtype)
        return self._emptied.setdefault((id(tensor), np.dtype(dtype)), (tensor, empty_tensor(dtype)))[1]


def _scratch_type(class_name: str, key: str, tensor: Array) -> Any:
    if class_name.startswith("nn.LookupTable") and key == "_input":
        return np.int64
    return _INDEX_TYPES.get(key, tensor.dtype)


def _finish(layer: Object, name: str) -> None:
    """The rules that are more than emptying a field."""
    fields = layer.fields
    for node in sequence(fields.get("forwardnodes")):
        if isinstance(data := getattr(node, "data", None), dict):
            for key in ("input", "gradOutput", "gradOutputBuffer", "gradInput"):
                data.pop(key, None)
    if name == "nn.MapTable" and fields.get("shared") is not False:  # unshared clones have weights of their own
        fields["modules"] = sequence(fields.get("modules"))[:1]
    elif name == "nn.WeightNorm" and is_tensor(fields.get("v")):
        # It computes its weight in this tensor, which may be a view of all the gradients.
        fields["gradV"] = np.zeros(fields["v"].shape, np.float32)
    elif name == "nn.Copy" and "updateOutput" in fields:
        # Between equal types it passes its input on by a function, which will go. In-place layers would see a copy.
        layer.class_name = "nn.Identity"
        del fields["updateOutput"]
    elif name == "nn.SpatialSubtractiveNormalization":
        fields["coef"] = np.zeros((1, 1, 1), np.float32)
    elif name == "nn.SpatialConvolutionMM" and "dW" not in fields:
        # It dates from before strides, and today's nn cannot run it without them.
        fields.update(dW=1, dH=1, padW=fields.get("padW", 0), padH=fields.get("padH", 0))
    elif name == "nn.Linear" and "fullWeight" in fields:
        fields.update(weight=fields.pop("fullWeight"), bias=fields.pop("fullBias", None), rowIndices=None)
    elif name == "onmt.SentenceNLLCriterion":
        layer.fields = {
            key: value
            for key, value in fields.items()
            if key not in ("dA", "dA0", "dtype") and not str(key).startswith("cache_")
        }
