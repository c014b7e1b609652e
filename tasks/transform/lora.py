"""A LoRA adapter, merged into its base model's weights as they stream."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.storage.tensors.lazy import AbsentTensor, LazyTensor, as_bytes
from hloflow.tasks.model import LowRankUpdate

_BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class MergedTensor(LazyTensor):
    """`base + scale * b @ a`, or with the product transposed.

    The sum is taken in f64, so that the rounded result doesn't depend on the machine's BLAS.
    """

    base: LazyTensor
    a: LazyTensor
    b: LazyTensor
    scale: float
    transposed: bool
    name: str

    def chunks(self) -> Iterator[memoryview]:
        a, b = self.a.read().astype(np.float64), self.b.read().astype(np.float64)
        a, b = (factor.reshape(len(factor), -1) for factor in (a, b))  # A convolution's have axes.
        left, right = (a.T, b.T) if self.transposed else (b, a)
        height = max(_BLOCK_ELEMENTS // right.shape[1], 1)
        for start in range(0, self.shape[0], height):
            stop = min(start + height, self.shape[0])
            merged = left[start:stop] @ right
            merged *= self.scale
            merged += self.base.rows(start, stop).read().astype(np.float64).reshape(merged.shape)
            with np.errstate(over="ignore"):
                rounded = merged.astype(np.float32).astype(dtypes.named(self.dtype).numpy)
            if (np.isinf(rounded) & np.isfinite(merged)).any():
                raise InputError(
                    f"{self.name} overflows {self.dtype} once the adapter is merged",
                    "Choose a --dtype with more range (bf16 has that of f32).",
                )
            yield as_bytes(rounded)


def merged(base: LazyTensor, update: LowRankUpdate, name: str) -> LazyTensor:
    if isinstance(base, AbsentTensor):
        return base
    return MergedTensor(base.dtype, base.shape, base, name=name, **vars(update))
