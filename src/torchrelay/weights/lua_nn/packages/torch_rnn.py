"""torch-rnn and char-rnn. Other packages use the names nn.LSTM and nn.LanguageModel too, with other fields."""

from functools import partial

from torchrelay.formats.t7.values import Object, sequence
from torchrelay.weights.lua_nn.assemble import without_views
from torchrelay.weights.lua_nn.blueprint import Blueprint, Constructor, ours
from torchrelay.weights.lua_nn.layer import Flow, Layer, Spec, Table
from torchrelay.weights.lua_nn.packages.nn_containers import CHAIN
from torchrelay.weights.lua_nn.packages.rnn_sequence import LSTM_GATES, SCRATCH, gate_tensors, with_second_bias


def _convert(kind: Constructor, lua: Layer) -> Blueprint:
    return ours.frozen(kind(lua.integer("input_dim"), lua.integer("hidden_dim"), batch_first=True), "bias_hh_l0")


def _recurrent(kind: Constructor, gates: tuple[int, ...]) -> Spec:
    return Spec(
        partial(_convert, kind),
        lambda lua: with_second_bias(gate_tensors(gates, lua)),
        scratch=SCRATCH,
        only_with="hidden_dim",
    )


def _as_chain(layer: Object, merging: list[Object], parting: list[Object]) -> Object:
    return Object(layer.class_name, layer.fields | {"modules": without_views(layer.net.modules, merging, parting)})


def _language_model(layer: Object) -> Object:
    merging, parting = (sequence(layer.fields.get(name)) for name in ("bn_view_in", "bn_view_out"))
    return _as_chain(layer, [layer.view1, *merging], [layer.view2, *parting])


LAYERS: Table = {
    "nn.LSTM": _recurrent(ours.SequenceLSTM, LSTM_GATES),
    "nn.VanillaRNN": _recurrent(ours.SequenceRNN, (0,)),
    "nn.LanguageModel": Spec(CHAIN.convert, read_as=_language_model, body="net", flow=Flow.CHAIN, only_with="rnns"),
    "nn.TemporalAdapter": Spec(
        CHAIN.convert,
        read_as=lambda layer: _as_chain(layer, [layer.view_in], [layer.view_out]),
        body="net",
        flow=Flow.CHAIN,
    ),
    "OneHot": Spec(lambda lua: ours.OneHot(lua.integer("outputSize")), constants="_eye"),
}
