"""Lazy tensors whose bytes are written otherwise than they lie in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, DType
from hloflow.spec.errors import InputError
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.fs.byte_ranges import ByteRange
from hloflow.storage.tensors.lazy import Elementwise, LazyTensor, as_bytes

_HEX_DIGITS = b"0123456789abcdefABCDEF"
_STEP_BYTES = 1 << 20
_HEX_STEP = 1 << 17  # With its three scratch arrays, this many digits stay in the CPU's cache.

_BLOCK_BYTES = 1 << 18
_LONGEST_ELEMENT = 1 << 12
_TO_SPACES = bytes.maketrans(b"[](),", b"     ")
_FLOAT_CHARACTERS = b"0123456789+-.eE \t\r\n"
_BOOLEANS = {b"true": 1, b"false": 0, b"1": 1, b"0": 0, b"-1": 1}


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


@dataclass(frozen=True)
class DecimalTensor(LazyTensor):
    """Nested lists of numbers, the way MLIR prints them: `[[1.5, 0x7FC00000], [2.0, 3.0]]`."""

    text: ByteRange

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
