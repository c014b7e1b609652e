"""The arrays of an npz file, in bounded memory however they are laid out."""

from __future__ import annotations

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from tokenize import TokenError
from typing import IO

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError
from hloflow.spec.sizes import MIB
from hloflow.storage.checkpoints.torch import StridedTensor
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.tensors.lazy import LazyTensor, RawTensor, as_bytes

TRANSPOSE_BYTES = 128 * MIB
"""How much of a Fortran-ordered array is gathered in one pass over it."""

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, struct.error)


@contextmanager
def _archive(file: FileInfo) -> Iterator[zipfile.ZipFile]:
    try:
        with files.explained("read", file.url), files.open_read(file.url) as stream:
            yield zipfile.ZipFile(stream)
    except _DAMAGE as error:
        raise InputError(
            f"{file.url} is a truncated or damaged npz file: {error}", "Download or save it again."
        ) from None


@dataclass(frozen=True)
class NpzTensor(LazyTensor):
    """Consecutive rows of one member."""

    file: FileInfo
    member: str
    header_bytes: int
    big_endian: bool
    fortran_shape: tuple[int, ...] | None
    """The whole array's shape, if its first axis is the one that changes fastest in the file."""
    raw_offset: int | None
    """Where the member starts in the file, if it isn't compressed."""
    first_row: int = 0

    def rows(self, start: int, stop: int) -> NpzTensor:
        shape = (stop - start, *self.shape[1:])
        return replace(self, shape=shape, first_row=self.first_row + start)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The whole member, as NumPy saved it."""
        with _archive(self.file) as archive, archive.open(self.member) as stream:
            yield stream

    def chunks(self) -> Iterator[memoryview]:
        element = dtypes.named(self.dtype).numpy
        row = math.prod(self.shape[1:])
        if self.fortran_shape:
            parts = self._transposed(self.fortran_shape)
        else:
            parts = self._elements(self.first_row * row, math.prod(self.shape))
        for part in parts:
            yield as_bytes(part.view(element).byteswap() if self.big_endian else part)

    def _elements(self, first: int, count: int) -> Iterator[Array]:
        element = dtypes.named(self.dtype).numpy
        start, size = self.header_bytes + first * element.itemsize, count * element.itemsize
        # Only the zip reader checks a member's CRC, and only when it reads all of it.
        if self.raw_offset is not None and (first or self.fortran_shape):
            for chunk in files.read_chunks(self.file.url, self.raw_offset + start, size):
                yield np.frombuffer(chunk, element)
            return
        with self.open() as stream:
            if first:
                stream.seek(start)
            else:
                stream.read(start)  # From Python 3.12, a seek turns the check off.
            for done in range(0, size, files.CHUNK_BYTES):
                wanted = min(files.CHUNK_BYTES, size - done)
                if len(data := stream.read(wanted)) < wanted:
                    raise EOFError(f"{self.member} ends early")
                yield np.frombuffer(data, element)

    def _transposed(self, whole: tuple[int, ...]) -> Iterator[Array]:
        """Each pass reads the member through and keeps what falls in the next rows."""
        element = dtypes.named(self.dtype).numpy
        row, height = math.prod(whole[1:]), whole[0]
        step = max(TRANSPOSE_BYTES // (row * element.itemsize), 1)
        stop = self.first_row + self.shape[0]
        for top in range(self.first_row, stop, step):
            count = min(step, stop - top)
            kept = np.empty((row, count), element)
            column, rest = 0, np.empty(0, element)
            for part in self._elements(0, row * height):
                rest = np.concatenate([rest, part])
                columns = len(rest) // height
                block = rest[: columns * height].reshape(columns, height)
                kept[column : column + columns] = block[:, top : top + count]
                column, rest = column + columns, rest[columns * height :]
            rows = kept.reshape(*whole[:0:-1], count).T
            few = max(files.CHUNK_BYTES // (row * element.itemsize), 1)
            for start in range(0, count, few):
                yield np.ascontiguousarray(rows[start : start + few])


def read_npz(file: FileInfo) -> dict[str, LazyTensor]:
    with _archive(file) as archive:
        members = [info for info in archive.infolist() if not info.is_dir()]
        if not members or not all(info.filename.endswith(".npy") for info in members):
            raise InputError(
                f"{file.url} is a zip archive, but not of NumPy arrays",
                "--checkpoint takes safetensors, npz or Orbax. Save a PyTorch file as safetensors.",
            )
        return {
            each.filename.removesuffix(".npy"): _member(file, archive, each) for each in members
        }


def _member(file: FileInfo, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> NpzTensor:
    name = info.filename.removesuffix(".npy")
    try:
        with archive.open(info) as stream:
            shape, fortran, element = _header(stream)
            header_bytes = stream.tell()
    except (ValueError, RuntimeError, TokenError) as error:
        raise zipfile.BadZipFile(f"{name}: {error}") from None
    # NumPy saves ml_dtypes' types as bare bytes, and of those only bfloat16 takes two.
    dtype = "bfloat16" if element == np.dtype("V2") else element.name
    if dtype not in dtypes.BY_NAME:
        raise InputError(
            f"{name} in {file.url} has the type {element}, which isn't a number's",
            "Save each weight as its own numeric array, or use safetensors. No pickle is loaded.",
        )
    if info.file_size != header_bytes + dtypes.byte_size(dtype, shape):
        raise zipfile.BadZipFile(f"{name} hasn't the length that its shape needs")
    raw_offset = None
    if info.compress_type == zipfile.ZIP_STORED:
        lengths = struct.unpack("<HH", files.read_bytes(file.url, info.header_offset + 26, 4))
        raw_offset = info.header_offset + 30 + sum(lengths)
    transposed = shape if fortran and len(shape) > 1 and 0 not in shape else None
    big_endian = element.byteorder == ">"
    return NpzTensor(
        dtype, shape, file, info.filename, header_bytes, big_endian, transposed, raw_offset
    )


def read_npy(file: FileInfo) -> LazyTensor:
    """One array in a file of its own, as `numpy.save` writes it."""
    try:
        with files.explained("read", file.url), files.open_read(file.url) as stream:
            (shape, fortran, element), start = _header(stream), stream.tell()
        dtype = dtypes.named("bfloat16" if element == np.dtype("V2") else element.name).name
        if file.size != start + dtypes.byte_size(dtype, shape) or element.byteorder == ">":
            raise ValueError("its length or byte order isn't what its header needs")
    except (ValueError, RuntimeError, TokenError, EOFError) as error:
        raise InputError(
            f"{file.url} is truncated, damaged or not a NumPy array: {error}", "Save it again."
        ) from None
    if not fortran or 0 in shape:
        return RawTensor(dtype, shape, file, start)
    strides = tuple(math.prod(shape[:axis]) for axis in range(len(shape)))
    return StridedTensor(dtype, shape, RawTensor(dtype, (math.prod(shape),), file, start), strides)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)
