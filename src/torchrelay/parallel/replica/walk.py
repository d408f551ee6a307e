"""Walks the autograd graph that one shard has made."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._torch import private


class Walk(NamedTuple):
    leaves: dict[int, Tensor]  # by id
    nodes: set[Any]
    edges: set[str]  # which kinds of node follow each other, however often a loop repeats them
    has_hidden_parts: bool  # Reentrant checkpointing builds some of the graph during backward.
    scales_by_frequency: bool
    zero_factors: int  # They hide what they multiply, until a schedule raises them.

    @property
    def may_use_float16(self) -> bool:
        return self.has_hidden_parts or any(private.computes_in(node, torch.float16) for node in self.nodes)


def walk(outputs: list[Tensor]) -> Walk:
    leaves = {id(output): output for output in outputs if output.requires_grad and output.is_leaf}
    pending: list[Any] = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen, edges = set(pending), set()
    while pending:
        node = pending.pop()
        if (leaf := private.accumulated_leaf(node)) is not None:
            leaves[id(leaf)] = leaf
        for following, _ in node.next_functions:
            edges.add((type(node), type(following)))
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
    zero_factors = sum(map(private.multiplies_by_zero, seen))
    return Walk(
        leaves,
        seen,
        {f"{first.__name__} {second.__name__}" for first, second in edges} | {f"{zero_factors} zero factors"},
        any(map(private.is_reentrant_checkpoint, seen)),
        any(map(private.scales_by_frequency, seen)),
        zero_factors,
    )
