"""Weights rounded for --dtype as they stream."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError
from hloflow.storage.tensors.lazy import AbsentTensor, Elementwise, LazyTensor, as_bytes
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.tasks.base.model import shipped_type


@dataclass(frozen=True)
class CastTensor(Elementwise):
    """Another tensor, rounded to the nearest value of a floating-point type."""

    name: str

    def chunks(self) -> Iterator[memoryview]:
        old, new = dtypes.named(self.source.dtype).numpy, dtypes.named(self.dtype).numpy
        buffer = np.empty(min(math.prod(self.shape), 1 << 18), new)
        for chunk in self.source.chunks():
            values = np.frombuffer(chunk, old)
            for start in range(0, len(values), 1 << 18):
                part = values[start : start + len(buffer)]
                rounded = buffer[: len(part)]
                with np.errstate(all="ignore"):
                    np.copyto(rounded, part, casting="unsafe")
                    self._refuse_overflow(part, rounded)
                yield as_bytes(rounded)

    def _refuse_overflow(self, values: Array, rounded: Array) -> None:
        if rounded.itemsize > values.itemsize:
            return
        bits = np.dtype(f"u{rounded.itemsize}")
        infinity = np.array(np.inf, rounded.dtype).view(bits)
        magnitudes = rounded.view(bits) & (np.iinfo(bits).max >> 1)
        if magnitudes.max() < infinity:
            return
        lost = values[(magnitudes == infinity) & np.isfinite(values)]
        if lost.size:
            raise InputError(
                f"{self.name} holds {float(lost[0]):g}, which overflows {self.dtype}",
                "Choose a --dtype with more range (bf16 has that of f32), or leave it out.",
            )


def dequantised(tensor: PackedTensor, name: str) -> LazyTensor:
    if tensor.absent:
        return AbsentTensor(tensor.dtype, tensor.shape)
    return CastTensor(tensor.dtype, tensor.shape, tensor.as_type("float32"), name)


def cast(tensor: LazyTensor, dtype: str | None, name: str) -> LazyTensor:
    shipped = shipped_type(tensor.dtype, dtype)
    if isinstance(tensor, PackedTensor):
        return tensor.as_type(shipped)
    return tensor if shipped == tensor.dtype else CastTensor(shipped, tensor.shape, tensor, name)
