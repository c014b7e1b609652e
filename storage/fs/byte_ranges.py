"""A range of a file with random access: what scanners and container formats work on."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo, RemoteReader


@dataclass(frozen=True)
class ByteRange:
    """Some consecutive bytes of a file."""

    file: FileInfo
    offset: int
    size: int

    @classmethod
    def whole(cls, file: FileInfo) -> ByteRange:
        return cls(file, 0, file.size)

    def part(self, start: int, size: int) -> ByteRange:
        return ByteRange(self.file, self.offset + start, size)

    def without_bom(self) -> ByteRange:
        """Less the byte-order mark that some editors put before UTF-8."""
        size = len(codecs.BOM_UTF8)
        marked = self.size >= size and self.part(0, size).read() == codecs.BOM_UTF8
        return self.part(size, self.size - size) if marked else self

    def read(self) -> bytes:
        return files.read_bytes(self.file.url, self.offset, self.size)

    def chunks(self) -> Iterator[memoryview]:
        return files.read_chunks(self.file.url, self.offset, self.size)

    @contextmanager
    def open(self) -> Iterator[RangeReader]:
        with files.explained("read", self.file.url), files.open_read(self.file.url) as stream:
            yield RangeReader(self, stream)


class Window(RemoteReader):
    """A range as a file, for a library that reads an archive.

    Its two ends are fetched only once.
    """

    _END_BYTES = 1 << 12

    def __init__(self, span: ByteRange) -> None:
        super().__init__(span.size)
        self._span = span
        starts = {0, max(span.size - self._END_BYTES, 0)}
        self._ends = {at: self._fetch(at, min(self._END_BYTES, span.size)) for at in starts}

    def _fetch(self, start: int, count: int) -> memoryview:
        buffer = memoryview(bytearray(count))
        files.read_into(self._span.file.url, self._span.offset + start, buffer)
        return buffer

    def readinto(self, buffer: Any) -> int:
        start, count = self._position, max(min(len(buffer), self._size - self._position), 0)
        held = (end[start - at :][:count] for at, end in self._ends.items() if at <= start)
        known = next((part for part in held if len(part) == count), None)
        buffer[:count] = self._fetch(start, count) if known is None else known
        self._position += count
        return count


class RangeReader:
    """Random access to a range. Positions count from its start, and reads stop at its end."""

    def __init__(self, span: ByteRange, stream: io.BufferedReader) -> None:
        self.span = span
        self.size = span.size
        self._stream = stream

    def read(self, start: int, count: int) -> bytes:
        if not 0 <= start < self.size or count <= 0:
            return b""
        self._stream.seek(self.span.offset + start)
        return self._stream.read(min(count, self.size - start))

    def blocks(self, start: int) -> Iterator[bytes]:
        """The rest of the range, in blocks that grow, so that a short search reads little."""
        count = 1 << 12
        while block := self.read(start, count):
            yield block
            start += len(block)
            count = min(count * 4, 1 << 20)

    def find(self, byte: bytes, start: int) -> int | None:
        for block in self.blocks(start):
            if (found := block.find(byte)) >= 0:
                return start + found
            start += len(block)
        return None
