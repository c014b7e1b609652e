"""A quantised checkpoint's weights as deferred tensors, decoded by each format's own arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch

from hloflow.tasks.origin import CheckpointOrigin
from hloflow.tasks.read.huggingface.quantised.table import FORMATS, find_parts
from hloflow.tasks.read.torch.arrays import Tensor, dtype_name
from hloflow.tasks.reference.huggingface.deferred import Deferred, rows, stored


@dataclass(frozen=True)
class _Parts:
    tensors: Mapping[str, Deferred]

    def __contains__(self, ending: str) -> bool:
        return ending in self.tensors

    def __call__(self, ending: str, start: int = 0, stop: int | None = None) -> Tensor:
        tensor = self.tensors[ending]
        return rows(tensor, start, (len(tensor) if tensor.ndim else 1) if stop is None else stop)


def dequantised(tensors: Mapping[str, Deferred], origin: CheckpointOrigin) -> dict[str, Deferred]:
    """Each packed weight is in f32, which holds it exactly, in place of its parts."""
    found = dict(tensors)
    if origin.scheme is None:
        return found
    scheme = FORMATS[origin.scheme["quant_method"]](origin.scheme, origin.folders.folder)
    types = {key: dtype_name(tensor) for key, tensor in tensors.items()}
    for name, (stem, endings) in find_parts(scheme, types).items():
        parts, shape = _Parts({e: found.pop(stem + e) for e in endings}), origin.packed[name]
        decode = partial(scheme.by_maker, parts, shape)
        if name in origin.profile.transposed:
            turned = stored(shape, torch.float32, decode).T
            shape, decode = turned.shape, partial(rows, turned)
        found[name] = stored(shape, torch.float32, decode)
    return found
