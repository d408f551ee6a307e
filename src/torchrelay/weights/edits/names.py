"""Leaves tensors out, and renames them, by globs."""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from torchrelay._advice import option
from torchrelay._errors import TorchrelayError
from torchrelay._names import refuse_collisions
from torchrelay._text import listed
from torchrelay.weights.select.weights import Weights


def matching(purpose: str, globs: Sequence[str], names: Collection[str]) -> set[str]:
    """The names that match any of the globs, which were given as the option `purpose`."""
    return {name for glob in globs for name in _matches(purpose, glob, names)}


def exclude(sets: Sequence[Weights], globs: Sequence[str]) -> list[Weights]:
    """Of the sources of an average, a glob needs to match in one only."""
    gone = matching("exclude", globs, dict.fromkeys(name for weights in sets for name in weights.tensors))
    if any(weights.tensors.keys() <= gone for weights in sets):
        raise TorchrelayError(f"{option('exclude')} matches every tensor, so nothing is left. Narrow the patterns.")
    return [
        replace(
            weights,
            tensors={name: tensor for name, tensor in weights.tensors.items() if name not in gone},
            stored_names={name: stored for name, stored in weights.stored_names.items() if name not in gone},
            dropped=weights.dropped | {name: t.nbytes for name, t in weights.tensors.items() if name in gone},
        )
        for weights in sets
    ]


def rename(weights: Weights, rules: Mapping[str, str]) -> Weights:
    """The first rule that matches a name renames it. No rule sees another's result, so two can swap names."""
    changed: dict[str, str] = {}
    for old, new in rules.items():
        first, *rest = new.split("*")
        for name, found in _matches("rename", old, weights.tensors).items():
            changed.setdefault(
                name, first + "".join(star + text for star, text in zip(found.groups(), rest, strict=False))
            )
    names = refuse_collisions(
        {name: changed.get(name, name) for name in weights.tensors}, f"Correct {option('rename')}"
    )
    return replace(
        weights,
        tensors={names[name]: tensor for name, tensor in weights.tensors.items()},
        stored_names={names[name]: stored for name, stored in weights.stored_names.items()},
    )


def _matches(purpose: str, glob: str, names: Collection[str]) -> dict[str, re.Match[str]]:
    """Each `*` is a group, and takes as little as it can. A name that holds brackets also matches itself."""
    pieces = [fnmatch.translate(piece)[: -len(r"\Z")] for piece in glob.split("*")]
    pattern = re.compile("(.*?)".join(pieces) + f"|{re.escape(glob)}" * ("*" not in glob), re.DOTALL)
    if found := {name: match for name in names if (match := pattern.fullmatch(name))}:
        return found
    near = [name for name in names if glob.strip("*") in name]
    raise TorchrelayError(
        f"{option(purpose, glob)} matches no tensor. A pattern must match a whole bare name, such as "
        f"{listed(near or names, 3)}; a * stands for any text."
    )
