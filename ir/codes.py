"""A packed weight inside a program: the ops that decode it, and how to find them again.

Decoding is one composite op, in which every row depends only on the same row of its operands. So a
compiler that knows nothing of it runs its plain ops, and ours can decode a few rows at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Op, Value, element_of, reshaped_type, shape_of

DECODE = "hloflow.decode"

_BY_ROW = ("values", "scales", "zeros")
_RANKS = {"groups": 1, "book": 1, "offset": 0}
"""Of the parts that all rows share. In a stack of weights they have one more axis."""


def is_decoding(op: Op | None) -> bool:
    composite = op is not None and op.name == "stablehlo.composite"
    return composite and mlir.attribute(op, "name") == DECODE


@dataclass(frozen=True)
class Codes:
    """Rows of codes, each with its own scales."""

    parts: Mapping[str, Value]
    """By role."""
    code: str
    width: int
    group: int
    """How many codes of a row share a scale."""
    zero: int

    @property
    def shape(self) -> list[int]:
        return [*shape_of(self.parts["values"])[:-1], self.width]

    @property
    def attributes(self) -> ir.DictAttr:
        return ir.Attribute.parse(
            f'{{code = "{self.code}", group = {self.group}, zero = {self.zero}, '
            f'parts = "{" ".join(self.parts)}"}}'
        )

    @classmethod
    def of(cls, op: Op) -> Codes:
        told = {each.name: each.attr.value for each in op.attributes["composite_attributes"]}
        parts = dict(zip(told["parts"].split(), op.operands, strict=True))
        return cls(parts, told["code"], shape_of(op.result)[-1], told["group"], told["zero"])

    def taking(self, rows: Callable[[Value], Value]) -> Codes:
        """With some rows alone, as `rows` takes them from each part that has rows."""
        taken = {role: rows(part) for role, part in self.parts.items() if role in _BY_ROW}
        return replace(self, parts={**self.parts, **taken})

    def one(self, row: Callable[[Value], Value]) -> Codes:
        """Without the first axis, of which `row` takes one from each part that has it."""
        taken = {role: row(part) for role, part in self.with_rows.items()}
        return replace(self, parts={**self.parts, **taken})

    @property
    def with_rows(self) -> dict[str, Value]:
        """The parts that have the first axis."""
        return {r: part for r, part in self.parts.items() if len(shape_of(part)) > _RANKS.get(r, 0)}

    @property
    def paired(self) -> bool:
        """Whether the two codes of each byte share their scale."""
        even = not self.width % 2 and not self.group % 2
        return self.code == "uint4" and even and "groups" not in self.parts

    def half(self, odd: int) -> Codes:
        """The even columns or the odd ones, of codes that are `paired`."""
        values = self.parts["values"]
        take, by = (stablehlo.shift_right_logical, 4) if odd else (stablehlo.and_, 15)
        parts = {**self.parts, "values": take(values, edits.full(values, by))}
        return Codes(parts, "uint8", self.width // 2, self.group // 2, self.zero)

    def decoded(self, *, cpu: bool = False) -> Value:
        """In f32. For the `cpu`, in other ops of the same values, which XLA vectorises there."""
        made = self._numbers(cpu)
        if cpu and "groups" not in self.parts and not self.width % self.group:
            made = edits.reshape(made, [*self.shape[:-1], self.width // self.group, self.group])
        if "zeros" in self.parts:
            made = stablehlo.subtract(made, self._spread(as_f32(self.parts["zeros"]), made))
        elif self.zero:
            made = stablehlo.subtract(made, edits.full(made, self.zero))
        made = stablehlo.multiply(made, self._spread(as_scales(self.parts["scales"]), made))
        if "offset" in self.parts:
            offset, axes = self.parts["offset"], range(len(shape_of(self.parts["offset"])))
            made = stablehlo.add(made, stablehlo.broadcast_in_dim(made.type, offset, list(axes)))
        return edits.reshape(made, self.shape)

    def _numbers(self, cpu: bool) -> Value:
        codes = self.parts["values"]
        if self.code == "uint4":
            codes = _from_nibbles(codes, cpu)
        codes = _cut(codes, len(self.shape) - 1, self.width)
        if "book" in self.parts:
            book = self.parts["book"]
            return _taken(book, codes, stacked=len(shape_of(book)) > _RANKS["book"])
        if self.code == "float8_e4m3fn" and cpu:
            # Its bits, moved into an f16, are a 256th of its value. It holds no NaN.
            wide = edits.convert(_as_bits(codes, "int8"), "int16")
            moved = stablehlo.shift_left(wide, edits.full(wide, 7))
            made = as_f32(_as_bits(stablehlo.and_(moved, edits.full(wide, ~0x407F)), "float16"))
            return stablehlo.multiply(made, edits.full(made, 256))
        return as_f32(_as_bits(codes, self.code) if self.code.startswith("float8") else codes)

    def _spread(self, by_group: Value, like: Value) -> Value:
        last = len(self.shape) - 1
        if shape_of(like) != self.shape:
            return stablehlo.broadcast_in_dim(like.type, by_group, list(range(last + 1)))
        if "groups" in self.parts:
            groups = self.parts["groups"]
            return _taken(by_group, groups, stacked=len(shape_of(groups)) > _RANKS["groups"])
        return repeated(by_group, last, self.group, self.width)


@dataclass(frozen=True)
class Decoded:
    """A value that is a packed weight, but for its type and the order of its axes."""

    codes: Codes
    order: list[int]
    """For each of the value's axes, that of `codes`."""

    @classmethod
    def behind(cls, value: Value) -> Decoded | None:
        """The decoded weight that `value` is, if any. For a layer of a stack, it inserts ops."""
        op = edits.producer(value)
        if op is None:
            return None
        if is_decoding(op):
            return cls(Codes.of(op), list(range(len(shape_of(value)))))
        through = op.name.removeprefix("stablehlo.") in ("convert", "transpose", "reshape")
        inner = cls.behind(op.operands[0]) if through and "f" in element_of(value) else None
        if inner and op.name == "stablehlo.transpose":
            return cls(inner.codes, [inner.order[axis] for axis in op.attributes["permutation"]])
        if inner and shape_of(value) != (before := shape_of(op.operands[0])):
            if before != [1, *shape_of(value)] or inner.order[0]:
                return None
            one = inner.codes.taking(lambda part: edits.reshape(part, shape_of(part)[1:]))
            return cls(one, [axis - 1 for axis in inner.order[1:]])
        return inner


def as_f32(value: Value) -> Value:
    return edits.convert(value, "float32")


def as_scales(stored: Value) -> Value:
    """In f32. A byte is an exponent, with the bias that f32 has."""
    return from_high_bits(stored, 23) if element_of(stored) == "ui8" else as_f32(stored)


def from_high_bits(high: Value, zeros: int) -> Value:
    """The f32 whose bits are these, and then so many zeros."""
    bits = edits.convert(high, "uint32")
    return _as_bits(stablehlo.shift_left(bits, edits.full(bits, zeros)), "float32")


def repeated(value: Value, axis: int, count: int, size: int) -> Value:
    """Each element `count` times along an axis, which is then cut to `size`."""
    shape = shape_of(value)
    if shape[axis] == size:
        return value
    count = size if shape[axis] == 1 else count
    kept = [each + (each > axis) for each in range(len(shape))]
    spread = reshaped_type(value, [*shape[: axis + 1], count, *shape[axis + 1 :]])
    shape[axis] *= count
    return _cut(edits.reshape(stablehlo.broadcast_in_dim(spread, value, kept), shape), axis, size)


def _cut(value: Value, axis: int, size: int) -> Value:
    shape = shape_of(value)
    if shape[axis] == size:
        return value
    shape[axis] = size
    return stablehlo.slice(value, [0] * len(shape), shape, [1] * len(shape))


def _as_bits(value: Value, dtype: str, more: Sequence[int] = ()) -> Value:
    return stablehlo.bitcast_convert(mlir.tensor_type(dtype, [*shape_of(value), *more]), value)


def _from_nibbles(values: Value, cpu: bool) -> Value:
    shape = shape_of(values)
    if cpu:
        wide = edits.convert(values, "uint16")
        both = stablehlo.or_(wide, stablehlo.shift_left(wide, edits.full(wide, 4)))
        pairs = _as_bits(stablehlo.and_(both, edits.full(wide, 0x0F0F)), "uint8", [2])
    else:
        twice = reshaped_type(values, [*shape, 2])
        pairs = stablehlo.broadcast_in_dim(twice, values, list(range(len(shape))))
        shifts = stablehlo.multiply(stablehlo.iota(twice, len(shape)), edits.full(pairs, 4))
        pairs = stablehlo.and_(stablehlo.shift_right_logical(pairs, shifts), edits.full(pairs, 15))
    return edits.reshape(pairs, [*shape[:-1], math.prod(shape_of(pairs)[-2:])])


def _taken(table: Value, indices: Value, *, stacked: bool) -> Value:
    """`table.take(indices, -1)`. If they are `stacked`, each row takes from its own table."""
    axis, rank, own = len(shape_of(table)) - 1, len(shape_of(indices)), [0] * stacked
    whole = list(range(stacked, axis))
    numbers = stablehlo.GatherDimensionNumbers.get(whole, [axis], own, own, [axis], rank)
    sizes = [size if each in whole else 1 for each, size in enumerate(shape_of(table))]
    return stablehlo.gather(table, edits.convert(indices, "int32"), numbers, sizes)
