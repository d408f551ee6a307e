"""Shares out among ranks the verifying of tensors of which each needs only a part."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import xxhash

from torchrelay._fs.ranges import Span
from torchrelay.checkpoint.dtensor import Box
from torchrelay.checkpoint.ranks import Call, share_out
from torchrelay.formats.core.assembled import TiledTensor
from torchrelay.formats.core.storage import File
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.native.checksums import CheckedTensor


class Job(NamedTuple):
    size: int  # in bytes
    run: Callable[[], object]
    spans: Sequence[Span] = ()  # what it reads, if that is in a store


def spans_of(tensor: LazyTensor) -> list[Span]:
    return [span for storage in tensor.storages for span in storage.spans(0, storage.size)]


def parts_under(tensor: LazyTensor, box: Box) -> Iterator[LazyTensor]:
    """The separately checksummed parts of `tensor` that `box` touches."""
    for corner, tile in tensor.tiles if isinstance(tensor, TiledTensor) else [((0,) * len(tensor.shape), tensor)]:
        spans = zip(box.corner, box.shape, corner, tile.shape, strict=False)
        if 0 not in box.shape and all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in spans):
            yield tile


def own_share(call: Call, files: Iterable[File], needed: Iterable[LazyTensor]) -> list[Job]:
    """What this rank must verify of `needed`. It trusts another only if they read the very same files."""
    parts = {repr([(each.source.name, each.start, each.size) for each in part.storages]): part for part in needed}
    inodes = xxhash.xxh3_64_hexdigest(repr([file.stamp for file in files]).encode())
    takers, extents = defaultdict(list), {}
    ours = {key: [part.nbytes, _whole_blocks(part)] for key, part in parts.items()}
    for rank, (their_inodes, theirs) in enumerate(call.all_gather([inodes, ours])):
        for key, extent in theirs.items() if their_inodes == inodes else ():
            takers[key].append(rank)
            extents[key] = extent
    # A tensor with a block for each of its takers is cut evenly, or one rank might read a whole embedding.
    owners = share_out(
        {key: (size, takers[key]) for key, (size, blocks) in extents.items() if blocks < len(takers[key])}
    )
    return [
        Job(part.nbytes, part.verify, spans_of(part)) if key in owners else _run_of_blocks(part, takers[key], call.rank)
        for key, part in parts.items()
        if owners.get(key, call.rank) == call.rank
    ]


def _whole_blocks(tensor: LazyTensor) -> int:
    return tensor.nbytes // tensor.block_bytes if isinstance(tensor, CheckedTensor) and tensor.block_bytes else 0


def _run_of_blocks(tensor: LazyTensor, takers: list[int], rank: int) -> Job:
    assert isinstance(tensor, CheckedTensor)
    edges = [_whole_blocks(tensor) * turn // len(takers) * tensor.block_bytes for turn in range(len(takers))]
    start, stop = [*edges, tensor.nbytes][takers.index(rank) :][:2]
    return Job(stop - start, partial(tensor.verify_run, start, stop - start), tensor.spans_under(start, stop - start))
