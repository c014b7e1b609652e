"""A weight whose layers are scattered through it, with each layer's bytes brought together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hloflow.spec.dtypes import Array
from hloflow.spec.stacking import Stacking
from hloflow.storage.tensors.lazy import (
    Elementwise,
    HeldTensor,
    LazyTensor,
    as_bytes,
    temporary_array,
)


@dataclass(frozen=True)
class Restacked(LazyTensor):
    """Every layer needs all of the source, so that is read once, into a temporary file."""

    source: LazyTensor
    stacking: Stacking

    def mapped(self) -> Array:
        stored = temporary_array(self.shape, self.dtype)
        self.source.fill(self.stacking.as_grid(stored))
        return stored

    def chunks(self) -> Iterator[memoryview]:
        return HeldTensor.of(self.mapped()).chunks()


def restacked(tensor: LazyTensor, stacking: Stacking | None) -> LazyTensor:
    """A source's tensor as it is stored, in place of any order that it was given before."""
    if isinstance(tensor, Elementwise):
        source = restacked(tensor.source, stacking)
        return replace(tensor, shape=source.shape, source=source)
    tensor = tensor.source if isinstance(tensor, Restacked) else tensor
    return Restacked(tensor.dtype, stacking.stored_shape, tensor, stacking) if stacking else tensor


@dataclass(frozen=True)
class Unstacked(LazyTensor):
    """A stored tensor as its source had it. Any part of it reads the whole."""

    stored: LazyTensor
    stacking: Stacking

    def read(self) -> Array:
        return self.stacking.as_source(self.stored.read())

    def chunks(self) -> Iterator[memoryview]:
        return map(as_bytes, self.read())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.read(), dtype, copy=copy)

    def __getitem__(self, key: Any) -> Array:
        return np.asarray(self.read()[key])
