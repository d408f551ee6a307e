"""Pairs a model's names in memory with those in its files, where the names leave no doubt."""

import re
from collections.abc import Collection

INPUT_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared|embeddings?)\.weight"
)
OUTPUT_HEAD = "lm_head.weight"
_OLD_LEAVES = {("LayerNorm", "gamma"): "weight", ("LayerNorm", "beta"): "bias"}  # renamed in every model

Segments = tuple[str, ...]


def pair(names: Collection[str], stored: Collection[str]) -> dict[str, str]:
    """For each of `names` that has exactly one counterpart among `stored`, that counterpart.

    Counterparts are equal but for the segments that only say which class holds which: `model`, and a holder
    that one side has and the other side has nowhere, such as `bert` or `language_model`. All the others must agree.
    """
    if all(name in stored for name in names):
        return {name: name for name in names}
    ours, theirs = ({name: _segments(name) for name in each} for each in (names, stored))
    our_holders, their_holders = _holders(ours.values(), theirs.values()), _holders(theirs.values(), ours.values())
    index: dict[Segments, list[str]] = {}
    for name, segments in theirs.items():
        for key in {segments, _without(segments, their_holders)}:
            index.setdefault(key, []).append(name)
    pairs = {}
    for name, segments in ours.items():
        found = [name] if name in stored else index.get(segments, [])
        if not found:  # Only one side may lose a holder, since two different holders may be two different towers.
            shorter = _without(segments, our_holders)
            found = [each for each in index.get(shorter, []) if theirs[each] == shorter]
        if len(found) == 1:
            pairs[name] = found[0]
    return pairs if len(set(pairs.values())) == len(pairs) else {name: name for name in names if name in stored}


def _segments(name: str) -> Segments:
    segments = tuple(segment for segment in name.split(".") if segment != "model")
    leaf = _OLD_LEAVES.get((segments[-2], segments[-1])) if len(segments) > 1 else None
    return (*segments[:-1], leaf) if leaf else segments


def _holders(names: Collection[Segments], others: Collection[Segments]) -> set[str]:
    """The segments of `names` that hold a model and that `others` have nowhere.

    Among several towers, a leading segment says which tower is meant, and only the language model's goes unnamed.
    """
    found = {"language_model"} | {segment for name in names for segment in name[1:-2] if segment.endswith("_model")}
    ours, theirs = ({name[0] for name in each if any(map(str.isdigit, name))} for each in (names, others))
    if len(ours) == len(theirs) == 1:
        found |= {name[0] for name in names if name[0] in ours and any(map(str.isdigit, name[2:]))}
    return found - {segment for name in others for segment in name}


def _without(segments: Segments, holders: set[str]) -> Segments:
    return tuple(segment for segment in segments if segment not in holders)
