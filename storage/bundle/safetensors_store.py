"""Weights as safetensors shards with an index, as Hugging Face checkpoints have them."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import xxhash

from hloflow.spec import digests, dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.manifest import Weight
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
from hloflow.storage.formats.safetensors_format import encode_header
from hloflow.storage.fs import files, local
from hloflow.storage.tensors.lazy import AbsentTensor, LazyTensor, aligned_empty

BLOCK_BYTES = MIB
"""A part of a tensor is checked by the blocks of this size that hold it. Part of the format."""

WORTH_RECORDING_BYTES = 32 * MIB
"""A smaller tensor has no stored checksums of blocks, since reading it whole is quick."""

_CHARACTERS = 16
_PIECE_BYTES = 32 * MIB


class _BlockChecksums:
    """Takes them from a tensor's bytes as they pass."""

    def __init__(self) -> None:
        self._done: list[str] = []
        self._state, self._filled = xxhash.xxh3_64(), 0

    def passing(self, chunks: Iterable[memoryview]) -> Iterator[memoryview]:
        for chunk in chunks:
            rest = chunk
            while len(rest):
                piece, rest = rest[: BLOCK_BYTES - self._filled], rest[BLOCK_BYTES - self._filled :]
                self._state.update(piece)
                self._filled = (self._filled + len(piece)) % BLOCK_BYTES
                if not self._filled:
                    self._done.append(self._state.hexdigest())
                    self._state.reset()
            yield chunk

    @property
    def text(self) -> str:
        """Each block's XXH3-64 in hex, one after another."""
        return "".join(self._done) + (self._state.hexdigest() if self._filled else "")


def _alignment(tensor: LazyTensor) -> int:
    """The largest power of two, up to 64, that divides its size."""
    return min(tensor.nbytes & -tensor.nbytes or 64, 64)


class SafetensorsStore(Store):
    def lay_out(self, groups: Sequence[Mapping[str, LazyTensor]]) -> list[Shard]:
        shards = []
        for number, group in enumerate(groups, 1):
            name = f"model-{number:05}-of-{len(groups):05}.safetensors"
            # The format allows no padding, so order alone keeps tensors aligned for mapping.
            ordered = dict(sorted(group.items(), key=lambda item: -_alignment(item[1])))
            shards.append(Shard(name, ordered, dict.fromkeys(ordered, f"weights/{name}")))
        return shards

    def write(self, root: str, shard: Shard, advance: Callable[[int], None]) -> WrittenShard:
        (path,) = set(shard.paths.values())
        weights = {}
        with create_hashed(files.join(root, path)) as writer:
            writer.write(encode_header(shard.tensors))
            for name, tensor in shard.tensors.items():
                offset, stream = writer.size, TensorStream(tensor, advance)
                parts, large = _BlockChecksums(), tensor.nbytes > WORTH_RECORDING_BYTES
                for chunk in parts.passing(stream) if large else stream:
                    writer.write(chunk)
                weights[name] = Weight(
                    dtype=tensor.dtype,
                    shape=tensor.shape,
                    checksum=stream.checksum,
                    path=path,
                    offset=offset,
                    blocks=parts.text or None,
                )
        return WrittenShard(weights=weights, files={path: writer.record})

    def index(self, weights: Mapping[str, Weight]) -> dict[str, bytes]:
        index = {
            "metadata": {"total_size": sum(weight.nbytes for weight in weights.values())},
            "weight_map": {name: w.path.removeprefix("weights/") for name, w in weights.items()},
        }
        text = json.dumps(index, indent=2, sort_keys=True) + "\n"
        return {"weights/model.safetensors.index.json": text.encode()}

    def chunks(self, bundle: BundleFolder, weight: Weight) -> Iterator[memoryview]:
        url, offset = bundle.locate(weight.path).url, weight.offset or 0
        for chunk in files.read_chunks(url, offset, weight.nbytes):
            bundle.require_signed_bytes(weight.path, offset, chunk)
            offset += len(chunk)
            yield chunk

    def read(self, bundle: BundleFolder, weight: Weight, region: Region) -> Array:
        dtype, shape = dtypes.named(weight.dtype).numpy, tuple(map(len, region))
        if 0 in shape:
            return aligned_empty(shape, weight.dtype)
        if shape == weight.shape:
            return _bytes(bundle, weight, 0, weight.nbytes).view(dtype).reshape(shape)
        row_bytes = weight.nbytes // weight.shape[0]
        start, stop = region[0].start * row_bytes, region[0].stop * row_bytes
        first, last = start - start % BLOCK_BYTES, min(stop + -stop % BLOCK_BYTES, weight.nbytes)
        checksums = weight.blocks or self._learn_blocks(bundle, weight)
        raw = _bytes(bundle, weight, first, last - first)
        blocks = (raw.data[at : at + BLOCK_BYTES] for at in range(0, len(raw), BLOCK_BYTES))
        found = "".join(map(xxhash.xxh3_64_hexdigest, blocks))
        if not checksums.startswith(found, first // BLOCK_BYTES * _CHARACTERS):
            raise bundle.changed(weight)
        rows = raw[start - first : stop - first].view(dtype).reshape(-1, *weight.shape[1:])
        return rows[(slice(None), *(slice(span.start, span.stop) for span in region[1:]))]

    def _learn_blocks(self, bundle: BundleFolder, weight: Weight) -> str:
        """Read the tensor once, and take its blocks' checksums from bytes known to be right."""
        if weight.checksum not in bundle.learnt_blocks:
            parts = _BlockChecksums()
            if digests.checksum(parts.passing(self.chunks(bundle, weight))) != weight.checksum:
                raise bundle.changed(weight)
            bundle.learnt_blocks[weight.checksum] = parts.text
        return bundle.learnt_blocks[weight.checksum]

    def checked_by_reading(self, bundle: BundleFolder) -> set[str]:
        """The shards whose headers are just what their tensors imply."""
        shards: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
        weights = bundle.manifest.weights.items()
        for name, weight in sorted(weights, key=lambda w: (w[1].offset or 0, w[1].nbytes)):
            shards[weight.path][name] = AbsentTensor(weight.dtype, weight.shape)

        def implied(path: str) -> bool:
            header, file = encode_header(shards[path]), files.stat(files.join(bundle.root, path))
            size = len(header) + sum(tensor.nbytes for tensor in shards[path].values())
            found = file and file.size == size and files.read_bytes(file.url, 0, len(header))
            return found == header

        return set(filter(implied, shards))


def _bytes(bundle: BundleFolder, weight: Weight, start: int, size: int) -> Array:
    """Some of a tensor's. They are mapped where the bundle allows it and the file is at hand."""
    file, offset = bundle.locate(weight.path), (weight.offset or 0) + start
    if bundle.maps_weights and (path := files.mappable(file.url, offset, size)) is not None:
        with files.explained("read", file.url):
            return local.mapped(path, offset, size)
    raw = aligned_empty((size,), "uint8")

    def fill(first: int) -> None:
        piece = raw[first : first + _PIECE_BYTES].data
        files.read_into(file.url, offset + first, piece)
        bundle.require_signed_bytes(weight.path, offset + first, piece)

    if size <= _PIECE_BYTES:
        fill(0)
    else:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            list(pool.map(fill, range(0, size, _PIECE_BYTES)))
    return raw
