"""Bare names: what a tensor is called when no wrapper (DataParallel, DDP, `torch.compile`, ...) surrounds it."""

from collections.abc import Iterable
from typing import TypeAlias

from torchrelay._errors import TorchrelayError
from torchrelay._text import quoted

WRAPPER_SEGMENTS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
WRAPPER_CLASSES = frozenset({"DataParallel", "DistributedDataParallel"})
_Trie: TypeAlias = "dict[str, _Trie]"


def is_wrapper(segment: str, *, owner_wraps: bool) -> bool:
    """`module` is also a name that users give, so it is a wrapper only where other evidence says so."""
    return segment in WRAPPER_SEGMENTS or (segment == "module" and owner_wraps)


def bare_names(names: Iterable[str], remedy: str = "Rename one of them") -> dict[str, str]:
    """Map each name of a stored state_dict to its bare name, going by the names alone.

    A `module` segment counts as a wrapper only when it is the sole entry under its parent.
    """
    names = list(names)
    if not any("module" in name or "_orig_mod" in name for name in names):
        return {name: name for name in names}
    paths = {name: _without_wrapper_segments(name) for name in names}
    root: _Trie = {}
    for path in paths.values():
        node = root
        for segment in path:
            node = node.setdefault(segment, {})
    bare = {}
    for name, path in paths.items():
        node, kept = root, []
        for segment in path[:-1]:
            if not is_wrapper(segment, owner_wraps=len(node) == 1):
                kept.append(segment)
            node = node[segment]
        bare[name] = ".".join([*kept, path[-1]])
    return refuse_collisions(bare, remedy)


def bare_module_names(module: object, names: Iterable[str]) -> dict[str, str]:
    """Map names within a live `torch.nn.Module` to bare names. Classes settle which `module` is a wrapper."""
    bare = {}
    for name in names:
        *parents, leaf = name.split(".")
        owner, kept = module, []
        for segment in parents:
            wraps = segment == "module" and any(cls.__name__ in WRAPPER_CLASSES for cls in type(owner).__mro__)
            if not is_wrapper(segment, owner_wraps=wraps):
                kept.append(segment)
            owner = getattr(owner, segment, None)
        bare[name] = ".".join([*kept, leaf])
    return refuse_collisions(bare)


def removed_segments(name: str, bare: str) -> list[str]:
    """The segments of `name`, each with its dot, that `bare` lacks. There are none if it differs in any other way."""
    kept, removed = bare.split("."), []
    for segment in reversed(name.split(".")):
        if kept and kept[-1] == segment:
            kept.pop()
        else:
            removed.append(f"{segment}.")
    return [] if kept else removed[::-1]


def refuse_collisions(renamed: dict[str, str], remedy: str = "Rename one of them") -> dict[str, str]:
    """Return `renamed`, unless it gives two tensors one name."""
    taken: dict[str, str] = {}
    for name, new in renamed.items():
        if taken.setdefault(new, name) != name:
            raise TorchrelayError(
                f"{quoted(taken[new])} and {quoted(name)} would both be called {quoted(new)}. {remedy}."
            )
    return renamed


def _without_wrapper_segments(name: str) -> list[str]:
    *parents, leaf = name.split(".")
    return [*(segment for segment in parents if segment not in WRAPPER_SEGMENTS), leaf]
