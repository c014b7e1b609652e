"""Whether the files that hold the weights are all there, and all of one save.

The bundle and its reference read the same bytes, so validation can't tell.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

from hloflow.spec.options import MIXED_SAVES, ZEROS, Options
from hloflow.storage.checkpoints import distributed
from hloflow.storage.formats.safetensors_format import read_header
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.tensors import holes
from hloflow.storage.tensors.lazy import LazyTensor, RawTensor
from hloflow.storage.tensors.tiles import Tile
from hloflow.tasks.base.model import LowRankUpdate, Model, TrainedRows


def require_whole(model: Model, options: Options, cache: str) -> Model:
    """With each weight checked for holes as it is read. We wrote the files in `cache` ourselves."""
    raw, tiled, transforms = set[FileInfo](), set[FileInfo](), model.transforms

    def watched(name: str, tensor: RawTensor | distributed.SavedTile) -> LazyTensor:
        file = tensor.file if isinstance(tensor, RawTensor) else tensor.span.file
        if file.url.startswith(f"{cache}/"):
            return tensor
        (raw if isinstance(tensor, RawTensor) else tiled).add(file)
        if ZEROS in options.allow:
            return tensor
        return holes.HoleChecked(tensor.dtype, tensor.shape, tensor, name, file.url)

    def each(named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _changed(own, partial(watched, name)) for name, own in named.items()}

    names = (transforms.trained | transforms.castable) & model.weights.keys()
    weights = each({name: model.weights[name] for name in names})
    transforms = replace(
        transforms, replacements=each(transforms.replacements), updates=each(transforms.updates)
    )
    if MIXED_SAVES not in options.allow:
        distributed.refuse_mixed(tiled)
    for file in (
        sorted(raw | tiled, key=lambda file: file.url) if ZEROS not in options.allow else ()
    ):
        if file.url.endswith(".safetensors") and (
            cause := holes.hole_at_the_end(read_header(file))
        ):
            raise holes.refusal(file.url, cause)
    return replace(model, weights={**model.weights, **weights}, transforms=transforms)


def _changed(value: Any, change: Callable[[Any], LazyTensor]) -> Any:
    """With that done to each tensor in it that lies in a file."""
    if isinstance(value, RawTensor | distributed.SavedTile):
        return change(value)
    if isinstance(value, LazyTensor | LowRankUpdate | TrainedRows):
        parts = {each.name: _changed(getattr(value, each.name), change) for each in fields(value)}
        return replace(value, **parts)
    if isinstance(value, dict):
        return {key: _changed(part, change) for key, part in value.items()}
    if isinstance(value, tuple) and value and isinstance(value[0], Tile):
        return tuple(Tile(corner, _changed(tensor, change)) for corner, tensor in value)
    return value
