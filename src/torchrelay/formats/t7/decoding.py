"""Reads the primitives of each mode. Records are read from a stream, so that parsing touches no mapped page."""

import io
import mmap
import struct
from typing import Any

import numpy as np

from torchrelay.formats.core import storage as stored
from torchrelay.formats.t7.values import ELEMENTS, NUMBER, STRING, Storage

_INT, _DOUBLE = struct.Struct("<i").unpack, struct.Struct("<d").unpack
_TAG_AND_INT, _DOUBLE_AT = struct.Struct("<ii").unpack_from, struct.Struct("<d").unpack_from
_EXACT = 2.0**53
_DESCRIBED_BYTES = 64 << 10  # A larger storage holds weights or data, and no setting of a layer.
_TEXT_BLOCK = 1 << 20
_LONGEST_NUMBER = 400  # characters


class Malformed(Exception):
    """What is wrong with the record being read. The reader adds the file's name and the offset."""


class Truncated(Malformed):
    pass


def python_number(number: float) -> int | float:
    if number.is_integer() and -_EXACT <= number <= _EXACT and (number or str(number) != "-0.0"):
        return int(number)
    return number


def python_string(text: bytes) -> str | bytes:
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text


class BinaryDecoder:
    """Reads `stream`, and makes storages as views of `memory`, which holds the same bytes as `file`."""

    mode = "binary"

    def __init__(self, file: stored.Bytes, stream: io.BufferedReader, memory: Any, long_size: int) -> None:
        """`memory` holds the file's bytes. With None, the file is only described, and large storages are not read."""
        self.file, self.stream, self.memory, self.long_size = file, stream, memory, long_size
        self._read = stream.read

    def integer(self) -> int:
        return _INT(self._read(4))[0]

    def number(self) -> float:
        return _DOUBLE(self._read(8))[0]

    def scalars(self, limit: int) -> list[Any]:
        """Up to `limit` numbers and strings that come next and are already buffered: a short cut for large tables."""
        data, at = self.stream.peek(), 0
        found: list[Any] = []
        last_start = len(data) - 12
        for _ in range(limit):
            if at > last_start:
                break
            tag, length = _TAG_AND_INT(data, at)
            if tag == NUMBER:
                found.append(python_number(_DOUBLE_AT(data, at + 4)[0]))
                at += 12
            elif tag == STRING and 0 <= length <= last_start - at:
                at += 8 + length
                found.append(python_string(data[at - length : at]))
            else:
                break
        self._read(at)
        return found

    def longs(self, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}{'q' if self.long_size == 8 else 'i'}", self._read(count * self.long_size))

    def text(self) -> bytes:
        length = _INT(self._read(4))[0]
        if not 0 <= length < 4096:  # a short one cannot exhaust memory, and asking for the position is slow
            self.expect(length, "a string")
        data = self._read(length)
        if len(data) < length:
            raise Truncated("the file ends inside a string")
        return data

    def storage(self, element: str, count: int) -> Storage:
        dtype = ELEMENTS[element]
        if element == "Long" and self.long_size == 4:
            self.expect(count * 4, "a storage")
            widened = Storage(count, dtype)
            widened[:] = np.frombuffer(self._read(count * 4), "<i4")
            return widened
        size, start = count * dtype.itemsize, self.stream.tell()
        self.expect(size, "a storage")
        if self.memory is not None:
            mapped = Storage(count, dtype, self.memory, start)
        elif size > _DESCRIBED_BYTES:
            mapped = Storage(count, dtype, mmap.mmap(-1, size))  # zeros, which take no memory
        else:
            mapped = Storage(count, dtype, bytearray(self._read(size)))
        self.stream.seek(start + size)
        mapped._origin = stored.Storage(self.file, start, size)
        return mapped

    def expect(self, size: int, what: str) -> None:
        """Check a declared size before any memory or time is spent on it."""
        if size < 0:
            raise Malformed(f"{what} has a negative length")
        if size > (left := self.file.size - self.stream.tell()):
            raise Truncated(f"{what} needs at least {size:,} bytes, and {left:,} are left")

    def at_end(self) -> bool:
        return self.stream.tell() >= self.file.size


class AsciiDecoder(BinaryDecoder):
    """Every item is one line, except that strings and byte storages are raw and may hold newlines themselves."""

    mode = "ascii"

    def integer(self) -> int:
        return self._parse(int, self._line(_LONGEST_NUMBER))

    def number(self) -> float:
        return self._parse(float, self._line(_LONGEST_NUMBER))

    def scalars(self, limit: int) -> list[Any]:
        return []

    def longs(self, count: int) -> tuple[int, ...]:
        words = self._line(count * _LONGEST_NUMBER).split() if count else []
        if len(words) != count:
            raise Malformed(f"a line has {len(words)} numbers where {count} are expected")
        return tuple(self._parse(int, word) for word in words)

    def text(self) -> bytes:
        length = self.integer()
        self.expect(length, "a string")
        data = self._read(length)
        self._end_raw(length)
        return data

    def storage(self, element: str, count: int) -> Storage:
        dtype = ELEMENTS[element]
        if dtype.itemsize == 1:
            raw = super().storage(element, count)
            self._end_raw(count)
            return raw
        self.expect(2 * count, "a storage")
        result, done, rest = Storage(count, dtype), 0, b""
        while count:
            block = self.stream.readline(_TEXT_BLOCK)
            if not block:
                raise Truncated("the file ends inside a storage")
            last = block.endswith(b"\n")
            text, _, rest = (rest + block + b" " * last).rpartition(b" ")
            words = text.split()
            if done + len(words) > count or (last and done + len(words) < count):
                raise Malformed(f"a storage does not have the {count:,} numbers that it declares")
            try:
                with np.errstate(over="ignore"):
                    result[done : done + len(words)] = list(map(float if dtype.kind == "f" else int, words))
            except (ValueError, OverflowError):
                raise Malformed(f"a {element} storage holds text that is not such a number") from None
            done += len(words)
            if last:
                break
        return result

    def at_end(self) -> bool:
        start = self.stream.tell()
        if not self._read(_LONGEST_NUMBER).strip() and super().at_end():  # an editor may have added blank lines
            return True
        self.stream.seek(start)
        return False

    def _line(self, limit: int) -> bytes:
        line = self.stream.readline(limit)
        if line.endswith(b"\n"):
            return line
        if len(line) < limit:
            raise Truncated("the file ends where a number is expected")
        raise Malformed("a line is too long to be a number")

    def _end_raw(self, length: int) -> None:
        end = self._read(1) if length else b"\n"
        if end == b"\r":  # the file went through a Windows checkout; a raw newline inside a string is caught below
            end = self._read(1)
        if not end:
            raise Truncated("the file ends inside a string")
        if end != b"\n":
            raise Malformed("a string is longer than it declares")

    @staticmethod
    def _parse(kind: Any, word: bytes) -> Any:
        try:
            return kind(word)
        except ValueError:
            raise Malformed(f"{word.strip()[:40]!r} stands where a number is expected") from None
