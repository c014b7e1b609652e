"""Lazy tensors: where a weight's bytes are and how they are encoded.

They are small, frozen and picklable, so they travel through the scheduler while the bytes don't.
"""

from __future__ import annotations

import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from hloflow.spec import digests, dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.sizes import MIB
from hloflow.storage.fs import files, local
from hloflow.storage.fs.backend import FileInfo

_BOX_BYTES = 64 * MIB

Box = tuple[tuple[int, ...], Array]
"""A part of a tensor with all its axes, after the index of its first element."""


def as_bytes(array: Array) -> memoryview:
    """An array's C-ordered, little-endian bytes; a copy only where it isn't laid out so."""
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def aligned_empty(shape: tuple[int, ...], dtype: str) -> Array:
    """An uninitialised array on a 64-byte boundary, which XLA's CPU client uses with no copy."""
    size = dtypes.byte_size(dtype, shape)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtypes.named(dtype).numpy).reshape(shape)


def spilled(parts: Iterable[memoryview]) -> Array:
    """These bytes, mapped from a nameless file, so that they may be more than memory holds.

    It is written front to back. Scattered writes to a mapping took ten times as long.
    """
    folder = tempfile.gettempdir()
    with files.explained("unpack a weight in TMPDIR,", folder), tempfile.TemporaryFile() as file:
        file.writelines(parts)
        file.flush()
        return local.mapped(file.fileno(), 0, file.tell())


@dataclass(frozen=True)
class LazyTensor(ABC):
    """A weight that hasn't been read. Its class is its encoding, and its fields are the parts.

    A part is a range of a file, or another such tensor, so encodings nest: a cast of a merged
    adapter of three raw tensors. `chunks` decodes any of them.

    Its `repr` is its identity: equal reprs must mean equal bytes, because finished shards are
    recognised by it. So a subclass holds a `FileInfo`, and not a bare path.
    """

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return dtypes.byte_size(self.dtype, self.shape)

    @abstractmethod
    def chunks(self) -> Iterator[memoryview]:
        """Its C-ordered, little-endian bytes, a few MiB of whole elements at a time.

        A chunk is valid only until the next one is asked for.
        """

    def rows(self, start: int, stop: int) -> LazyTensor:
        """`self[start:stop]`. Encodings that can seek override this to skip the rest."""
        return _Rows(self.dtype, (stop - start, *self.shape[1:]), self, start)

    def read_row(self, index: int) -> Array:
        """`self[index:index + 1]`, in memory."""
        return self.rows(index, index + 1).read()

    def read(self) -> Array:
        """The whole tensor, in memory."""
        array = aligned_empty(self.shape, self.dtype)
        rest = as_bytes(array)
        for chunk in self.chunks():
            rest[: len(chunk)] = chunk
            rest = rest[len(chunk) :]
        if len(rest):
            raise ValueError(f"{self!r} gave {len(rest)} bytes too few")
        return array

    def bands(self, height: int) -> Iterator[tuple[int, Array]]:
        """Its rows in one pass, so many at a time, each time with the number of the first.

        A band is valid only until the next one is asked for.
        """
        band = aligned_empty((min(height, self.shape[0]), *self.shape[1:]), self.dtype)
        room, filled, first = as_bytes(band), 0, 0
        for chunk in self.chunks():
            while len(chunk):
                taken = min(len(chunk), len(room) - filled)
                room[filled : filled + taken] = chunk[:taken]
                filled, chunk = filled + taken, chunk[taken:]
                if filled == len(room):
                    yield first, band
                    filled, first = 0, first + height
        if filled:
            yield first, band[: self.shape[0] - first]

    def boxes(self, shape: tuple[int, ...]) -> Iterator[Box]:
        """All of it, reshaped, in the parts that are quickest to read, each until the next."""
        sizes = (dtypes.byte_size(self.dtype, shape[n + 1 :]) for n in range(len(shape)))
        axis, size = next((n, size) for n, size in enumerate(sizes) if size <= _BOX_BYTES)
        height = min(shape[axis], _BOX_BYTES // size)
        while math.prod(shape[:axis]) > 1 and shape[axis] % height:  # None may cross an outer axis.
            height -= 1
        rows = _Reshaped(self.dtype, (math.prod(shape[: axis + 1]), *shape[axis + 1 :]), self)
        for first, band in rows.bands(height):
            corner = np.unravel_index(first * math.prod(shape[axis + 1 :]), shape)
            yield tuple(map(int, corner)), band[(None,) * axis]

    def mapped(self) -> Array:
        """The whole tensor, without taking memory for it."""
        return spilled(self.chunks()).view(dtypes.named(self.dtype).numpy).reshape(self.shape)

    def checksum(self) -> str:
        return digests.checksum(self.chunks())


@dataclass(frozen=True)
class _Rows(LazyTensor):
    whole: LazyTensor
    start: int

    def chunks(self) -> Iterator[memoryview]:
        start = self.start * dtypes.byte_size(self.dtype, self.shape[1:])
        stop, position = start + self.nbytes, 0
        for chunk in self.whole.chunks():
            if position + len(chunk) > start:
                yield chunk[max(start - position, 0) : stop - position]
            position += len(chunk)
            if position >= stop:
                return


@dataclass(frozen=True)
class _Reshaped(LazyTensor):
    source: LazyTensor

    def chunks(self) -> Iterator[memoryview]:
        return self.source.chunks()


@dataclass(frozen=True)
class RawTensor(LazyTensor):
    """Bytes that lie in a file just as they do in memory."""

    file: FileInfo
    offset: int

    def chunks(self) -> Iterator[memoryview]:
        return files.read_chunks(self.file.url, self.offset, self.nbytes)

    def rows(self, start: int, stop: int) -> RawTensor:
        skipped = start * dtypes.byte_size(self.dtype, self.shape[1:])
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=self.offset + skipped)

    def read(self) -> Array:
        array = aligned_empty(self.shape, self.dtype)
        files.read_into(self.file.url, self.offset, as_bytes(array))
        return array


@dataclass(frozen=True)
class InlineTensor(LazyTensor):
    """A small tensor that carries its own bytes, such as a buffer that a model computes."""

    digest: str
    data: bytes = field(repr=False)

    @classmethod
    def of(cls, array: Array) -> InlineTensor:
        data = bytes(as_bytes(array))
        return cls(array.dtype.name, array.shape, digests.digest(data), data)

    def chunks(self) -> Iterator[memoryview]:
        yield memoryview(self.data)


@dataclass(frozen=True)
class HeldTensor(LazyTensor):
    """An array that is already in memory. It has no identity, so it is never streamed."""

    array: Array = field(repr=False)

    @classmethod
    def of(cls, array: Array) -> HeldTensor:
        return cls(array.dtype.name, array.shape, array)

    def chunks(self) -> Iterator[memoryview]:
        data = as_bytes(self.array)
        return (
            data[at : at + files.CHUNK_BYTES] for at in range(0, len(data) or 1, files.CHUNK_BYTES)
        )

    def mapped(self) -> Array:
        return self.array

    def rows(self, start: int, stop: int) -> HeldTensor:
        return self.of(self.array[start:stop])

    def read(self) -> Array:
        return self.array


@dataclass(frozen=True)
class AbsentTensor(LazyTensor):
    """A weight known only by its type, which is enough to plan with."""

    def chunks(self) -> Iterator[memoryview]:
        raise ValueError("a weight that was only planned has no bytes")


@dataclass(frozen=True)
class Elementwise(LazyTensor):
    """Each element is made from the same one of another tensor."""

    source: LazyTensor

    def rows(self, start: int, stop: int) -> Self:
        source = self.source.rows(start, stop)
        return replace(self, shape=source.shape, source=source)
