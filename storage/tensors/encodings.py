"""Lazy tensors whose bytes are written otherwise than they lie in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.tensors.lazy import Elementwise, LazyTensor, as_bytes

_HEX_DIGITS = b"0123456789abcdefABCDEF"
_STEP_BYTES = 1 << 20
_HEX_STEP = 1 << 17  # With its three scratch arrays, this many digits stay in the CPU's cache.


def _decode(digits: memoryview, scratch: Array, decoded: Array) -> bool:
    """Fill the start of `decoded`, and say whether all were digits.

    NumPy's vector instructions beat `binascii`, which takes a character at a time.
    """
    characters = np.frombuffer(digits, np.uint8)
    as_number, as_letter, values = scratch[:, : len(characters)]
    # Subtraction wraps around, so of a digit's two readings the right one is the smaller.
    np.subtract(characters, ord("0"), out=as_number)
    np.bitwise_or(characters, 0x20, out=as_letter)
    as_letter -= ord("a") - 10
    np.minimum(as_number, as_letter, out=values)
    # What else reads as 0 to 15: the six characters after `9`, and the one before `A` or `a`.
    as_number -= 10
    if values.max() > 15 or as_number.min() < 6 or as_letter.min() < 10:
        return False
    pairs = values.view("<u2")
    pairs *= 0x1001
    pairs >>= 8
    np.copyto(decoded[: len(pairs)], pairs, casting="unsafe")
    return True


@dataclass(frozen=True)
class HexTensor(LazyTensor):
    """Two hexadecimal digits a byte."""

    file: FileInfo
    offset: int

    def chunks(self) -> Iterator[memoryview]:
        position = self.offset
        scratch = np.empty((3, min(2 * self.nbytes, _HEX_STEP)), np.uint8)
        decoded = np.empty(min(self.nbytes, files.REMOTE_CHUNK_BYTES // 2), np.uint8)
        for chunk in files.read_chunks(self.file.url, self.offset, 2 * self.nbytes):
            for start in range(0, len(chunk), _HEX_STEP):
                digits = chunk[start : start + _HEX_STEP]
                if not _decode(digits, scratch, decoded[start // 2 :]):
                    good = len(digits) - len(bytes(digits).lstrip(_HEX_DIGITS))
                    raise InputError(
                        f"{self.file.url} is damaged at byte {position + start + good}: "
                        "a constant holds something that isn't a hexadecimal digit",
                        "Export or fetch it again.",
                    )
            position += len(chunk)
            yield as_bytes(decoded[: len(chunk) // 2])

    def rows(self, start: int, stop: int) -> HexTensor:
        skipped = 2 * start * dtypes.byte_size(self.dtype, self.shape[1:])
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=self.offset + skipped)


@dataclass(frozen=True)
class BitTensor(LazyTensor):
    """Booleans packed eight to a byte, low bit first."""

    packed: LazyTensor

    def chunks(self) -> Iterator[memoryview]:
        left, step = self.nbytes, _STEP_BYTES // 8
        for chunk in self.packed.chunks():
            for start in range(0, len(chunk), step):
                packed = np.frombuffer(chunk[start : start + step], np.uint8)
                bits = np.unpackbits(packed, bitorder="little")[:left]
                left -= len(bits)
                yield as_bytes(bits)


@dataclass(frozen=True)
class NarrowTensor(Elementwise):
    """Elements of under eight bits, a byte each, whose unused bits may hold anything."""

    def chunks(self) -> Iterator[memoryview]:
        mask = (1 << dtypes.named(self.dtype).bits) - 1
        for chunk in self.source.chunks():
            values = np.frombuffer(chunk, np.uint8)
            yield as_bytes(values != 0 if self.dtype == "bool" else values & mask)


def with_clear_high_bits(tensor: LazyTensor) -> LazyTensor:
    narrow = dtypes.named(tensor.dtype).bits < 8
    return NarrowTensor(tensor.dtype, tensor.shape, tensor) if narrow else tensor


@dataclass(frozen=True)
class SplatTensor(LazyTensor):
    """One element, repeated."""

    element: bytes

    def chunks(self) -> Iterator[memoryview]:
        block = memoryview(self.element * min(math.prod(self.shape), 1 << 18))
        for start in range(0, self.nbytes, len(block) or 1):
            yield block[: self.nbytes - start]

    def rows(self, start: int, stop: int) -> SplatTensor:
        return replace(self, shape=(stop - start, *self.shape[1:]))


@dataclass(frozen=True)
class ExactTensor(Elementwise):
    """Another tensor in another element type, which must hold each of its values exactly."""

    name: str

    def chunks(self) -> Iterator[memoryview]:
        old, new = dtypes.named(self.source.dtype).numpy, dtypes.named(self.dtype).numpy
        for chunk in self.source.chunks():
            values = np.frombuffer(chunk, old)
            with np.errstate(all="ignore"):
                converted = values.astype(new)
                same = (converted.astype(old) == values) & ((converted < 0) == (values < 0))
                lost = values[~same & (values == values)]
            if lost.size:
                raise InputError(
                    f"{self.name} is {self.source.dtype} in the checkpoint, and the module takes "
                    f"{self.dtype}, which can't hold its value {lost[0]}",
                    "Save the checkpoint in the module's type, or round floats with --dtype.",
                )
            yield as_bytes(converted)
