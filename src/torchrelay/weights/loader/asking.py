"""Asks the installed transformers how it would read a folder.

The question goes to another process. So torch's memory is gone before any tensor streams, the caller's process is left
as it was, and a config can neither reach the network nor build a model without end.
"""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrelay._errors import MissingExtraError, TorchrelayError
from torchrelay._text import shortened
from torchrelay.formats.core.tensor import Shape

_SECONDS = 300  # the largest models take under a minute to describe
Run = tuple[str, int, int, int]  # a stored name, its first row, the count of rows, and their first row in memory


@dataclass(frozen=True)
class Reading:
    """How one class of transformers reads the stored tensors. Names are those in memory, unless they say otherwise."""

    name: str  # the class
    config: dict[str, Any]  # with the sizes of the trained tensors
    untied: dict[str, Any] | None  # the config that unties the model, if that changes nothing else
    is_other_class: bool  # whether the config now names another class than the one that was saved
    shapes: dict[str, list[int]]  # of its state_dict, in order
    targets: dict[str, list[str]]  # for each name that was given, the tensors that it fills
    converted: dict[str, list[Run]]  # the tensors that loading cuts or joins; with runs, if adapted and of whole rows
    new_names: dict[str, str]  # for each tensor that the files lack or convert, a stored name from which it loads
    missing: list[str]  # the trainable ones among those, which the saved class does not lack too
    ties: list[list[str]]  # each with the name that is usually stored first
    buffers: list[str]
    transposed: list[str]  # the weights that are stored as (in, out)
    attentions: list[str]  # the modules that are torch's MultiheadAttention


def ask(
    need: str,
    config: Mapping[str, Any],
    classes: Sequence[str],
    stored: Mapping[str, Shape],
    trained: Mapping[str, Shape],
    adapted: Iterable[str] = (),
) -> Reading:
    """The reading by the first of `classes` that has the `trained` tensors and the `adapted` modules.

    A class may be given by the name of one of transformers' MODEL_*_MAPPING tables. `need` says why we ask, as a
    sentence's start.
    """
    for package in ("torch", "transformers"):
        if not importlib.util.find_spec(package):
            raise MissingExtraError(
                f"{need}. Only transformers can tell, and the package {package!r} is not installed. Install "
                "torchrelay with its 'transformers' extra: in a checkout, pip install '.[transformers]'"
            )
    question = {"config": config, "classes": classes, "stored": stored, "trained": trained, "adapted": list(adapted)}
    try:
        return Reading(**json.loads(_answer(json.dumps(question))))
    except ChildProcessError as error:
        raise TorchrelayError(
            f"{need}, and the installed transformers cannot tell: {shortened(str(error), 400).rstrip('.')}. Merge it "
            "with PEFT."
        ) from None


@functools.lru_cache(maxsize=1)  # the adapters of an average ask alike
def _answer(question: str) -> str:
    # With -P, no module is imported from the current folder, which may be a checkpoint's.
    command = [sys.executable, "-P", str(Path(__file__).with_name("probe.py"))]
    settings = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": ""}
    try:
        done = subprocess.run(command, input=question.encode(), capture_output=True, env=settings, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise ChildProcessError(f"building the model went past the limit of {_SECONDS} seconds") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        raise ChildProcessError(lines[-1] if lines else f"its process ended with status {done.returncode}")
    return done.stdout.decode().splitlines()[-1]
