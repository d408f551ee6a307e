"""Cuts a padding-free batch, whose documents lie end to end in one row, at the boundaries between them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

DOCUMENTS = "torchrelay_documents"  # the keyword that takes the place of all arguments with a value for each token
_BOUNDARIES = "cu_seq_lens_q", "cu_seq_lens_k"


def as_documents(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The same call with a list of documents, if it is of that kind. The check finds a model that looks across them."""
    positions, labels = kwargs.get("position_ids"), kwargs.get("labels")
    if not (isinstance(positions, Tensor) and positions.dim() == 2 and len(positions) == 1):
        return kwargs
    tensors = {name: x for name, x in kwargs.items() if isinstance(x, Tensor) and x.dim() and name not in _BOUNDARIES}
    if "attention_mask" in tensors or any(tensor.shape[:2] != positions.shape for tensor in tensors.values()):
        return kwargs
    starts = _starts(positions)
    if (
        len(starts) < 2
        or kwargs.get("logits_to_keep")
        or (labels is not None and (labels[0, starts[1:]] != -100).any())
    ):
        return kwargs
    lengths = starts.diff(append=starts.new_tensor([positions.numel()])).tolist()
    parts = zip(*(tensor.split(lengths, 1) for tensor in tensors.values()), strict=True)
    documents = [(index == 0, dict(zip(tensors, own, strict=True))) for index, own in enumerate(parts)]
    return {name: value for name, value in kwargs.items() if name not in tensors} | {DOCUMENTS: documents}


def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` with a shard's documents as one row, and with the boundaries of the shard's own tokens."""
    if documents := kwargs.pop(DOCUMENTS, None):
        kwargs |= {name: torch.cat([own[name] for _, own in documents], 1) for name in documents[0][1]}
    given, positions = kwargs.get(_BOUNDARIES[0]), kwargs.get("position_ids")
    if isinstance(given, Tensor) and isinstance(positions, Tensor) and (documents or given[-1] > positions.numel()):
        ends = functional.pad(_starts(positions), (0, 1), value=positions.numel())
        kwargs |= dict.fromkeys(_BOUNDARIES, ends.to(given))
    output = forward(*args, **kwargs)
    if documents and not documents[0][0] and isinstance(output, Mapping):
        # Scores of the next token have no entry for a row's first, which in the whole row has an ignored one.
        for name, value in list(output.items()):
            if isinstance(value, Tensor) and value.shape[:2] == (1, kwargs["position_ids"].numel() - 1):
                output[name] = torch.cat([value.new_zeros(1, 1, *value.shape[2:]), value], 1)  # type: ignore[index]
    return output


def _starts(positions: Tensor) -> Tensor:
    """Where documents begin among the tokens of all rows, by the rule of transformers' masks."""
    return (positions.diff(prepend=positions[:, :1]) != 1).flatten().nonzero()[:, 0]
