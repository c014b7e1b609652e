"""The arrays of an Orbax checkpoint, read lazily through tensorstore. Orbax itself isn't needed."""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import posixpath
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hloflow.spec import digests, dtypes
from hloflow.spec.errors import InputError, missing_extra, some
from hloflow.spec.sizes import MIB
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.fs.relay import relayed
from hloflow.storage.tensors.lazy import Box, HeldTensor, LazyTensor, as_bytes
from hloflow.storage.tensors.restacked import in_order

_TREE = "_METADATA"
_DATABASE = "manifest.ocdbt"
_ARRAY_FILES = {".zarray": "zarr", "zarr.json": "zarr3"}
_USUAL_ITEMS = ("params", "default", "state", "pytree", "items")
_BLOCK_BYTES = 32 * MIB
_LARGE_CHUNK_BYTES = 512 * MIB
_UNFINISHED = ".orbax-checkpoint-tmp"

BAND_BYTES = 128 * MIB
"""If the chunks that lie side by side take more than this, they are read one at a time."""


def _damaged(folder: str, cause: str) -> InputError:
    return InputError(
        f"the Orbax checkpoint {folder} can't be read: {cause}",
        "It is incomplete or damaged. Copy or save it again.",
    )


@contextmanager
def key_value_store(folder: str, database: bool) -> Iterator[Any]:
    try:
        import tensorstore
    except ImportError:
        raise missing_extra("orbax", "Reading an Orbax checkpoint") from None
    remote = files.is_remote(folder)
    with relayed(folder) if remote else nullcontext(folder) as place:
        base = f"{place}/" if remote else {"driver": "file", "path": f"{place}/"}
        try:
            spec = {"driver": "ocdbt", "base": base} if database else base
            yield tensorstore.KvStore.open(spec).result()
        except ValueError as error:
            cause = str(error).partition(" [")[0].replace(place, folder)
            raise _damaged(folder, cause[:300]) from None


@contextmanager
def _in_turn(chunk_bytes: int) -> Iterator[None]:
    """A machine's processes take turns at large chunks, since decoding takes twice their size."""
    with ExitStack() as stack:
        if chunk_bytes > _LARGE_CHUNK_BYTES:
            path = os.path.join(tempfile.gettempdir(), f"hloflow-{os.getuid()}-chunks.lock")
            with suppress(OSError):  # Without the lock it only takes more memory.
                lock = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _omits_zeros(folder: str) -> bool:
    """Whether it is from before Orbax stored the chunks that hold only the fill value."""
    try:
        tree = json.loads(files.read_bytes(files.join(folder, _TREE)))
        return not tree.get("store_array_data_equal_to_fill_value")
    except (ValueError, AttributeError, RecursionError):
        raise _damaged(folder, f"its {_TREE} isn't a JSON object") from None


@dataclass(frozen=True)
class OrbaxTensor(LazyTensor):
    """Consecutive rows of one array."""

    folder: str
    version: str
    """A digest of the folder's listing, which changes when the checkpoint does."""
    database: bool
    driver: str
    path: str
    first_row: int = 0
    sparse: bool = field(default=False, repr=False)
    """Whether an absent chunk is zeros, and not a loss."""
    chunk: tuple[int, ...] = field(default=(), repr=False)
    """The shape of a stored chunk, which is decoded whole whatever part is asked for."""

    @property
    def chunk_bytes(self) -> int:
        return dtypes.byte_size(self.dtype, self.chunk)

    @property
    def band_bytes(self) -> int:
        return dtypes.byte_size(self.dtype, (*self.chunk[:1], *self.shape[1:]))

    @property
    def is_wide(self) -> bool:
        """Whether its chunks are read one at a time."""
        return self.band_bytes > BAND_BYTES

    @property
    def has_whole_rows(self) -> bool:
        """Whether its chunks, one after another, are its bytes in order."""
        return self.chunk[1:] == self.shape[1:]

    def rows(self, start: int, stop: int) -> OrbaxTensor:
        shape = (stop - start, *self.shape[1:])
        return replace(self, shape=shape, first_row=self.first_row + start)

    def open(self, stored: Any, cache_bytes: int = 0) -> Any:
        import tensorstore

        spec = {"driver": self.driver, "fill_missing_data_reads": self.sparse}
        spec["recheck_cached_data"] = False
        context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
        kvstore = stored / f"{self.path}/"
        return tensorstore.open(spec, kvstore=kvstore, context=context, read=True).result()

    def parts_of(self, stored: Any, box: tuple[slice, ...]) -> Iterator[Box]:
        """A box within one chunk, which tensorstore keeps decoded while it is copied in parts."""
        with _in_turn(self.chunk_bytes):
            whole = self.open(stored, 2 * self.chunk_bytes)[box]
            axis = next((n for n, size in enumerate(whole.shape) if size > 1), 0)
            step = max(
                _BLOCK_BYTES * whole.shape[axis] // dtypes.byte_size(self.dtype, whole.shape), 1
            )
            for start in range(box[axis].start, box[axis].stop, step):
                part = whole[(*box[:axis], slice(start, min(start + step, box[axis].stop)))]
                yield part.origin, part.read().result()
            del whole, part

    def boxes(self, shape: tuple[int, ...]) -> Iterator[Box]:
        if shape != self.shape or not self.is_wide:
            yield from super().boxes(shape)
            return
        origin = (self.first_row, *[0] * (len(shape) - 1))
        sides = [
            [
                slice(max(at, low), min(at + size, low + n))
                for at in range(low - low % size, low + n, size)
            ]
            for low, n, size in zip(origin, self.shape, self.chunk, strict=True)
        ]
        with key_value_store(self.folder, self.database) as stored:
            for box in itertools.product(*sides):
                for (row, *rest), values in self.parts_of(stored, box):
                    yield (row - self.first_row, *rest), values

    def chunks(self) -> Iterator[memoryview]:
        if not self.nbytes:
            return
        if self.is_wide:
            parts = (HeldTensor.of(part) for _, part in self.boxes(self.shape))
            for tensor in parts if self.has_whole_rows else [in_order(self)]:
                yield from tensor.chunks()
            return
        with key_value_store(self.folder, self.database) as stored:
            store = self.open(stored)
            if not self.shape:
                yield as_bytes(np.asarray(store.read().result()))
                return
            step = max(_BLOCK_BYTES // self.band_bytes, 1) * self.chunk[0]
            start, stop = self.first_row, self.first_row + self.shape[0]
            while start < stop:
                end = min(start - start % step + step, stop)
                block = as_bytes(store[start:end].read().result())
                for offset in range(0, len(block), files.CHUNK_BYTES):
                    yield block[offset : offset + files.CHUNK_BYTES]
                start = end


def find_tree(url: str, listed: Mapping[str, FileInfo]) -> str | None:
    """The folder of the arrays: `url` itself, or its one item, or its one step's."""
    marks = (posixpath.split(name) for name in listed if _UNFINISHED not in name)
    folders = sorted({folder for folder, name in marks if name == _TREE})
    if "" in folders:
        return url
    if len(folders) > 1 and len({posixpath.dirname(folder) for folder in folders}) == 1:
        folders = [f for f in folders if posixpath.basename(f) in _USUAL_ITEMS] or folders
    if len(folders) > 1:
        raise InputError(
            f"{url} holds several Orbax checkpoints: {some(folders)}",
            f"Name the one to read, as in --checkpoint {files.join(url, folders[-1])}",
        )
    return files.join(url, folders[0]) if folders else None


def read_orbax(folder: str) -> dict[str, LazyTensor]:
    """The arrays under the names that Orbax stores them by: their paths, joined with dots."""
    listed = files.list_files(folder)
    version = digests.digest_of([(name, info.size, info.version) for name, info in listed.items()])
    database = _DATABASE in listed
    tensors: dict[str, LazyTensor] = {}
    omits_zeros = _omits_zeros(folder)
    with key_value_store(folder, database) as stored:
        keys = sorted(key.decode() for key in stored.list().result()) if database else list(listed)
        for path, name in map(posixpath.split, keys):
            if name not in _ARRAY_FILES:
                continue
            driver = _ARRAY_FILES[name]
            sparse = omits_zeros and driver == "zarr3"  # In zarr 2, Orbax sets no fill value.
            untyped = OrbaxTensor("", (), folder, version, database, driver, path, sparse=sparse)
            store = untyped.open(stored)
            if (dtype := store.dtype.name) in dtypes.BY_NAME:
                shape, chunk = tuple(store.shape), tuple(store.chunk_layout.read_chunk.shape or ())
                tensors[path] = replace(untyped, dtype=dtype, shape=shape, chunk=chunk)
    if not tensors:
        raise InputError(
            f"the Orbax checkpoint {folder} holds no arrays",
            "It is incomplete. Copy all of the folder, or save it again.",
        )
    return tensors
