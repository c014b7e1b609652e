"""Weights as a zarr v3 group of uncompressed arrays.

Such a chunk is only the elements' bytes, so they are written here directly: zarr-python and
tensorstore need whole chunks copied about, and took three to five times as long as `cp`.
"""

from __future__ import annotations

import itertools
import json
import math
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from hloflow.spec import digests, dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.manifest import FileRecord, Weight
from hloflow.spec.sizes import MIB
from hloflow.storage.bundle.folder import BundleFolder
from hloflow.storage.bundle.store import (
    Region,
    Shard,
    Store,
    TensorStream,
    WrittenShard,
    create_hashed,
)
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import LazyTensor, aligned_empty, as_bytes

ROOT = "weights/weights.zarr"
CHUNK_BYTES = 32 * MIB

_UNSAFE = re.compile(r"[\x00-\x1f\\/%:*?\"<>|]|^\.+$|^__|^zarr\.json$")
_PENDING_FILES = 3
_KEPT_BYTES = 128 * MIB

_Chunks = Iterator[tuple[Sequence[int], Iterable[bytes | memoryview]]]
"""Each chunk's index and bytes. They are valid only until the next chunk is asked for."""


def chunk_shape(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Chunks that are runs of the C-ordered bytes, so they are written as the bytes arrive."""
    chunks = [max(size, 1) for size in shape]
    for axis, size in enumerate(chunks):
        most = CHUNK_BYTES // (itemsize * math.prod(chunks[axis + 1 :]))
        if most:
            # zarr pads the last chunk to full size, so prefer a count that divides the axis.
            fewest = math.ceil(size / most)
            count = next((n for n in range(fewest, 2 * fewest) if size % n == 0), fewest)
            chunks[axis] = math.ceil(size / count)
            break
        chunks[axis] = 1
    return tuple(chunks)


def split_chunk_shape(shape: Sequence[int], itemsize: int, split: Sequence[int]) -> tuple[int, ...]:
    """Chunks that each lie within one device's part, and whose bands stay within CHUNK_BYTES."""
    parts = [max(size // count, 1) for size, count in zip(shape, split, strict=True)]
    return tuple(
        next(size for size in range(min(most, part), 0, -1) if part % size == 0)
        for most, part in zip(chunk_shape(shape, itemsize), parts, strict=True)
    )


def _band(chunks: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """The smallest box of whole chunks that is a run of the C-ordered bytes."""
    axis = next((axis for axis, size in enumerate(chunks) if size > 1), len(chunks))
    return (*chunks[: axis + 1], *(max(size, 1) for size in shape[axis + 1 :]))


def _array_path(name: str, names: Collection[str]) -> str:
    """The name itself wherever zarr and file systems allow it; a slash makes a subgroup."""
    parts = name.split("/")
    inside_array = any("/".join(parts[:count]) in names for count in range(1, len(parts)))
    fits = all(0 < len(part.encode()) <= 200 and not _UNSAFE.search(part) for part in parts)
    if fits and not inside_array and len(name) <= 600:
        return f"{ROOT}/{name}"
    readable = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:100]
    return f"{ROOT}/{readable}%{digests.digest(name.encode())[:16]}"


def _json(document: object) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def _array_metadata(tensor: LazyTensor, chunks: Sequence[int]) -> bytes:
    dtype = dtypes.named(tensor.dtype)
    zero: object = {"bool": False, "complex": [0.0, 0.0], "float": 0.0}.get(dtype.kind, 0)
    return _json(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": tensor.shape,
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": "NaN" if dtype.name == "float8_e8m0fnu" else zero,  # It has no zero.
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
            "attributes": {},
        }
    )


def _grid(region: Region, chunks: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The chunks that a region touches, in C order."""
    spans = zip(region, chunks, strict=True)
    return itertools.product(
        *(range(s.start // c, math.ceil(s.stop / c)) if s else range(0) for s, c in spans)
    )


def _all_chunks(shape: Sequence[int], chunks: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return _grid([range(size) for size in shape], chunks)


def _chunk_path(array: str, index: Sequence[int]) -> str:
    return f"{array}/{'.'.join(map(str, ('c', *index)))}"


def _extent(index: Sequence[int], chunks: Sequence[int], shape: Sequence[int]) -> list[range]:
    return [range(i * c, min((i + 1) * c, n)) for i, c, n in zip(index, chunks, shape, strict=True)]


class _Cursor:
    """Hands out a stream in runs of a chosen length, without copying."""

    def __init__(self, stream: Iterable[memoryview]) -> None:
        self._chunks, self._rest = iter(stream), memoryview(b"")

    def take(self, count: int) -> Iterator[memoryview]:
        while count:
            if not len(self._rest):
                self._rest = next(self._chunks)
            piece, self._rest = self._rest[:count], self._rest[count:]
            count -= len(piece)
            yield piece

    def finish(self) -> None:
        for _ in self._chunks:
            pass


class _Files:
    """Writes files in turn, while earlier ones are closed, or uploaded, in the background."""

    def __init__(self, root: str, closer: ThreadPoolExecutor) -> None:
        self._root, self._closer = root, closer
        self._closing: deque[tuple[str, Future[None]]] = deque()
        self._cached: deque[str] = deque()
        self._cached_bytes = 0
        self.records: dict[str, FileRecord] = {}

    def write(self, path: str, pieces: Iterable[bytes | memoryview]) -> None:
        with ExitStack() as stack:
            writer = stack.enter_context(create_hashed(files.join(self._root, path), durable=False))
            for piece in pieces:
                writer.write(piece)
            self.records[path] = writer.record
            self._closing.append((path, self._closer.submit(stack.pop_all().close)))
        self.wait(_PENDING_FILES)

    def wait(self, leaving: int = 0) -> None:
        while len(self._closing) > leaving:
            path, closing = self._closing.popleft()
            closing.result()
            self._release_before(path)

    def _release_before(self, newest: str) -> None:
        """Only the latest files stay in memory, as only the end of one long file does."""
        self._cached.append(newest)
        self._cached_bytes += self.records[newest].size
        while self._cached_bytes > _KEPT_BYTES:
            oldest = self._cached.popleft()
            self._cached_bytes -= self.records[oldest].size
            files.release(files.join(self._root, oldest))


class ZarrStore(Store):
    def lay_out(self, groups: Sequence[Mapping[str, LazyTensor]]) -> list[Shard]:
        names = {name for group in groups for name in group}
        shards = []
        for number, group in enumerate(groups, 1):
            paths = {name: _array_path(name, names) for name in group}
            shards.append(Shard(f"zarr shard {number} of {len(groups)}", group, paths))
        return shards

    def write(self, root: str, shard: Shard, advance: Callable[[int], None]) -> WrittenShard:
        weights = {}
        with ThreadPoolExecutor(_PENDING_FILES) as closer:
            output = _Files(root, closer)
            for name, tensor in shard.tensors.items():
                path, split = shard.paths[name], shard.splits.get(name)
                weights[name] = _write_array(output, path, TensorStream(tensor, advance), split)
            output.wait()
        files.sync([files.join(root, path) for path in output.records])
        return WrittenShard(weights=weights, files=output.records)

    def index(self, weights: Mapping[str, Weight]) -> dict[str, bytes]:
        groups = {ROOT}
        for weight in weights.values():
            parts = weight.path.split("/")
            groups.update("/".join(parts[:count]) for count in range(3, len(parts)))
        metadata = _json({"zarr_format": 3, "node_type": "group", "attributes": {}})
        return {f"{group}/zarr.json": metadata for group in sorted(groups)}

    def chunks(self, bundle: BundleFolder, weight: Weight) -> Iterator[memoryview]:
        band = _band(weight.chunks or (), weight.shape)
        for index in _all_chunks(weight.shape, band):
            yield as_bytes(self.read(bundle, weight, _extent(index, band, weight.shape)))

    def read(self, bundle: BundleFolder, weight: Weight, region: Region) -> Array:
        chunks = weight.chunks or ()
        result = aligned_empty(tuple(map(len, region)), weight.dtype)
        for index in _grid(region, chunks):
            # zarr reads a missing chunk as zeros; the bundle checks each against its digest.
            path, extent = _chunk_path(weight.path, index), _extent(index, chunks, weight.shape)
            target = result[_overlap(extent, region)]
            if target.shape == chunks and target.flags.c_contiguous:
                bundle.read_into(path, as_bytes(target))
            else:
                chunk = aligned_empty(chunks, weight.dtype)
                bundle.read_into(path, as_bytes(chunk))
                target[...] = chunk[_overlap(region, extent)]
        return result

    def checked_by_reading(self, bundle: BundleFolder) -> set[str]:
        return {
            _chunk_path(weight.path, index)
            for weight in bundle.manifest.weights.values()
            for index in _all_chunks(weight.shape, weight.chunks or ())
        }


def _overlap(other: Region, own: Region) -> tuple[Any, ...]:
    """The part of `own` that `other` covers, as an index into `own` that always gives a view."""
    pairs = zip(other, own, strict=True)
    return (
        *(slice(max(a.start - b.start, 0), min(a.stop, b.stop) - b.start) for a, b in pairs),
        ...,
    )


def _runs(tensor: LazyTensor, chunks: Sequence[int], cursor: _Cursor) -> _Chunks:
    for index in _all_chunks(tensor.shape, chunks):
        size = dtypes.byte_size(tensor.dtype, [*map(len, _extent(index, chunks, tensor.shape))])
        padding = bytes(dtypes.byte_size(tensor.dtype, chunks) - size)
        yield index, itertools.chain(cursor.take(size), [padding])


def _tiles(tensor: LazyTensor, chunks: Sequence[int], cursor: _Cursor) -> _Chunks:
    """Chunks that cut across rows: one band is held at a time. They divide the tensor evenly."""
    band = aligned_empty(_band(chunks, tensor.shape), tensor.dtype)
    for position in _all_chunks(tensor.shape, band.shape):
        rest = as_bytes(band)
        for piece in cursor.take(band.nbytes):
            rest[: len(piece)], rest = piece, rest[len(piece) :]
        held = _extent(position, band.shape, tensor.shape)
        for index in _grid(held, chunks):
            yield index, [as_bytes(band[_overlap(_extent(index, chunks, tensor.shape), held)])]


def _write_array(
    output: _Files, path: str, stream: TensorStream, split: Sequence[int] | None
) -> Weight:
    tensor, cursor = stream.tensor, _Cursor(stream)
    shape, itemsize = tensor.shape, dtypes.named(tensor.dtype).itemsize
    chunks = split_chunk_shape(shape, itemsize, split) if split else chunk_shape(shape, itemsize)
    cut = _runs if _band(chunks, shape) == chunks else _tiles
    for index, pieces in cut(tensor, chunks, cursor):
        output.write(_chunk_path(path, index), pieces)
    cursor.finish()
    output.write(f"{path}/zarr.json", [_array_metadata(tensor, chunks)])
    return Weight(
        dtype=tensor.dtype, shape=shape, checksum=stream.checksum, path=path, chunks=chunks
    )
