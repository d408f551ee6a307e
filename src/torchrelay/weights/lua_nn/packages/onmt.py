"""OpenNMT's layers. Its encoders and decoders are saved as plain tables around nngraph graphs."""

import numpy as np

from torchrelay.formats.t7.values import Object
from torchrelay.weights.lua_nn.blueprint import Blueprint, nn, ours
from torchrelay.weights.lua_nn.layer import Flow, Layer, Spec, Table
from torchrelay.weights.lua_nn.packages.nn_containers import DECORATOR


def _join_replicate(lua: Layer) -> Blueprint:
    dims = lua.position("dimensionReplicate"), lua.position("dimensionJoin")
    return ours.JoinReplicateTable(*dims, lua.integer("nInputDims", None))


def _forget_noise(layer: Object) -> None:
    layer.noiseInit = np.zeros(1, np.float32)


def _drop_caches(layer: Object) -> None:
    layer.fields = {key: value for key, value in layer.fields.items() if not str(key).startswith("cache_")}


LAYERS: Table = {
    "onmt.LSTM onmt.GRU onmt.GlobalAttention onmt.NoAttention onmt.MaskedSoftmax": DECORATOR,
    "onmt.WordEmbedding onmt.FeaturesEmbedding onmt.Bridge onmt.Network": DECORATOR,
    "onmt.Generator onmt.FeaturesGenerator": Spec(lambda lua: ours.OnFirst(lua.child), flow=Flow.CHAIN),
    "onmt.JoinReplicateTable": Spec(_join_replicate),
    "onmt.VariationalDropout": Spec(
        lambda lua: nn.Dropout(lua.number("p")), scratch="sharedNoise", constants="noiseInit", finish=_forget_noise
    ),
    "onmt.SentenceNLLCriterion": Spec(removed="dA dA0 dtype", finish=_drop_caches),
}
