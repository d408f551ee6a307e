"""Writes a module as Python source that needs only torch and safetensors.

Nothing from a Torch7 file reaches the source except numbers and, through `ascii`, string literals.
"""

import ast
import inspect
import math
import re
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import Any

from torch import nn

from torchrelay._errors import FormatError
from torchrelay._torch import private
from torchrelay.torch7 import _layers
from torchrelay.torch7._layers.containers import Container, copy_input, copy_output
from torchrelay.torch7._layers.recurrent import Recurrence, Recurrent, SequenceLayer
from torchrelay.torch7._layers.weighted import add_batch

_WIDTH = 120
_DEEPEST = 20  # brackets in one expression; Python's parser stops at 200
_HEAD = '''"""A network converted from Torch7.

    import model
    network = model.load()

The network takes one argument: a tensor, or a list where Torch7 took a table. Indices in the input count from 1.
"""
'''
# Each import, and the word that calls for it.
_IMPORTS = [
    [
        ("import contextlib", r"contextlib\."),
        ("import math", r"math\."),
        ("from collections.abc import Iterator", "Iterator"),
        ("from collections.abc import Sequence", r"Sequence\["),
        ("from contextvars import ContextVar", "ContextVar"),
        ("from dataclasses import dataclass, fields", "@dataclass"),
        ("from pathlib import Path", ""),
        ("from typing import Any", r"\bAny\b"),
        ("from typing import ClassVar", "ClassVar"),
        ("from typing import NamedTuple", "NamedTuple"),
        ("from weakref import WeakKeyDictionary", "WeakKeyDictionary"),
    ],
    [
        ("import torch", r"\btorch\."),
        ("from safetensors.torch import load_file", ""),
        ("from torch import Tensor", r"\bTensor\b"),
        ("from torch import nn", ""),
        ("from torch.nn import functional as F", r"\bF\."),
    ],
]
_LOAD = '''def load(path: str | Path | None = None) -> nn.Module:
    """The network with its weights, by default those beside this file, in eval mode."""
    network = build()
    state, saved = network.state_dict(), load_file(path or Path(__file__).with_name("model.safetensors"))
    if {name: x.shape for name, x in saved.items()} != {name: x.shape for name, x in state.items()}:
        network.load_state_dict(saved)  # which says what differs, but is quadratic in the length of a Sequential
    else:
        for name, tensor in state.items():
            tensor.copy_(saved[name])
    return network.eval()
'''
_NO_ARGUMENT = frozenset({"self", "device", "dtype"})
_RECURRENT_ARGUMENTS = {"num_layers": 1, "bias": True, "batch_first": False, "dropout": 0, "bidirectional": False}


def python_source(module: nn.Module) -> str:
    writer = _Writer(module)
    if any(isinstance(layer, nn.RNNBase | SequenceLayer | Recurrence | Recurrent) for layer in module.modules()):
        writer.names.add("keep_state")
    lines = [*writer.statements, f"network = {writer.root}", *writer.ties(), "return network"]
    body = "\n".join(lines).replace("\n", "\n    ")
    build = f'def build() -> nn.Module:\n    """The network, without its weights."""\n    {body}'
    code = "\n\n\n".join([*_definitions(writer.names), build, _LOAD])
    imports = ["\n".join(line for line, word in group if re.search(word, code)) for group in _IMPORTS]
    return "\n".join([_HEAD, imports[0], "", imports[1], "\n", code])


def arguments(module: nn.Module) -> tuple[list[Any], dict[str, Any]]:
    """What the module's class must be called with to make it again, less any defaults."""
    if isinstance(module, nn.RNNBase) and not isinstance(module, SequenceLayer):
        defaults = _RECURRENT_ARGUMENTS | ({"nonlinearity": "tanh"} if isinstance(module, nn.RNN) else {})
        options = {name: getattr(module, name) for name in defaults}
        return [module.input_size, module.hidden_size], {k: v for k, v in options.items() if v != defaults[k]}
    positional = list(module) if isinstance(module, nn.Sequential | Container) else []
    keywords: dict[str, Any] = {}
    for name, parameter in inspect.signature(type(module).__init__).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_variadic or name in _NO_ARGUMENT or name.startswith("_"):
            continue
        value = getattr(module, name, parameter.default)
        if name == "bias":
            # A norm without `affine` has no bias whatever this argument says.
            value = value is not None or not getattr(module, "affine", True)
        if parameter.default is parameter.empty and parameter.kind is not parameter.KEYWORD_ONLY and not keywords:
            if name.endswith(("_channels", "_features")) or isinstance(value, nn.Module):
                positional.append(value)
                continue
        elif value == parameter.default or (isinstance(value, tuple) and set(value) == {parameter.default}):
            continue
        keywords[name] = value
    return positional, keywords


class _Code(str):
    """An expression that is already written."""


def _needing_variables(root: nn.Module) -> list[nn.Module]:
    """Children first, the modules that are shared, or that would be nested too deeply in one expression."""
    uses = Counter(child for parent in root.modules() for child in private.child_table(parent).values())
    found: list[nn.Module] = []
    heights: dict[nn.Module, int] = {}
    pending = [root]
    while pending:
        if missing := [child for child in pending[-1].children() if child not in heights]:
            pending += reversed(missing)
        elif (module := pending.pop()) not in heights:
            heights[module] = 1 + max(map(heights.__getitem__, module.children()), default=0)
            if module is not root and (uses[module] > 1 or heights[module] >= _DEEPEST):
                heights[module] = 0
                found.append(module)
    return found


class _Writer:
    def __init__(self, root: nn.Module) -> None:
        self.names: set[str] = set()  # of our own definitions that the source uses
        self.statements: list[str] = []
        self._module = root
        self._variables: dict[nn.Module, str] = {}
        for number, module in enumerate(_needing_variables(root), 1):
            self.statements.append(f"part{number} = {self._call(module, 0)}")
            self._variables[module] = f"part{number}"
        self.root = self._call(root, 0)

    def ties(self) -> list[str]:
        """Statements that make shared weights one."""
        lines = []
        first_names: dict[int, tuple[str, str]] = {}
        for path, module in self._module.named_modules():
            for name, tensor in (private.parameter_table(module) | private.buffer_table(module)).items():
                if tensor is not None and (first := first_names.setdefault(id(tensor), (path, name))) != (path, name):
                    lines.append(f"{_reference(path, name)} = {_reference(*first)}")
        return lines

    def _expression(self, value: Any, depth: int) -> str:
        if isinstance(value, nn.Module):
            return self._variables.get(value) or self._call(value, depth)
        if value is copy_input or value is copy_output or value is add_batch:
            self.names.add(value.__name__)
            return value.__name__
        if isinstance(value, _Code):
            return value
        if isinstance(value, tuple) and hasattr(value, "_field_defaults"):
            record: Any = value
            given = {k: v for k, v in record._asdict().items() if v != record._field_defaults.get(k, ...)}
            return self._bracketed(f"{self._name(type(value))}(", [], given, ")", depth)
        if type(value) is tuple:
            return self._bracketed("(", value, {}, ",)" if len(value) == 1 else ")", depth)
        if type(value) is list:
            return self._bracketed("[", value, {}, "]", depth)
        if type(value) is dict:
            return "{" + ", ".join(f"{key!a}: {self._expression(item, depth + 1)}" for key, item in value.items()) + "}"
        if type(value) is float and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or type(value) in (bool, int, float, str):
            return ascii(value)
        raise _foreign(f"the hook {value!r}" if callable(value) else f"a setting of type {type(value).__name__}")

    def _call(self, module: nn.Module, depth: int) -> str:
        call = self._bracketed(f"{self._name(type(module))}(", *arguments(module), ")", depth)
        if isinstance(module, nn.RNNBase) and (buffers := list(private.buffer_table(module))):
            self.names.add("frozen")
            call = self._bracketed("frozen(", [_Code(call), *buffers], {}, ")", depth)
        tables = {"before": private.forward_pre_hooks(module), "after": private.forward_hooks(module)}
        if hooks := {when: list(table.values()) for when, table in tables.items() if table}:
            self.names.add("hooked")
            call = self._bracketed("hooked(", [_Code(call)], hooks, ")", depth)
        return call

    def _bracketed(
        self, opening: str, values: Sequence[object], keywords: dict[str, Any], closing: str, depth: int
    ) -> str:
        items = [self._expression(value, depth + 1) for value in values]
        items += [f"{name}={self._expression(value, depth + 1)}" for name, value in keywords.items()]
        line = opening + ", ".join(items) + closing
        holds_layers = any(isinstance(value, nn.Module) for value in values)
        if not holds_layers and "\n" not in line and len(line) + 4 * depth + 5 <= _WIDTH:
            return line
        return opening + "".join(f"\n{item}," for item in items).replace("\n", "\n    ") + "\n" + closing.lstrip(",")

    def _name(self, kind: type) -> str:
        if getattr(nn, kind.__name__, None) is kind:
            return f"nn.{kind.__name__}"
        if not kind.__module__.startswith("torchrelay.torch7."):
            raise _foreign(f"the class {kind.__qualname__}")
        self.names.add(kind.__name__)
        return kind.__name__


def _reference(path: str, name: str) -> str:
    return "network" + "".join(_step(part) for part in [*path.split("."), name] if part)


def _step(name: str) -> str:
    if re.fullmatch(r"0|[1-9][0-9]*", name):
        return f"[{name}]"
    if re.fullmatch(r"[a-z][a-z0-9_]*", name):
        return f".{name}"
    raise _foreign(f"a part called {name!r}")


def _foreign(what: str) -> FormatError:
    return FormatError(
        f"A registered converter used {what}, which cannot be written as source. "
        "Make the converter return stock torch.nn layers, or convert to .onnx."
    )


def _definitions(names: set[str]) -> list[str]:
    """The source of these definitions in `_layers`, each after those that it mentions."""
    found: dict[str, tuple[str, list[str]]] = {}
    for file in resources.files(_layers).iterdir():
        if file.name.endswith(".py"):
            lines = (text := file.read_text(encoding="utf-8")).splitlines()
            for node in ast.parse(text).body:
                if isinstance(node, ast.ClassDef | ast.FunctionDef):
                    first = min(each.lineno for each in (node, *node.decorator_list))
                    source = re.sub(r"  # type: ignore.*", "", "\n".join(lines[first - 1 : node.end_lineno]))
                    found[node.name] = source, [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
    ordered = []

    def add(name: str) -> None:
        if name in found:
            source, mentioned = found.pop(name)
            for other in mentioned:
                add(other)
            ordered.append(source)

    for name in sorted(names):
        add(name)
    return ordered
