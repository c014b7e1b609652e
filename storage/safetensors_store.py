"""Weights as safetensors shards with an index, as Hugging Face checkpoints have them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.manifest import Weight
from hloflow.storage import files, local
from hloflow.storage.safetensors_format import encode_header
from hloflow.storage.store import Region, Shard, Store, TensorStream, Written, create_hashed
from hloflow.storage.tensors import LazyTensor, RawTensor

if TYPE_CHECKING:
    from hloflow.storage.bundle import Bundle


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
                for chunk in stream:
                    writer.write(chunk)
                weights[name] = Weight(
                    dtype=tensor.dtype,
                    shape=tensor.shape,
                    checksum=stream.checksum,
                    path=path,
                    offset=offset,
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
        tensor = self._tensor(bundle, weight)
        if region:
            tensor = tensor.rows(region[0].start, region[0].stop)
        mappable = tensor.nbytes and not files.is_remote(tensor.file.url)
        rows = _mapped(tensor) if mappable else tensor.read()
        if all(len(span) == size for span, size in zip(region, rows.shape, strict=True)):
            return rows
        return rows[(slice(None), *(slice(span.start, span.stop) for span in region[1:]))]


def _mapped(tensor: RawTensor) -> Array:
    with files.explained("read", tensor.file.url):
        raw = local.mapped(tensor.file.url, tensor.offset, tensor.nbytes)
    return raw.view(dtypes.named(tensor.dtype).numpy).reshape(tensor.shape)
