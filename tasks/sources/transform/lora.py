"""A LoRA or DoRA adapter, merged into its base model's weights as they stream."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError
from hloflow.storage.tensors.lazy import AbsentTensor, LazyTensor, as_bytes
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.storage.tensors.repacking import Viewed
from hloflow.tasks.base.model import LowRankUpdate, TrainedRows
from hloflow.tasks.sources.transform.cast import cast

_BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class MergedTensor(LazyTensor):
    """The sum is taken in f64, so that the rounded result doesn't depend on the machine's BLAS."""

    base: LazyTensor
    update: LowRankUpdate
    name: str

    def chunks(self) -> Iterator[memoryview]:
        magnitude, transposed = self.update.magnitude, self.update.transposed
        wanted = magnitude.read().astype(np.float64).reshape(-1) if magnitude else None
        if wanted is not None and transposed:  # An output's weights are a column, so two passes.
            wanted /= np.sqrt(sum((merged**2).sum(0) for _, merged in self._sums()))
        for first, merged in self._sums():
            with np.errstate(all="ignore"):
                if wanted is not None and transposed:
                    merged *= wanted
                elif wanted is not None:
                    lengths = np.linalg.norm(merged, axis=1)
                    merged *= (wanted[first : first + len(merged)] / lengths)[:, None]
                rounded = merged.astype(np.float32).astype(dtypes.named(self.dtype).numpy)
            if (np.isinf(rounded) & np.isfinite(merged)).any():
                raise InputError(
                    f"{self.name} overflows {self.dtype} once the adapter is merged",
                    "Choose a --dtype with more range (bf16 has that of f32).",
                )
            yield as_bytes(rounded)

    def _sums(self) -> Iterator[tuple[int, Array]]:
        """Rows of `base + scale * b @ a`. A convolution's axes are joined, and so are experts."""
        update = self.update
        a = update.a.read().reshape(update.experts, update.a.shape[0] // update.experts, -1)
        b = update.b.read().reshape(update.b.shape[0], -1, update.experts)
        height, width = (a.shape[2], len(b)) if update.transposed else (len(b), a.shape[2])
        step = max(_BLOCK_ELEMENTS // width, 1)
        if update.experts > 1:  # No band may hold rows of two experts.
            step = next(rows for rows in range(min(step, height), 0, -1) if height % rows == 0)
        matrix = Viewed(self.dtype, (math.prod(self.shape) // width, width), self.base)
        held = None
        for first, band in matrix.bands(step):
            expert, row = divmod(first, height)
            if update.place:
                expert, row = update.place[0], update.place[1] + first
            if expert != held:
                left, right = b[..., expert], a[expert]
                left, right = (right.T, left.T) if update.transposed else (left, right)
                held, right = expert, right.astype(np.float64)
            merged = left[row : row + len(band)].astype(np.float64) @ right
            merged *= update.scale
            merged += band.astype(np.float64)
            yield first, merged


@dataclass(frozen=True)
class WithRows(LazyTensor):
    base: LazyTensor
    tokens: tuple[int, ...]
    values: LazyTensor

    def chunks(self) -> Iterator[memoryview]:
        tokens, values = np.array(self.tokens), self.values.read()
        for first, band in self.base.bands(max(_BLOCK_ELEMENTS // self.shape[1], 1)):
            here = (tokens >= first) & (tokens < first + len(band))
            band[tokens[here] - first] = values[here]
            yield as_bytes(band)


def merged(base: LazyTensor, update: LowRankUpdate | TrainedRows, name: str) -> LazyTensor:
    """A packed weight becomes a plain one, since no codes hold the sum."""
    if isinstance(base, AbsentTensor) or (isinstance(base, PackedTensor) and base.absent):
        return AbsentTensor(base.dtype, base.shape)
    if isinstance(update, TrainedRows):
        values = cast(update.values, base.dtype, name)
        return WithRows(base.dtype, base.shape, base, update.tokens, values)
    return MergedTensor(base.dtype, base.shape, base, update, name)
