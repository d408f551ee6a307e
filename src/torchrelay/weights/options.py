"""The options that `release` and `average` share, checked before any file is opened."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real

from torchrelay._advice import option
from torchrelay._errors import UsageError
from torchrelay._fs import Location
from torchrelay._text import counted
from torchrelay.formats.core.dtypes import DTYPES, DType

CAST_TYPES = ("float64", "float32", "float16", "bfloat16")
Texts = str | Iterable[str]
Pairs = Mapping[str, str] | Texts
_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Options:
    """`release` says what each one means."""

    select: str | None = None
    best: bool = False
    weight: list[float] = field(default_factory=list)  # of each source of an average; empty if they count alike
    keep_names: bool = False
    strip_prefix: str | None = None
    merge_into: Location | None = None
    exclude: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    dtype: DType | None = None
    keep_dtype: list[str] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    keep: list[str] = field(default_factory=list)
    keep_metadata: bool = False
    untie: bool = False
    keep_gradients: bool = False
    config_from: Location | None = None
    max_shard_size: int | None = None
    force: bool = False
    progress: bool = False

    def __post_init__(self) -> None:
        if self.keep_dtype and self.dtype is None:
            raise UsageError(f"{option('keep_dtype')} exempts tensors from a cast. Pass {option('dtype')} too.")
        for old, new in self.rename.items():
            if new.count("*") > old.count("*") or not new:
                raise UsageError(
                    f"{option('rename')} cannot turn {old!r} into {new!r}. Give a new name with no more stars than "
                    "the old one has."
                )


def as_dtype(dtype: object) -> DType | None:
    """The type that a name, or a `torch.dtype`, stands for."""
    name = str(dtype).removeprefix("torch.")
    if dtype is not None and name not in CAST_TYPES:
        raise UsageError(f"Weights cannot be cast to {dtype!r}. Choose one of {', '.join(CAST_TYPES)}.")
    return DTYPES.get(name)


def as_size(size: int | str | None) -> int | None:
    """Bytes, from a number or from text such as 5GB or 500MiB."""
    if size is None:
        return None
    if found := _SIZE.fullmatch(str(size)):
        power = " kmgt".index((found[2] or " ").lower())
        if count := int(float(found[1]) * (1024 if found[3] else 1000) ** power):
            return count
    raise UsageError(f"{size!r} is not a shard size. Give a number of bytes, or a size such as 5GB or 500MiB.")


def as_shares(given: Iterable[float] | None, count: int) -> list[float]:
    """The weights of the `count` sources of an average, scaled so that the largest is 1."""
    numbers = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    if numbers and len(numbers) != count:
        raise UsageError(
            f"{option('weight')} gives {counted(len(numbers), 'number')} for {counted(count, 'source')}. Give one for "
            "each source."
        )
    if not all(isinstance(each, Real) and 0 <= each < math.inf for each in numbers) or (numbers and not any(numbers)):
        raise UsageError(
            f"{option('weight')} cannot be {numbers!r:.80}. Give finite numbers, 0 or more, and not all 0."
        )
    return [float(each) / float(max(numbers)) for each in numbers]


def as_texts(name: str, given: Texts | None) -> list[str]:
    texts = (
        [] if given is None else list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{option(name)} takes text, or a list of texts, and not {given!r:.80}.")
    return texts


def as_pairs(name: str, given: Pairs | None) -> dict[str, str]:
    """From a dict, or from texts of the form KEY=VALUE."""
    if isinstance(given, Mapping):
        return dict(zip(as_texts(name, given.keys()), as_texts(name, given.values()), strict=True))
    pairs: dict[str, str] = {}
    for text in as_texts(name, given):
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise UsageError(f"{option(name)} takes two parts with '=' between them, and not {text!r}.")
        if pairs.setdefault(key, value) != value:
            raise UsageError(f"{option(name)} gives {key!r} twice. Remove one.")
    return pairs
