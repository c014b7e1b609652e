"""A checkpoint's tensor as its format's own library reads it, some rows at a time.

A reference compares our reading with this one, so nothing here asks a tensor for its bytes.
"""

from __future__ import annotations

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import IO

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.sizes import MIB
from hloflow.storage.checkpoints import hdf5
from hloflow.storage.checkpoints.npz import NpzTensor
from hloflow.storage.checkpoints.orbax import OrbaxTensor, key_value_store
from hloflow.storage.checkpoints.stock_safetensors import read_rows
from hloflow.storage.checkpoints.stock_tiles import tiled_rows
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import (
    Box,
    Elementwise,
    HeldTensor,
    LazyTensor,
    RawTensor,
    as_bytes,
)
from hloflow.storage.tensors.restacked import Restacked, in_order
from hloflow.storage.tensors.tiles import TiledTensor

BLOCK_BYTES = 64 * MIB
"""The most that is read at once, unless one row or one stored chunk is larger."""

Rows = slice | None
"""None is all of a tensor."""


def as_stored(tensor: LazyTensor) -> LazyTensor:
    """The tensor before any change of its element type."""
    return as_stored(tensor.source) if isinstance(tensor, Elementwise) else tensor


def blocks(tensor: LazyTensor, name: str) -> Iterator[Array]:
    """The consecutive rows of a tensor of `open_checkpoint`, in the type that it was saved in."""
    tensor = as_stored(tensor)
    if isinstance(tensor, OrbaxTensor):
        return _orbax(tensor)
    if isinstance(tensor, NpzTensor):
        return _numpy(tensor, tensor.file.url, tensor.open)
    if isinstance(tensor, hdf5.Hdf5Tensor):
        return _hdf5(tensor, name)
    if isinstance(tensor, TiledTensor):
        return (tiled_rows(tensor, rows) for rows in _row_ranges(tensor))
    assert isinstance(tensor, RawTensor)
    return (read_rows(tensor, name, rows) for rows in _row_ranges(tensor))


@dataclass(frozen=True)
class StockTensor(LazyTensor):
    """A tensor of `open_checkpoint` as `blocks` gives it, rounded to `dtype`."""

    stored: LazyTensor
    name: str

    def chunks(self) -> Iterator[memoryview]:
        element = dtypes.named(self.dtype).numpy
        return (as_bytes(b.astype(element, copy=False)) for b in blocks(self.stored, self.name))

    def boxes(self, shape: tuple[int, ...]) -> Iterator[Box]:
        stored = as_stored(self.stored)
        if isinstance(stored, OrbaxTensor) and stored.is_wide and shape == stored.shape:
            element = dtypes.named(self.dtype).numpy
            return ((at, own.astype(element, copy=False)) for at, own in _orbax_boxes(stored))
        return super().boxes(shape)

    def rows(self, start: int, stop: int) -> LazyTensor:
        """Layers of a stack are read by our own reader. The whole tensor's checksum covers them."""
        own = self.stored.rows(start, stop).read()
        return HeldTensor.of(own.astype(dtypes.named(self.dtype).numpy, copy=False))


def seeks_rows(tensor: LazyTensor) -> bool:
    """Whether a row can be read without decoding others."""
    stored = as_stored(tensor)
    return (
        stored.chunk[:1] == (1,)
        if isinstance(stored, OrbaxTensor)
        else not isinstance(stored, NpzTensor)
    )


def decoding_bytes(tensor: LazyTensor) -> int:
    """The memory that reading takes beyond a few blocks: a chunk as it is stored, and decoded."""
    while isinstance(tensor, Elementwise | Restacked):
        tensor = tensor.source
    if not isinstance(tensor, OrbaxTensor):
        return 0
    return 2 * tensor.chunk_bytes if tensor.is_wide else 3 * tensor.band_bytes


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


def _orbax_boxes(tensor: OrbaxTensor) -> Iterator[Box]:
    with key_value_store(tensor.folder, tensor.database) as stored:
        store = tensor.open(stored)
        sizes = list(zip(store.chunk_layout.read_chunk.shape, store.shape, strict=True))
        for place in np.ndindex(*(-(-whole // size) for size, whole in sizes)):
            edges = zip(place, sizes, strict=True)
            box = tuple(slice(at * size, min(at * size + size, n)) for at, (size, n) in edges)
            yield from tensor.parts_of(stored, box)


def _orbax(tensor: OrbaxTensor) -> Iterator[Array]:
    if tensor.is_wide and tensor.has_whole_rows:
        yield from (part for _, part in _orbax_boxes(tensor))
        return
    if tensor.is_wide:
        whole = in_order(StockTensor(tensor.dtype, tensor.shape, tensor, tensor.path))
        for band in (rows or slice(0, tensor.shape[0]) for rows in _row_ranges(tensor)):
            yield whole.rows(band.start, band.stop).read()
        return
    with key_value_store(tensor.folder, tensor.database) as stored:
        store = tensor.open(stored)
        height = store.chunk_layout.read_chunk.shape[0] if tensor.shape else 1
        for rows in _row_ranges(tensor, height):
            yield np.asarray(store[... if rows is None else rows].read().result())


def _hdf5(tensor: hdf5.Hdf5Tensor, name: str) -> Iterator[Array]:
    with hdf5.opened(tensor.file) as root:
        for rows in _row_ranges(tensor):
            yield _typed(np.asarray(root[name][rows or ()]), tensor)


def _typed(array: Array, tensor: LazyTensor) -> Array:
    return array.view(dtypes.named(tensor.dtype).numpy) if array.dtype.kind == "V" else array


def npy_blocks(tensor: LazyTensor, url: str) -> Iterator[Array]:
    return _numpy(tensor, url, partial(files.open_read, url))


def _numpy(
    tensor: LazyTensor, url: str, opened: Callable[[], AbstractContextManager[IO[bytes]]]
) -> Iterator[Array]:
    if _row_ranges(tensor) == [None]:
        with opened() as member:
            yield _typed(
                np.lib.format.read_array(io.BytesIO(member.read()), allow_pickle=False), tensor
            )
        return
    # NumPy reads a part of an array only from a file of its own.
    with files.explained("unpack", url), tempfile.NamedTemporaryFile() as copy:
        with opened() as member, files.explained("unpack", url):
            shutil.copyfileobj(member, copy)
        copy.flush()
        for rows in _row_ranges(tensor):
            yield _typed(np.array(np.load(copy.name, mmap_mode="r")[rows], order="C"), tensor)
