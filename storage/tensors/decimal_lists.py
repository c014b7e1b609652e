"""Tensors written as nested lists of numbers, the way MLIR prints them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, DType
from hloflow.spec.errors import InputError
from hloflow.storage.fs.spans import Span
from hloflow.storage.tensors.lazy import LazyTensor, as_bytes

_BLOCK_BYTES = 1 << 18
_LONGEST_ELEMENT = 1 << 12
_TO_SPACES = bytes.maketrans(b"[](),", b"     ")
_FLOAT_CHARACTERS = b"0123456789+-.eE \t\r\n"
_BOOLEANS = {b"true": 1, b"false": 0, b"1": 1, b"0": 0, b"-1": 1}


@dataclass(frozen=True)
class DecimalTensor(LazyTensor):
    """A list such as `[[1.5, 0x7FC00000], [2.0, 3.0]]`."""

    text: Span

    def chunks(self) -> Iterator[memoryview]:
        dtype = dtypes.named(self.dtype)
        left, half = self.nbytes, b""
        try:
            for text in self._whole_numbers():
                # A block can end between the two parts of a complex number.
                data = half + decode_numbers(text, dtype)
                whole = len(data) - len(data) % dtype.itemsize
                half, left = data[whole:], left - whole
                if left < 0:
                    break
                yield memoryview(data)[:whole]
            if left or half:
                raise ValueError("it has more or fewer elements than its type")
        except ValueError as error:
            raise InputError(
                f"{self.text.file.url} has a bad {dtypes.describe(self.dtype, self.shape)} "
                f"constant at byte {self.text.offset}: {error}",
                "Export or fetch it again.",
            ) from None

    def _whole_numbers(self) -> Iterator[bytes]:
        rest = b""
        with self.text.open() as reader:
            for start in range(0, reader.size, _BLOCK_BYTES):
                text = rest + reader.read(start, _BLOCK_BYTES)
                end = text.rfind(b",") + 1
                rest = text[end:]
                if len(rest) > _BLOCK_BYTES + _LONGEST_ELEMENT:
                    raise ValueError("one of its elements never ends")
                yield text[:end]
        yield rest


def decode_numbers(text: bytes, dtype: DType) -> bytes:
    """The bytes of the numbers in a list, or in a part of one. Raises ValueError."""
    text = text.translate(_TO_SPACES)
    if b"_" in text:
        raise ValueError("it holds something that isn't a number")
    if dtype.kind == "complex":
        dtype = dtypes.named(f"float{dtype.bits // 2}")
    return bytes(as_bytes((_floats if dtype.inexact else _integers)(text, dtype)))


def _integers(text: bytes, dtype: DType) -> Array:
    words = text.split()
    if dtype.kind == "bool":
        if not _BOOLEANS.keys() >= set(words):
            raise ValueError("it holds something that is neither true nor false")
        return np.array([_BOOLEANS[word] for word in words], np.uint8)
    values = [_number(word, 16 if b"x" in word else 10) for word in words]
    # MLIR's integers have no sign of their own, so 255 and -1 are the same i8.
    lowest = 0 if dtype.kind == "uint" else -(1 << dtype.bits - 1)
    mask = (1 << dtype.bits) - 1
    if values and (min(values) < lowest or max(values) > mask):
        raise ValueError(f"it holds a number that {dtype.name} can't")
    return np.array([value & mask for value in values], f"u{dtype.itemsize}")


def _number(word: bytes, base: int) -> int:
    try:
        return int(word, base)
    except ValueError:
        raise ValueError(f"{word[:20].decode(errors='replace')!r} isn't a number") from None


def _floats(text: bytes, dtype: DType) -> Array:
    words = text.split()
    patterns = {}
    if text.translate(None, _FLOAT_CHARACTERS):
        for index, word in enumerate(words):
            if word.translate(None, _FLOAT_CHARACTERS):
                patterns[index], words[index] = _number(word, 16), b"0"
                if not word.startswith(b"0x") or patterns[index] >> dtype.bits:
                    raise ValueError(f"it holds something that isn't a {dtype.name}")
    try:
        doubles = np.fromiter(map(float, words), np.float64, len(words))
    except ValueError:
        raise ValueError("it holds something that isn't a number") from None
    bits = _rounded(doubles, dtype).view(f"u{dtype.itemsize}")
    bits[list(patterns)] = np.array(list(patterns.values()), bits.dtype)
    return bits


def _rounded(doubles: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        if dtype.bits >= 32:
            return doubles.astype(dtype.numpy)
        # Narrow types convert through f32. Rounding that step to odd keeps it from making a tie.
        singles = doubles.astype(np.float32)
        bits = singles.view(np.uint32)
        inexact, too_far = singles != doubles, np.abs(singles) > np.abs(doubles)
        bits -= too_far
        bits |= inexact
        return singles.astype(dtype.numpy)
