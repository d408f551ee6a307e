"""Shares out among ranks the verifying of tensors of which each needs only a part."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from torchrelay.checkpoint.dtensor import Box
from torchrelay.checkpoint.ranks import Call, share_out
from torchrelay.formats.core.assembled import TiledTensor
from torchrelay.formats.core.storage import File
from torchrelay.formats.core.tensor import LazyTensor


def parts_under(tensor: LazyTensor, box: Box) -> Iterator[LazyTensor]:
    """The separately checksummed parts of `tensor` that `box` touches."""
    for corner, tile in tensor.tiles if isinstance(tensor, TiledTensor) else [((0,) * len(tensor.shape), tensor)]:
        spans = zip(box.corner, box.shape, corner, tile.shape, strict=False)
        if 0 not in box.shape and all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in spans):
            yield tile


def own_share(call: Call, files: Iterable[File], needed: Iterable[LazyTensor]) -> list[LazyTensor]:
    """Those of `needed` that this rank must verify. It trusts another only if they read the very same files."""
    parts = {repr([(each.source.name, each.start, each.size) for each in part.storages]): part for part in needed}
    inodes = [[s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns] for s in (file.status for file in files)]
    takers, sizes = defaultdict(list), {}
    for rank, (their_inodes, theirs) in enumerate(call.all_gather([inodes, {k: p.nbytes for k, p in parts.items()}])):
        for key, size in theirs.items() if their_inodes == inodes else ():
            takers[key].append(rank)
            sizes[key] = size
    owners = share_out({key: (sizes[key], ranks) for key, ranks in takers.items()})
    return [part for key, part in parts.items() if owners[key] == call.rank]
