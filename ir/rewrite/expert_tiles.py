"""A mixture of experts for many tokens, as a loop over tiles of the tokens that chose an expert.

The ops that made experts x tokens x features are made again for one tile. The loop runs until
every choice has had its row, so no token is dropped, however unevenly they choose.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.edits import number
from hloflow.ir.mlir import Op, Value, reshaped_type, shape_of
from hloflow.ir.rewrite.expert_products import Products
from hloflow.ir.rewrite.routing import ExpertProduct, Routing, keeps_rows

_ROWS_STEP, _FREE_ROWS = 8, 64
"""Up to about so many rows, a product's time is mostly that of reading its weight."""


def tiled(routing: Routing, projections: Sequence[ExpertProduct], products: Products) -> Value:
    """The rows that `routing.select` keeps, as choices x tokens x features.

    A GPU's host waits at each turn of a loop, so there a tile has rows for all the experts.
    """
    together = products.platform == "cuda" and all(each.is_plain_stack for each in projections)
    group, rows = routing.experts if together else 1, _rows_of_a_tile(routing, products.platform)
    chosen = edits.convert(edits.reshape(routing.mask, [routing.experts, routing.tokens]), "int32")
    ranks, places = _running_sum(chosen, 1), _running_sum(chosen, 0)
    places = stablehlo.subtract(places, chosen)

    def for_experts(first: Value, made: Value) -> Value:
        own = stablehlo.dynamic_slice(ranks, [first, number(0)], [group, routing.tokens])
        most = _reduced(own, [0, 1], stablehlo.maximum)

        def for_tile(turn: Value, made: Value) -> Value:
            tokens = _tokens_from(own, stablehlo.multiply(turn, number(rows)), rows)
            tile = _Tile(routing, projections, products, first, tokens)
            where = _paired(tile.picked(places, [0, 1]), tokens)
            return _with_rows(made, where, tile.of(routing.select.operands[1]))

        if rows == routing.tokens and together:
            return for_tile(number(0), made)
        turns = stablehlo.divide(stablehlo.add(most, number(rows - 1)), number(rows))
        return edits.loop(number(0), turns, made, for_tile)

    result = routing.select.result
    kept = reshaped_type(result, [routing.each, *shape_of(result)[1:]])
    if not together:
        return edits.fill(routing.experts, kept, for_experts)
    zero = stablehlo.convert(reshaped_type(result, []), number(0))
    return for_experts(number(0), stablehlo.broadcast_in_dim(kept, zero, []))


def _rows_of_a_tile(routing: Routing, platform: str) -> int:
    """Enough for most experts to need one tile, and so to be read once."""
    usual = -(-routing.tokens * routing.each // routing.experts)
    rows = min(3 * usual // 2, _FREE_ROWS) if platform == "cpu" else max(2 * usual, _FREE_ROWS)
    return min(-(-rows // _ROWS_STEP) * _ROWS_STEP, routing.tokens)


def _tokens_from(ranks: Value, start: Value, rows: int) -> Value:
    """For each expert, its tokens from number `start` on. Past its last, they are out of range."""
    experts, tokens = shape_of(ranks)
    every = reshaped_type(ranks, [experts, rows, tokens])
    wanted = stablehlo.add(stablehlo.iota(every, 1), stablehlo.broadcast_in_dim(every, start, []))
    ranks = stablehlo.broadcast_in_dim(every, ranks, [0, 2])
    earlier = stablehlo.compare(ranks, wanted, stablehlo.ComparisonDirectionAttr.get("LE"))
    return _reduced(edits.convert(earlier, "int32"), [2], stablehlo.add)


class _Tile:
    """Values of experts x tokens x features, for some experts and some of each one's tokens."""

    def __init__(
        self,
        routing: Routing,
        projections: Sequence[ExpertProduct],
        products: Products,
        first: Value,
        tokens: Value,
    ) -> None:
        """`tokens` has a row for each expert from `first` on."""
        self._whole, self._products = [routing.experts, routing.tokens], products
        self._projections = {each.op.result: each for each in projections}
        self._made: dict[Value, Value] = {}
        experts = stablehlo.broadcast_in_dim(tokens.type, first, [])
        self._first, self._lead = first, shape_of(tokens)
        self._indices = stablehlo.add(experts, stablehlo.iota(tokens.type, 0)), tokens

    def of(self, value: Value) -> Value:
        if value not in self._made:
            self._made[value] = self._make(value)
        return self._made[value]

    def _make(self, value: Value) -> Value:
        op, made = edits.producer(value), reshaped_type(value, self._lead + shape_of(value)[2:])
        if projection := self._projections.get(value):
            return stablehlo.convert(made, self._product(projection))
        if op and op.name == "stablehlo.broadcast_in_dim":
            axes = list(op.attributes["broadcast_dimensions"])
            rest = [axis for axis in axes if axis > 1]
            if rest == axes:
                return stablehlo.broadcast_in_dim(made, op.operands[0], axes)
            return stablehlo.broadcast_in_dim(
                made, self.picked(op.operands[0], axes), [0, 1, *rest]
            )
        shapes = list(map(shape_of, op.operands)) if op else []
        if op and keeps_rows(op) and all(shape[:2] in ([], self._whole) for shape in shapes):
            return self._again(op, made)
        return self.picked(value, range(len(shape_of(value))))

    def _again(self, op: Op, made: ir.Type) -> Value:
        operands = [self.of(each) if shape_of(each) else each for each in op.operands]
        if op.name == "stablehlo.composite":  # Its decomposition has the whole's shape.
            name = str(mlir.attribute(op, "name")).replace("mhlo.", "chlo.")
            return ir.Operation.create(name, [made], operands).result
        if op.name != "stablehlo.slice":
            return edits.remade(op, made, operands)
        limits = self._lead + list(op.attributes["limit_indices"])[2:]
        return edits.remade(op, made, operands, limit_indices=ir.DenseI64ArrayAttr.get(limits))

    def _product(self, projection: ExpertProduct) -> Value:
        taken = projection.taken
        tokens = self.of(taken) if len(shape_of(taken)) == 3 else self.picked(taken, [1, 2])
        if self._lead[0] > 1:  # One batched product, which reads the stack in place.
            op = projection.op
            made = reshaped_type(op.result, self._lead + shape_of(op.result)[2:])
            return edits.remade(op, made, [tokens, op.operands[1]])
        own = edits.reshape(tokens, shape_of(tokens)[1:])
        made = self._products.by_one(projection, self._first, own)
        return edits.reshape(made, [1, *shape_of(made)])

    def picked(self, value: Value, axes: Sequence[int]) -> Value:
        """`axes` says which of experts x tokens x features each of the value's is."""
        indexed = [own for own, axis in enumerate(axes) if axis < 2]
        where = _paired(*(self._indices[axes[own]] for own in indexed))
        sizes = [1 if own in indexed else size for own, size in enumerate(shape_of(value))]
        offsets = list(range(2, 2 + len(axes) - len(indexed)))
        numbers = stablehlo.GatherDimensionNumbers.get(offsets, indexed, [], [], indexed, 2)
        return stablehlo.gather(value, where, numbers, sizes)


def _paired(*indices: Value) -> Value:
    return stablehlo.concatenate([edits.reshape(n, [*shape_of(n), 1]) for n in indices], 2)


def _with_rows(whole: Value, where: Value, rows: Value) -> Value:
    """A row whose place is out of range is dropped."""
    numbers = stablehlo.ScatterDimensionNumbers.get([2], [0, 1], [], [], [0, 1], 2)
    op = stablehlo.ScatterOp([whole.type], [whole], where, [rows], numbers)
    return _combining(op, lambda _, new: new)


def _running_sum(counts: Value, axis: int) -> Value:
    window = [size if each == axis else 1 for each, size in enumerate(shape_of(counts))]
    before = ", ".join(f"[{size - 1}, 0]" for size in window)
    padding = ir.Attribute.parse(f"dense<[{before}]> : tensor<2x2xi64>")
    op = stablehlo.ReduceWindowOp([counts.type], [counts], [number(0)], window, padding=padding)
    return _combining(op, stablehlo.add)


def _reduced(counts: Value, axes: Sequence[int], combine: Any) -> Value:
    shape = [size for axis, size in enumerate(shape_of(counts)) if axis not in axes]
    op = stablehlo.ReduceOp([reshaped_type(counts, shape)], [counts], [number(0)], axes)
    return _combining(op, combine)


def _combining(op: Any, combine: Any) -> Value:
    scalar = reshaped_type(op.result, [])
    with ir.InsertionPoint(block := op.regions[0].blocks.append(scalar, scalar)):
        stablehlo.return_([combine(*block.arguments)])
    return op.result
