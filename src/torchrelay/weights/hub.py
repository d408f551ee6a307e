"""Finds a model by its name in the local Hugging Face cache. Nothing is downloaded."""

import os
import re
from pathlib import Path

from torchrelay._errors import TorchrelayError
from torchrelay._fs import Location, StrPath, as_location

_MODEL_NAME = re.compile(r"([\w-][\w.-]*/)?[\w-][\w.-]*")


def local_model(given: StrPath | None) -> Location | None:
    """A URL, or a path that exists, stands for itself. A name such as Qwen/Qwen3-0.6B gives its cached snapshot."""
    if given is None:
        return None
    path = as_location(given)
    if not isinstance(path, Path) or os.path.lexists(path) or not _MODEL_NAME.fullmatch(path.as_posix()):
        return path
    cache = _cache_folder()
    model = cache / "--".join(["models", *path.parts])
    try:
        return model / "snapshots" / (model / "refs" / "main").read_text(errors="replace").strip()
    except OSError:
        # A download of one revision by its hash records no branch.
        if len(snapshots := list(model.glob("snapshots/*"))) == 1:
            return snapshots[0]
    raise TorchrelayError(
        f"{path} does not exist, and the Hugging Face cache at {cache} has no main revision of such a model. Name a "
        f"folder, or read the model from the Hub as hf://{path.as_posix()}."
    )


def _cache_folder() -> Path:
    """By the rules of huggingface_hub, which is too slow to import for this."""
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(cache)).expanduser()
