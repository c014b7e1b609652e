"""Weights as safetensors shards with an index, as Hugging Face checkpoints have them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from hloflow.spec import digests, dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.manifest import Weight
from hloflow.storage.bundle import blocks
from hloflow.storage.bundle.store import Region, Shard, Store, TensorStream, Written, create_hashed
from hloflow.storage.formats.safetensors_format import encode_header
from hloflow.storage.fs import files, local
from hloflow.storage.tensors.lazy import AbsentTensor, LazyTensor, RawTensor, aligned_empty

if TYPE_CHECKING:
    from hloflow.storage.bundle.reader import Bundle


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

    def write(self, root: str, shard: Shard, advance: Callable[[int], None]) -> Written:
        (path,) = set(shard.paths.values())
        weights = {}
        with create_hashed(files.join(root, path)) as writer:
            writer.write(encode_header(shard.tensors))
            for name, tensor in shard.tensors.items():
                offset, stream = writer.size, TensorStream(tensor, advance)
                parts, large = blocks.BlockChecksums(), tensor.nbytes > blocks.WORTH_RECORDING_BYTES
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
        return Written(weights=weights, files={path: writer.record})

    def index(self, weights: Mapping[str, Weight]) -> dict[str, bytes]:
        index = {
            "metadata": {"total_size": sum(weight.nbytes for weight in weights.values())},
            "weight_map": {name: w.path.removeprefix("weights/") for name, w in weights.items()},
        }
        text = json.dumps(index, indent=2, sort_keys=True) + "\n"
        return {"weights/model.safetensors.index.json": text.encode()}

    def _tensor(self, bundle: Bundle, weight: Weight) -> RawTensor:
        return RawTensor(weight.dtype, weight.shape, bundle.locate(weight.path), weight.offset or 0)

    def chunks(self, bundle: Bundle, weight: Weight) -> Iterator[memoryview]:
        return self._tensor(bundle, weight).chunks()

    def read(self, bundle: Bundle, weight: Weight, region: Region) -> Array:
        tensor, shape = self._tensor(bundle, weight), tuple(map(len, region))
        dtype = dtypes.named(weight.dtype).numpy
        if 0 in shape:
            return aligned_empty(shape, weight.dtype)
        if shape == weight.shape:
            return _bytes(tensor, 0, tensor.nbytes).view(dtype).reshape(shape)
        row_bytes = tensor.nbytes // weight.shape[0]
        start, stop = region[0].start * row_bytes, region[0].stop * row_bytes
        first, last = blocks.covering(start, stop, tensor.nbytes)
        checksums = weight.blocks or self._learn_blocks(bundle, weight)
        raw = _bytes(tensor, first, last)
        if not blocks.match(checksums, first, raw.data):
            raise bundle.changed(weight)
        rows = raw[start - first : stop - first].view(dtype).reshape(-1, *weight.shape[1:])
        return rows[(slice(None), *(slice(span.start, span.stop) for span in region[1:]))]

    def _learn_blocks(self, bundle: Bundle, weight: Weight) -> str:
        """Read the tensor once, and take its blocks' checksums from bytes known to be right."""
        if weight.checksum not in bundle.learnt_blocks:
            parts = blocks.BlockChecksums()
            if digests.checksum(parts.passing(self.chunks(bundle, weight))) != weight.checksum:
                raise bundle.changed(weight)
            bundle.learnt_blocks[weight.checksum] = parts.text
        return bundle.learnt_blocks[weight.checksum]

    def checked_by_reading(self, bundle: Bundle) -> set[str]:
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


def _bytes(tensor: RawTensor, start: int, stop: int) -> Array:
    """Mapped where the file is local."""
    url, offset = tensor.file.url, tensor.offset + start
    if files.is_remote(url):
        return RawTensor("uint8", (stop - start,), tensor.file, offset).read()
    with files.explained("read", url):
        return local.mapped(url, offset, stop - start)
