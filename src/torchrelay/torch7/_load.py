"""`load_module`: finds a network in a file, and builds it."""

from torch import nn

from torchrelay._advice import option
from torchrelay._errors import FormatError, MismatchError
from torchrelay._fs import StrPath
from torchrelay._text import listed, quoted
from torchrelay.formats.t7.reader import Document, load_document
from torchrelay.formats.t7.values import Object
from torchrelay.torch7._build import build
from torchrelay.torch7._converters import is_registered
from torchrelay.weights.lua_nn.keys import find_networks
from torchrelay.weights.lua_nn.network import Network, locate
from torchrelay.weights.lua_nn.structure import is_layer


def load_module(path: StrPath, key: str | None = None) -> nn.Module:
    """A Torch7 network as a trainable `torch.nn.Module`, in float32 and in eval mode.

    It takes one argument, as in Torch7: a tensor, or a list for a Lua table. Indices in the input count from 1.

    Args:
        path: A Torch7 file, saved on a CPU or a GPU, and perhaps gzipped.
        key: The dotted path to one of several networks in the file, or to a part of one. Lua's list positions count
            from 1 ("net.modules.1"), and the layers' names in PyTorch from 0 ("net.0").

    Raises:
        FormatError: The file holds no network, or has layers that cannot be converted. All of those are listed.
        MismatchError: `key` names no network, or is needed to choose among several.

    Example:
        linear = torch7.Object("nn.Linear", {"weight": np.ones((3, 4), np.float32)})
        torch7.save("model.t7", {"net": torch7.Object("nn.Sequential", {"modules": [linear]}), "epoch": 7})
        model = torch7.load_module("model.t7")
        assert model(torch.ones(2, 4)).shape == (2, 3)
    """
    return build(read_network(path, key, "key"), "key")


def read_network(path: StrPath, key: str | None, argument: str) -> Network:
    """`argument` is what the caller calls `key`."""
    document = load_document(path)
    found_at, root = _choose(document, "" if key in (None, ".") else str(key), argument)
    return Network(document, found_at, root, is_registered)


def _choose(document: Document, key: str, argument: str) -> tuple[str, Object]:
    lua_key, value = locate(document, key)
    lua_key = lua_key.strip(".")
    found = find_networks(value, lua_key)
    if isinstance(value, Object) and (is_layer(value) or is_registered(value.class_name) or not found):
        return lua_key, value
    if len(found) == 1:
        return found.popitem()
    where = f" at {quoted(key)}" if key else ""
    if choices := list(found or find_networks(document.value)):
        hint = " To translate with it, use torch7.load_opennmt." if "models.decoder.modules.1" in choices else ""
        raise MismatchError(
            f"{document.name} holds {'several networks' if found else 'no network'}{where}. Choose with "
            f"{option(argument)} among {listed((each or '.' for each in choices), 20)}, or inside one of them. "
            f"List positions count from 1.{hint}"
        )
    raise FormatError(f"{document.name} holds no network{where}. Read its data with torch7.load.")
