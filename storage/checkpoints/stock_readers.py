"""A checkpoint's tensor as its format's own library reads it, some rows at a time.

A reference compares our reading with this one, so nothing here asks a tensor for its bytes.
"""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import safetensors

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.sizes import MIB
from hloflow.storage.checkpoints.npz import NpzTensor
from hloflow.storage.checkpoints.orbax import OrbaxTensor, key_value_store
from hloflow.storage.fs import files
from hloflow.storage.fs.spans import Span
from hloflow.storage.tensors.lazy import Elementwise, LazyTensor, RawTensor, as_bytes

BLOCK_BYTES = 64 * MIB
"""The most that is read at once, unless one row or one stored chunk is larger."""

_EIGHT_BIT_FLOAT = re.compile(rb'("dtype"\s*:\s*)("F8_\w+")')

Rows = slice | None
"""None is all of a tensor."""


def as_stored(tensor: LazyTensor) -> LazyTensor:
    """The tensor before any change of its element type."""
    return as_stored(tensor.parts[0]) if isinstance(tensor, Elementwise) else tensor


def blocks(tensor: LazyTensor, name: str) -> Iterator[Array]:
    """The consecutive rows of a tensor of `open_checkpoint`, in the type that it was saved in."""
    tensor = as_stored(tensor)
    if isinstance(tensor, OrbaxTensor):
        return _orbax(tensor)
    if isinstance(tensor, NpzTensor):
        return _npz(tensor)
    assert isinstance(tensor, RawTensor)
    return (_safetensors(tensor, name, rows) for rows in _row_ranges(tensor))


@dataclass(frozen=True)
class StockTensor(LazyTensor):
    """A tensor of `open_checkpoint` as `blocks` gives it, rounded to `dtype`."""

    stored: LazyTensor
    name: str

    def chunks(self) -> Iterator[memoryview]:
        element = dtypes.named(self.dtype).numpy
        return (as_bytes(b.astype(element, copy=False)) for b in blocks(self.stored, self.name))

    def read_row(self, index: int) -> Array:
        """One layer of a stack is read our way. The checksum of the whole vouches for that."""
        return self.stored.read_row(index).astype(dtypes.named(self.dtype).numpy, copy=False)


def read(tensor: LazyTensor, name: str) -> Array:
    return joined(blocks(tensor, name), tensor.shape)


def joined(parts: Iterator[Array], shape: tuple[int, ...]) -> Array:
    flat = [part.reshape(-1) for part in parts]
    return (flat[0] if len(flat) == 1 else np.concatenate(flat)).reshape(shape)


def _row_ranges(tensor: LazyTensor, height: int = 1) -> list[Rows]:
    if tensor.nbytes <= BLOCK_BYTES or not tensor.shape:
        return [None]
    count = tensor.shape[0]
    step = max(BLOCK_BYTES // (tensor.nbytes // count * height), 1) * height
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _orbax(tensor: OrbaxTensor) -> Iterator[Array]:
    with key_value_store(tensor.folder, tensor.database) as stored:
        store = tensor.open(stored)
        height = store.chunk_layout.read_chunk.shape[0] if tensor.shape else 1
        for rows in _row_ranges(tensor, height):
            yield np.asarray(store[... if rows is None else rows].read().result())


def _npz(tensor: NpzTensor) -> Iterator[Array]:
    def typed(array: Array) -> Array:
        return array.view(dtypes.named(tensor.dtype).numpy) if array.dtype.kind == "V" else array

    if _row_ranges(tensor) == [None]:
        with tensor.open() as member:
            yield typed(np.lib.format.read_array(member, allow_pickle=False))
        return
    # NumPy reads a part of an array only from a file of its own.
    with files.explained("unpack", tensor.file.url), tempfile.NamedTemporaryFile() as copy:
        with tensor.open() as member, files.explained("unpack", tensor.file.url):
            shutil.copyfileobj(member, copy)
        copy.flush()
        for rows in _row_ranges(tensor):
            yield typed(np.array(np.load(copy.name, mmap_mode="r")[rows], order="C"))


def _safetensors(tensor: RawTensor, name: str, rows: Rows) -> Array:
    element = dtypes.named(tensor.dtype).numpy  # This also teaches NumPy the name bfloat16.
    eight_bit_float = tensor.dtype.startswith("float8")
    if not eight_bit_float and not files.is_remote(tensor.file.url):
        return _from_file(tensor.file.url, name, rows)
    # The library opens only local files, and its NumPy reader lacks the 8-bit floats. It gets a
    # sparse copy that calls those bytes. If we are wrong about where the rows are, it finds zeros.
    whole = Span.whole(tensor.file)
    header = whole.part(0, 8 + int.from_bytes(whole.part(0, 8).read(), "little")).read()
    wanted = tensor if rows is None else tensor.rows(rows.start, rows.stop)
    with files.explained("copy", tensor.file.url), tempfile.NamedTemporaryFile() as copy:
        copy.write(_EIGHT_BIT_FLOAT.sub(lambda m: m[1] + b'"U8"'.ljust(len(m[2])), header))
        copy.seek(wanted.offset)
        copy.write(whole.part(wanted.offset, wanted.nbytes).read())
        copy.truncate(whole.size)
        copy.flush()
        array = _from_file(copy.name, name, rows)
    return array.view(element) if eight_bit_float else array


def _from_file(path: str, name: str, rows: Rows) -> Array:
    with safetensors.safe_open(path, "numpy") as opened:
        array: Array = opened.get_tensor(name) if rows is None else opened.get_slice(name)[rows]
    return array
