"""A packed weight's parts, laid out as compressed-tensors stores them. No value changes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.packing import VALUES, blocks_of
from hloflow.spec.sizes import MIB
from hloflow.storage.tensors.lazy import InlineTensor, LazyTensor, as_bytes
from hloflow.storage.tensors.packed import PackedTensor, from_nibbles, to_nibbles
from hloflow.storage.tensors.repacking import viewed
from hloflow.tasks.operations.export.huggingface.schemes import Scheme

_MIDDLE = np.uint8(128)
"""What is added to a signed 8-bit code to store it. For 4 bits, that is in the zero point."""


def parts_of(key: str, tensor: PackedTensor, scheme: Scheme) -> dict[str, LazyTensor]:
    """By their keys. A little-endian word holds its first code lowest, as our bytes do."""
    (height, width), values = tensor.shape, tensor.parts[VALUES]
    block = scheme.block or (1, width)
    grid, scales = blocks_of((height, width), block), tensor.parts["scales"]
    if (scales.dtype, scales.shape, tensor.packing.block) != (tensor.dtype, grid, block):
        scales = _Scales(tensor.dtype, grid, tensor, block)
    if scheme.code == "fp8":
        return {key: viewed(values, tensor.shape, "float8_e4m3fn"), f"{key}_scale": scales}
    words = (height, width * scheme.bits // 32)
    as_they_are = tensor.packing.code == f"uint{scheme.bits}"
    parts = {
        "packed": viewed(values, words, "int32") if as_they_are else _Bytes("int32", words, tensor),
        "scale": scales,
        "shape": InlineTensor.of(np.array(tensor.shape, np.int64)),
    }
    if scheme.zero_points:
        parts["zero_point"] = _ZeroPoints("int32", (-(-height // 8), grid[1]), tensor, block)
    return {f"{key}_{ending}": part for ending, part in parts.items()}


def _zeros(tensor: PackedTensor) -> Array:
    if "zeros" in tensor.parts:
        return tensor.parts["zeros"].read().astype(np.uint8, copy=False)
    return np.full(tensor.packing.scale_shape, tensor.packing.zero, np.uint8)


def _regrouped(small: Array, tensor: PackedTensor, block: tuple[int, int]) -> Array:
    """With one element for each `block`, which lies inside one of the tensor's own."""
    for axis, (size, own) in enumerate(zip(tensor.shape, tensor.packing.block, strict=True)):
        if block[axis] != own:
            small = small.take(np.arange(0, size, block[axis]) // own, axis)
    return small


@dataclass(frozen=True)
class _Scales(LazyTensor):
    source: PackedTensor
    block: tuple[int, int]

    def chunks(self) -> Iterator[memoryview]:
        scales = self.source.small_parts()["scales"].astype(dtypes.named(self.dtype).numpy)
        yield as_bytes(_regrouped(scales, self.source, self.block))


@dataclass(frozen=True)
class _ZeroPoints(LazyTensor):
    """A word holds those of eight rows."""

    source: PackedTensor
    block: tuple[int, int]

    def chunks(self) -> Iterator[memoryview]:
        zeros = _regrouped(_zeros(self.source), self.source, self.block)
        padded = np.pad(zeros, ((0, -len(zeros) % 8), (0, 0)))
        yield as_bytes(to_nibbles(padded.reshape(-1, 8, zeros.shape[1]).swapaxes(1, 2)))


@dataclass(frozen=True)
class _Bytes(LazyTensor):
    """Signed 8-bit codes, or 4-bit ones less their zero points, as the unsigned bytes of words."""

    source: PackedTensor

    def chunks(self) -> Iterator[memoryview]:
        packing, values = self.source.packing, self.source.parts[VALUES]
        if packing.code == "int8":
            room = np.empty(0, np.uint8)
            for chunk in values.chunks():
                room = room if len(room) >= len(chunk) else np.empty(len(chunk), np.uint8)
                yield np.add(np.frombuffer(chunk, np.uint8), _MIDDLE, room[: len(chunk)]).data
            return
        (_, width), group = packing.shape, packing.block[1]
        shifts = _MIDDLE - _regrouped(_zeros(self.source), self.source, (1, group))
        for first, band in values.bands(max(MIB // width, 1)):
            own = np.repeat(shifts[first : first + len(band)], min(group, width), axis=1)
            yield as_bytes(from_nibbles(band) + own[:, :width])
