"""Lazy tensors that lay another one's codes out anew, in bounded memory and with no arithmetic."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.sizes import MIB
from hloflow.storage.tensors.lazy import AbsentTensor, LazyTensor, RawTensor, as_bytes
from hloflow.storage.tensors.packed import from_nibbles, to_nibbles

_BAND_BYTES, _PASS_BYTES = MIB, 48 * MIB


@dataclass(frozen=True)
class Viewed(LazyTensor):
    """Another tensor's bytes, as elements that are no wider."""

    source: LazyTensor

    def chunks(self) -> Iterator[memoryview]:
        return self.source.chunks()


def viewed(tensor: LazyTensor, shape: tuple[int, ...], dtype: str | None = None) -> LazyTensor:
    dtype = dtype or tensor.dtype
    assert dtypes.byte_size(dtype, shape) == tensor.nbytes, "a view has all of its tensor's bytes"
    if isinstance(tensor, RawTensor | AbsentTensor):
        return replace(tensor, dtype=dtype, shape=shape)
    return Viewed(dtype, shape, tensor)


def rows_in(words: Array, bits: int, order: Sequence[int] | slice = slice(None)) -> Array:
    """A byte for each code, where a word holds those of several rows: by default, lowest first."""
    each = from_nibbles(words[..., None]) if bits == 4 else words[..., None].view(np.uint8)
    return each.swapaxes(1, 2)[:, order].reshape(-1, words.shape[1])


@dataclass(frozen=True)
class Rewritten(LazyTensor):
    """Its rows are made from the rows of `source`, in order. Any that are left over are padding."""

    source: LazyTensor

    @abstractmethod
    def rewrite(self, band: Array) -> Array:
        """Some rows of this tensor."""

    def chunks(self) -> Iterator[memoryview]:
        left = self.shape[0]
        for band in self._bands():
            made = self.rewrite(band)[:left]
            left -= len(made)
            yield as_bytes(made)

    def _bands(self) -> Iterator[Array]:
        row = dtypes.byte_size(self.source.dtype, self.source.shape[1:])
        return (band for _, band in self.source.bands(max(_BAND_BYTES // row, 1)))


@dataclass(frozen=True)
class Nibbles(Rewritten):
    """Two codes to a byte, from one to a byte."""

    def rewrite(self, band: Array) -> Array:
        return to_nibbles(band)


@dataclass(frozen=True)
class TransposedCodes(Rewritten):
    """As `Rewritten`, from the transpose of a matrix. A large one is read several times."""

    def rewrite(self, band: Array) -> Array:
        return band

    def _bands(self) -> Iterator[Array]:
        (height, width), element = self.source.shape, dtypes.named(self.source.dtype).numpy
        step = math.ceil(width / math.ceil(self.source.nbytes / _PASS_BYTES))
        for left in range(0, width, step):
            kept = np.empty((min(step, width - left), height), element)
            for first, band in self.source.bands(64):
                kept[:, first : first + len(band)] = band[:, left : left + step].T
            yield from np.array_split(kept, min(math.ceil(kept.nbytes / _BAND_BYTES), len(kept)))
