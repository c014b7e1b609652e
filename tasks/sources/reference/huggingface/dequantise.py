"""A quantised checkpoint's weights as deferred tensors, decoded by each format's own arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from hloflow.spec.options import ODD_WEIGHTS
from hloflow.tasks.base.origin import CheckpointOrigin
from hloflow.tasks.sources.calling.arrays import Tensor, dtype_name
from hloflow.tasks.sources.read.huggingface.quantised.table import FORMATS, find_parts
from hloflow.tasks.sources.reference.huggingface.deferred import Deferred, Rows, rows, stored
from hloflow.tasks.sources.reference.huggingface.plausible import require_plausible


@dataclass(frozen=True)
class _Parts:
    stem: str
    tensors: Mapping[str, Deferred]

    def __contains__(self, ending: str) -> bool:
        return ending in self.tensors

    def __call__(self, ending: str, start: int = 0, stop: int | None = None) -> Tensor:
        tensor = self.tensors[ending]
        return rows(tensor, start, (len(tensor) if tensor.ndim else 1) if stop is None else stop)


def _checked_once(decode: Rows, check: Callable[[Tensor], None]) -> Rows:
    waiting = [check]

    def read(start: int, stop: int) -> Tensor:
        made = decode(start, stop)
        if waiting:
            waiting[0](made)
            waiting.clear()
        return made

    return read


def dequantised(tensors: Mapping[str, Deferred], origin: CheckpointOrigin) -> dict[str, Deferred]:
    """Each packed weight is in f32, which holds it exactly, in place of its parts."""
    found = dict(tensors)
    if origin.scheme is None:
        return found
    scheme = FORMATS[origin.scheme["quant_method"]](origin.scheme, origin.folders.folder)
    types = {key: dtype_name(tensor) for key, tensor in tensors.items()}
    for name, (stem, endings) in find_parts(scheme, types).items():
        parts, shape = _Parts(stem, {e: found.pop(stem + e) for e in endings}), origin.packed[name]
        decode: Rows = partial(scheme.by_maker, parts, shape)
        if ODD_WEIGHTS not in origin.allowed:
            shifted = any("zero" in ending for ending in endings)
            check = partial(
                require_plausible, name, url=origin.folders.weights, has_zero_points=shifted
            )
            decode = _checked_once(decode, check)
        if name in origin.profile.transposed:
            turned = stored(shape, torch.float32, decode).T
            shape, decode = turned.shape, partial(rows, turned)
        found[name] = stored(shape, torch.float32, decode)
    return found
