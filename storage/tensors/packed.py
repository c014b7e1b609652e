"""A packed weight as a lazy tensor: its parts, and its values decoded from them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError
from hloflow.spec.packing import VALUES, Code, Packing, part_name
from hloflow.storage.tensors.lazy import AbsentTensor, LazyTensor, as_bytes

_BAND_ELEMENTS = 1 << 17
"""A band of this size fits in the CPU's cache while it is decoded."""


@dataclass(frozen=True)
class PackedTensor(LazyTensor):
    """Reading it gives the decoded values."""

    packing: Packing
    parts: Mapping[str, LazyTensor]
    """By `Packing.paths`."""

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        code: Code,
        block: Sequence[int],
        parts: Mapping[str, LazyTensor | None],
        **more: Any,
    ) -> PackedTensor:
        """In f32. `parts` are by role, and the scales may be a `PackedTensor` themselves."""
        given = {role: part for role, part in parts.items() if part is not None}
        fields = {"grid": shape, "order": range(len(shape)), "parts": tuple(given), **more}
        if isinstance(inner := given["scales"], PackedTensor):
            fields["scales"] = inner.packing
            given |= {f"scales.{path}": part for path, part in inner.parts.items()}
        packing = Packing(
            dtype="float32", shape=tuple(shape), code=code, block=tuple(block), **fields
        )
        return cls("float32", packing.shape, packing, {path: given[path] for path in packing.paths})

    def changed(self, packing: Packing) -> Self:
        return replace(self, dtype=packing.dtype, shape=packing.shape, packing=packing)

    def as_type(self, dtype: str) -> Self:
        return self.changed(self.packing.replace(dtype=dtype))

    @property
    def absent(self) -> bool:
        return isinstance(self.parts[VALUES], AbsentTensor)

    @property
    def encoding(self) -> tuple[Packing, tuple[tuple[str, tuple[int, ...]], ...]]:
        """All that a program that decodes it depends on."""
        return self.packing, tuple((part.dtype, part.shape) for part in self.parts.values())

    @property
    def by_rows(self) -> bool:
        """Whether a row of the weight is made from the same row of `values`."""
        grid = self.packing.grid
        return len(grid) > 1 and self.packing.order[0] == 0 and grid[0] == self.shape[0]

    def chunks(self) -> Iterator[memoryview]:
        packing, values, small = self.packing, self.parts[VALUES], self.small_parts()
        if not self.by_rows and list(packing.order) != sorted(packing.order):
            yield as_bytes(self.arranged(decode(packing, values.read(), 0, small)))
            return
        for first, band in values.bands(max(_BAND_ELEMENTS // math.prod(values.shape[1:]), 1)):
            decoded = decode(packing, band, first, small)
            yield as_bytes(self.arranged(decoded) if self.by_rows else self._rounded(decoded))

    def rows(self, start: int, stop: int) -> LazyTensor:
        packing, shape = self.packing, (stop - start, *self.shape[1:])
        own = set(packing.parts) <= {VALUES, "scales", "zeros"} and not packing.scales
        if not (own and self.by_rows and packing.block[0] == 1):
            return super().rows(start, stop)
        fewer = packing.replace(shape=shape, grid=(shape[0], *packing.grid[1:]))
        parts = {path: part.rows(start, stop) for path, part in self.parts.items()}
        return PackedTensor(self.dtype, shape, fewer, parts)

    def small_parts(self) -> Arrays:
        """All but the codes, by role, with the scales in f32."""
        roles = (role for role in self.packing.parts if role not in (VALUES, "scales"))
        small: Arrays = {role: self.parts[role].read() for role in roles}
        if inner := self.packing.scales:
            own = {path: self.parts[f"scales.{path}"] for path in inner.paths}
            return small | {"scales": PackedTensor(inner.dtype, inner.shape, inner, own).read()}
        scales = self.parts["scales"].read()
        if scales.dtype == np.uint8:
            scales = scales.view(dtypes.named("float8_e8m0fnu").numpy)
        return small | {"scales": scales.astype(np.float32)}

    def arranged(self, decoded: Array) -> Array:
        """Rows of the grid as rows of the weight, in its type."""
        ordered = decoded.reshape(-1, *self.packing.ordered_shape[1:])
        return self._rounded(ordered.transpose(self.packing.back))

    def _rounded(self, decoded: Array) -> Array:
        return decoded.astype(dtypes.named(self.dtype).numpy, copy=False)


def decode(packing: Packing, values: Array, first: int, small: Arrays) -> Array:
    """In f32, the rows of the grid that `values[first:]` holds."""
    codes = values
    if packing.code == "uint4":
        codes, first = from_nibbles(values), first * (2 if values.ndim == 1 else 1)
    codes = codes[..., : packing.grid[-1] - (first if codes.ndim == 1 else 0)]
    if "book" in small:
        made = small["book"].take(codes)
    elif not packing.code.startswith("float8"):
        made = codes.astype(np.float32)
    elif codes.shape[-1] % 2:
        made = codes.view(dtypes.named(packing.code).numpy).astype(np.float32)
    else:  # Four times as fast.
        made = _pairs(packing.code).take(codes.view("<u2"), mode="wrap").view(np.float32)
    # Where a row is whole blocks, each is scaled as it lies, with no copy of its scale for a code.
    even = made.ndim > 1 and "groups" not in small and not made.shape[-1] % packing.block[-1]
    blocks = made.reshape(*made.shape[:-1], -1, packing.block[-1]) if even else made

    def spread(by_block: Array) -> Array:
        for axis in range(made.ndim - even):
            start, size, step = 0 if axis else first, made.shape[axis], packing.block[axis]
            own = np.arange(start, start + size) // step
            by_block = by_block.take(
                small.get("groups", own) if axis == made.ndim - 1 else own, axis
            )
        return by_block[..., None] if even else by_block

    if "zeros" in small or packing.zero:
        blocks -= spread(small["zeros"]).astype(np.float32) if "zeros" in small else packing.zero
    with np.errstate(all="ignore"):
        blocks *= spread(small["scales"])
    if "offset" in small:
        blocks += small["offset"]
    return blocks.reshape(made.shape)


@functools.cache
def _pairs(code: Code) -> Array:
    """For each two bytes, their two values in f32, as one element."""
    every = np.arange(1 << 16, dtype="<u2").view(dtypes.named(code).numpy)
    return every.astype(np.float32).view(np.uint64)


def from_nibbles(values: Array) -> Array:
    """Each byte as two, along the last axis: its low half, and then its high one."""
    pairs = np.ascontiguousarray(values).view(np.uint8).astype("<u2")
    codes: Array = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return codes


def to_nibbles(codes: Array) -> Array:
    """The reverse of `from_nibbles`. An odd row ends in a zero."""
    values = codes[..., ::2].astype(np.uint8)
    values[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return values


def packed_among(weights: Mapping[str, LazyTensor]) -> dict[str, PackedTensor]:
    return {name: tensor for name, tensor in weights.items() if isinstance(tensor, PackedTensor)}


def as_parts(weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The tensors that a store holds for these weights."""
    stored: dict[str, LazyTensor] = {}
    for name, tensor in weights.items():
        if not isinstance(tensor, PackedTensor):
            stored[name] = tensor
            continue
        for path, part in tensor.parts.items():
            if (key := part_name(name, path)) in weights:
                raise InputError(f"{key} is a weight's name, and that of a part of {name}")
            stored[key] = part
    return stored
