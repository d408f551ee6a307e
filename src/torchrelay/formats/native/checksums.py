"""A tensor's checksums: one of all its bytes, and one for each block, so that a rank can verify its shard alone."""

from collections.abc import Iterable, Mapping
from typing import Any

import xxhash

from torchrelay._fs.ranges import Span
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.storage import CHUNK_BYTES, Checksum, Storage, damaged
from torchrelay.formats.core.tensor import Shape, StridedTensor

Checksums = dict[str, str | int]  # their fields in a tensor's entry of the manifest

_DIGITS = 16
_LEAST_BLOCK_BYTES = 256 << 10
_MOST_BLOCKS = 1 << 16  # in one file, which keeps them to a megabyte of its header


def block_bytes(file_bytes: int) -> int:
    return max(_LEAST_BLOCK_BYTES, 1 << (file_bytes // _MOST_BLOCKS).bit_length())


def placeholder(size: int, block: int) -> Checksums:
    """As long in the header as the real ones will be."""
    return _fields("0" * _DIGITS, ["0" * _DIGITS] * -(-size // block), block)


def of_chunks(chunks: Iterable[memoryview], block: int) -> Checksums:
    whole, done = xxhash.xxh3_64(), 0
    blocks: list[xxhash.xxh3_64] = []
    for chunk in chunks:
        while chunk:
            if done and not done % block:
                blocks = [whole.copy()] if done == block else blocks  # The first block is the whole so far.
                blocks.append(xxhash.xxh3_64())
            part, chunk = chunk[: block - done % block], chunk[block - done % block :]
            whole.update(part)
            if done >= block:
                blocks[-1].update(part)
            done += len(part)
    return _fields(whole.hexdigest(), [each.hexdigest() for each in blocks], block)


def _fields(whole: str, blocks: list[str], block: int) -> Checksums:
    if len(blocks) < 2:
        return {"checksum": whole}
    return {"checksum": whole, "block_bytes": block, "block_checksums": "".join(blocks)}


class CheckedTensor(StridedTensor):
    """A tensor of a checkpoint. `block_bytes` is 0 if it has only the checksum of the whole."""

    __slots__ = ("_block_checksums", "block_bytes")

    def __init__(self, storage: Storage, dtype: DType, shape: Shape, entry: Mapping[str, Any]) -> None:
        super().__init__(storage, dtype, shape)
        storage.checksum = Checksum(xxhash.xxh3_64, int(entry["checksum"], 16))
        self.block_bytes: int = entry.get("block_bytes", 0)
        self._block_checksums: str = entry.get("block_checksums", "")
        count = self.block_bytes and -(-storage.size // self.block_bytes)
        if type(self.block_bytes) is not int or len(self._block_checksums) != _DIGITS * count:
            raise ValueError("a tensor has the wrong number of block checksums")

    def spans_under(self, start: int, size: int) -> list[Span]:
        """What `verify_run` reads, if it is in a store."""
        first, stop = start - start % self.block_bytes, start + size + -(start + size) % self.block_bytes
        return self.storage.spans(first, min(stop, self.storage.size) - first)

    def verify_run(self, start: int, size: int, into: memoryview | None = None) -> None:
        """Verify the blocks that hold `size` bytes from `start` on. With `into`, keep those bytes there."""
        block, stop = self.block_bytes, start + size
        scratch = memoryview(bytearray(min(block, CHUNK_BYTES)))
        for index in range(start // block, -(-stop // block)):
            hasher = xxhash.xxh3_64()
            position, end = index * block, min((index + 1) * block, self.storage.size)
            while position < end:
                count = min(edge for edge in (start, stop, end, position + len(scratch)) if edge > position) - position
                chunk = into[position - start :] if into and start <= position < stop else scratch
                self.storage.read_into(chunk[:count], position)
                hasher.update(chunk[:count])
                position += count
            if hasher.hexdigest() != self._block_checksums[index * _DIGITS : (index + 1) * _DIGITS]:
                raise damaged(self.storage.name, f"checksum mismatch in {self.storage.label}, so the data is corrupt")
