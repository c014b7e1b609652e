"""Attention, put in the forms that XLA runs fastest. The values are the same.

Shared keys and values are read where they lie, and not copied for each head. On a CPU, scores that
would outgrow its caches are made a tile of heads and queries at a time. This is done as a program
is compiled, so the portable one keeps the plain products that other compilers look for.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.edits import number
from hloflow.ir.graph import op_names
from hloflow.ir.mlir import Module, Op, Value, reshaped_type, shape_of
from hloflow.ir.rewrite import cache_writes
from hloflow.ir.shard.dimensions import Product

TILE_SCORES = 1 << 21
_FEWEST_ROWS = 64
_ELEMENTWISE = op_names("add subtract multiply divide maximum exponential tanh convert select")

Axes = tuple[int | None, int | None]
"""Those of a value's heads and of its queries, where it has them."""


@dataclass(frozen=True)
class _ByHeads:
    """A product, for each head, of rows with that head's keys or values."""

    op: Op
    shared: Value
    """The keys or values before they are repeated, if they are."""
    copies: int
    summed: int

    @classmethod
    def of(cls, op: Op | None) -> _ByHeads | None:
        if op is None or op.name != "stablehlo.dot_general" or "algorithm" in op.attributes:
            return None
        if not all(mlir.static_type(v.type) and len(shape_of(v)) == 4 for v in op.operands):
            return None
        product, other, summed = Product.of(op), op.operands[1], 2
        if product.batch != ([0, 1], [0, 1]) or product.contracted != ([3], [2]):
            return None
        turn = edits.made_by(other, "transpose")
        if turn is not None and list(turn.attributes["permutation"]) == [0, 1, 3, 2]:
            other, summed = turn.operands[0], 3
        return cls(op, *_unrepeated(other), summed)

    def applied(self, rows: Value, shared: Value) -> Value:
        """With the op's precision and result type, for all the heads or some."""
        (batch, heads, count, width), groups = shape_of(rows), shape_of(shared)[1]
        made = shape_of(self.op.result)[3]
        numbers = stablehlo.DotDimensionNumbers.get([0, 1], [0, 1], [3], [self.summed])
        result = reshaped_type(self.op.result, [batch, groups, self.copies * count, made])
        grouped = edits.reshape(rows, [batch, groups, self.copies * count, width])
        product = edits.remade(self.op, result, [grouped, shared], dot_dimension_numbers=numbers)
        return edits.reshape(product, [batch, heads, count, made])

    def whole(self) -> Value:
        """The keys or values with one head for each group."""
        batch, heads, *_ = shape_of(self.op.result)
        rest = shape_of(self.op.operands[1])[2:][:: 1 if self.summed == 2 else -1]
        return edits.reshape(self.shared, [batch, heads // self.copies, *rest])


def _unrepeated(value: Value) -> tuple[Value, int]:
    merge = edits.made_by(value, "reshape")
    repeat = None if merge is None else edits.made_by(merge.operands[0], "broadcast_in_dim")
    if repeat is None or len(repeated := shape_of(repeat.result)) != 5:
        return value, 1
    batch, heads, copies, *rest = repeated
    source, places = repeat.operands[0], list(repeat.attributes["broadcast_dimensions"])
    sizes = dict(zip(places, shape_of(source), strict=True))
    kept = [sizes.get(dimension, 1) for dimension in range(5)] == [batch, heads, 1, *rest]
    if not kept or places != sorted(places) or shape_of(value) != [batch, heads * copies, *rest]:
        return value, 1
    return source, copies


def speed_up(module: Module, *, cpu: bool) -> None:
    main = mlir.functions(module).get(mlir.ENTRY)
    if cpu and main:
        cache_writes.speed_up(main)
    # Last first, so that the product with the values still finds that with the keys.
    for op in reversed(mlir.operations(mlir.body(main))) if main else ():
        if product := _ByHeads.of(op):
            rows = shape_of(op.operands[0])
            with ir.InsertionPoint(op), op.location:
                if cpu and math.prod(rows) > 2 * TILE_SCORES and rows[3] > shape_of(op.result)[3]:
                    edits.replace(op, [_in_tiles(product)])
                elif product.copies > 1:
                    edits.replace(op, [product.applied(op.operands[0], product.whole())])


def _in_tiles(product: _ByHeads) -> Value:
    batch, heads, queries, keys = shape_of(product.op.operands[0])
    copies, groups, rows = product.copies, heads // product.copies, queries
    while (
        batch * copies * rows * keys > TILE_SCORES and copies * rows > _FEWEST_ROWS and not rows % 2
    ):
        rows //= 2
    room = max(TILE_SCORES // (batch * copies * rows * keys), 1)
    height = copies * max(n for n in range(1, min(room, groups) + 1) if not groups % n)
    blocks, result = queries // rows, product.op.result

    def step(turn: Value, made: Value) -> Value:
        head = stablehlo.multiply(stablehlo.divide(turn, number(blocks)), number(height))
        query = stablehlo.multiply(stablehlo.remainder(turn, number(blocks)), number(rows))
        part = _Tile((head, query), (height, rows)).product(product, tiled=True)
        return stablehlo.dynamic_update_slice(made, part, [number(0), head, query, number(0)])

    return edits.fill(heads // height * blocks, result.type, step)


class _Tile:
    """Some heads and queries of any value: made from parts of its operands, or else cut from it."""

    def __init__(self, starts: tuple[Value, Value], sizes: tuple[int, int]) -> None:
        self._starts, self._sizes = starts, sizes
        self._made: dict[tuple[Value, Axes], Value] = {}

    def product(self, product: _ByHeads, *, tiled: bool) -> Value:
        """Only scores are `tiled` in turn. Queries are small, and what makes them runs once."""
        rows = (self.of if tiled else self._cut)(product.op.operands[0], (1, 2))
        group = stablehlo.divide(self._starts[0], number(product.copies))
        groups = _Tile((group, group), (self._sizes[0] // product.copies, 0))
        return product.applied(rows, groups._cut(product.whole(), (1, None)))

    def of(self, value: Value, axes: Axes) -> Value:
        if axes == (None, None):
            return value
        if (value, axes) not in self._made:
            self._made[value, axes] = self._remade(value, axes) or self._cut(value, axes)
        return self._made[value, axes]

    def _shape(self, value: Value, axes: Axes) -> list[int]:
        sizes = dict(zip(axes, self._sizes, strict=True))
        return [sizes.get(axis, size) for axis, size in enumerate(shape_of(value))]

    def _cut(self, value: Value, axes: Axes) -> Value:
        starts, shape = dict(zip(axes, self._starts, strict=True)), self._shape(value, axes)
        at = [starts.get(axis) or number(0) for axis in range(len(shape))]
        return stablehlo.dynamic_slice(value, at, shape)

    def _remade(self, value: Value, axes: Axes) -> Value | None:
        if (op := edits.producer(value)) is None or len(op.results) > 1:
            return None
        scores = _ByHeads.of(op) if axes == (1, 2) else None
        if scores and not self._sizes[0] % scores.copies:
            return self.product(scores, tiled=False)
        if (taken := _operand_axes(op, axes)) is None:
            return None
        operands = [
            self.of(each, taken if shape_of(each) else (None, None)) for each in op.operands
        ]
        copy, shape = op.clone().operation, self._shape(value, axes)
        for position, operand in enumerate(operands):
            copy.operands[position] = operand
        if op.name == "stablehlo.slice":
            limits = [*shape[:-1], list(op.attributes["limit_indices"])[-1]]
            copy.attributes["limit_indices"] = ir.DenseI64ArrayAttr.get(limits)
        copy.result.set_type(reshaped_type(value, shape))
        return copy.result


def _operand_axes(op: Op, axes: Axes) -> Axes | None:
    """Where an op's operands have its result's heads and queries, if it doesn't mix those."""
    kind, kept = op.name.removeprefix("stablehlo."), 1 + max(axis or 0 for axis in axes)
    if not op.operands or not all(mlir.static_type(value.type) for value in op.operands):
        return None
    taken, made = shape_of(op.operands[0]), shape_of(op.result)
    if kind == "broadcast_in_dim":
        places = enumerate(op.attributes["broadcast_dimensions"])
        sources = {place: axis for axis, place in places if taken[axis] == made[place]}
        return sources.get(axes[0]), sources.get(axes[1])
    along_the_last = (
        kind in ("slice", "concatenate") and taken[:-1] == made[:-1] and kept < len(made)
    )
    reduces_later = kind == "reduce" and all(axis >= kept for axis in op.attributes["dimensions"])
    reshapes_later = kind == "reshape" and taken[:kept] == made[:kept]
    apart = op.name in _ELEMENTWISE or along_the_last or reduces_later or reshapes_later
    return axes if apart else None
