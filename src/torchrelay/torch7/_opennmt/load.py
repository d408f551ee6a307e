"""`load_opennmt`: takes a checkpoint apart as OpenNMT's own loaders do."""

from typing import Any

from torch import nn

from torchrelay._errors import FormatError
from torchrelay._fs import StrPath
from torchrelay._text import shortened
from torchrelay.formats.core.storage import well_formed
from torchrelay.formats.t7.reader import Document, load_document
from torchrelay.formats.t7.values import Object, sequence, walk
from torchrelay.torch7._build import build
from torchrelay.torch7._converters import is_registered
from torchrelay.torch7._opennmt.model import Decoder, Encoder
from torchrelay.torch7._opennmt.text import Vocabulary
from torchrelay.torch7._opennmt.translator import Translator
from torchrelay.weights.lua_nn.keys import follow
from torchrelay.weights.lua_nn.network import Network

# The encoder's own name decides, since earlier versions chose it with other flags.
_OTHER_ENCODERS = {"DBiEncoder": "dbrnn", "PDBiEncoder": "pdbrnn", "GoogleEncoder": "gnmt", "CNNEncoder": "cnn"}


def load_opennmt(path: StrPath) -> Translator:
    """A translation model of OpenNMT for Lua, as a module in eval mode with a `translate` method.

    Args:
        path: A checkpoint, released or not, from a GPU or a CPU.

    Raises:
        FormatError: It is no such checkpoint, or was trained with an option that is not supported, which is named.

    Example:
        def translate_file(model, text):
            with open(text, encoding="utf-8") as lines:
                return torch7.load_opennmt(model).translate(lines, beam_size=5)
    """
    document = load_document(path)
    checkpoint = document.value
    if not isinstance(checkpoint, dict) or not {"models", "dicts"} <= checkpoint.keys():
        raise FormatError(f"{document.name} is not an OpenNMT checkpoint: it lacks 'models' or 'dicts'. Name another.")
    with well_formed(document.name, "its OpenNMT model"):
        _refuse_other_architectures(document)
        _unmask_attention(checkpoint["models"]["decoder"])
        vocabularies = (_vocabulary(checkpoint["dicts"][side]) for side in ("src", "tgt"))
        return Translator(_encoder(document), _decoder(document), *vocabularies).eval()


def _refuse_other_architectures(document: Document) -> None:
    options, models = document.value.get("options", {}), document.value["models"]
    encoder = models.get("encoder", {}).get("name")
    for flag, value, supported in (
        ("model_type", options.get("model_type", "seq2seq"), ["seq2seq"]),
        ("data_type", options.get("data_type", "bitext"), ["bitext"]),
        ("encoder_type", _OTHER_ENCODERS.get(encoder) or options.get("encoder_type", "rnn"), ["rnn", "brnn"]),
    ):
        if value not in supported:
            raise FormatError(
                f"{document.name} was trained with -{flag} {shortened(str(value))}, and only "
                f"{' or '.join(supported)} can translate here. Release it, and translate with OpenNMT itself."
            )


def _unmask_attention(decoder: object) -> None:
    """A checkpoint can keep the padding mask of the last batch that it saw."""
    for value in walk(decoder):
        if isinstance(value, Object) and value.fields.get("name") == "softmaxAttn":
            value.class_name, value.fields = "nn.SoftMax", {}


def _module(document: Document, key: str) -> nn.Module:
    layer = follow(document.value, key).value
    if not isinstance(layer, Object):
        raise ValueError(f"{key} is not a layer")
    return build(Network(document, key, layer, is_registered), None)


def _states(arguments: dict[str, Any]) -> tuple[int, int]:
    """How many state tensors a network has, and their size."""
    return int(arguments.get("numStates") or arguments["numEffectiveLayers"]), int(arguments["rnnSize"])


def _encoder(document: Document) -> Encoder:
    encoder = document.value["models"]["encoder"]
    arguments, first = encoder["args"], encoder["modules"][0]
    if isinstance(first, Object):
        return Encoder([_module(document, "models.encoder.modules.1")], *_states(arguments), concatenate=False)
    directions = [_module(document, f"models.encoder.modules.{number}.modules.1") for number in (1, 2)]
    merge = arguments.get("brnn_merge") or arguments["merge"]
    return Encoder(directions, *_states(first["args"]), concatenate=merge == "concat")


def _decoder(document: Document) -> Decoder:
    models = document.value["models"]
    step, generator = (_module(document, f"models.decoder.modules.{number}") for number in (1, 2))
    bridge: nn.Module | None = nn.Identity()  # before there was a choice
    if "bridge" in models:
        bridge = _module(document, "models.bridge") if "net" in models["bridge"] else None
    arguments = models["decoder"]["args"]
    return Decoder(step, generator, bridge, *_states(arguments), feeds=bool(arguments.get("inputFeed")))


def _vocabulary(side: dict[str, Any]) -> Vocabulary:
    dictionaries = [side["words"], *sequence(side.get("features"))]
    labels = [list(map(_text, sequence(each.idxToLabel))) for each in dictionaries]
    return Vocabulary(labels, [{_text(label): at for label, at in each.labelToIdx.items()} for each in dictionaries])


def _text(label: str | bytes) -> str:
    return label.decode(errors="surrogateescape") if isinstance(label, bytes) else label
