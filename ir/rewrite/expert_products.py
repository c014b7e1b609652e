"""Some tokens times one expert's weights, or each expert's tokens times its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.codes import Codes, Decoded
from hloflow.ir.edits import number
from hloflow.ir.mlir import Op, Value, element_of, reshaped_type, shape_of
from hloflow.ir.rewrite import one_token, packed_products
from hloflow.ir.rewrite.expert_stacks import Stacks, alike
from hloflow.ir.rewrite.routing import ExpertProduct, stored
from hloflow.ir.shard.dimensions import Product

_BLOCK_ELEMENTS, _NARROWEST_BLOCK = 1 << 18, 256
"""A CPU copies what it slices from stacked weights, so it takes no more than stays in its cache."""


@dataclass(frozen=True)
class Products:
    platform: str
    sharded: bool
    stacks: Stacks | None
    """Without these, experts that are stored one by one get a branch each."""

    def by_one(self, projection: ExpertProduct, expert: Value, tokens: Value) -> Value:
        """Tokens x features in, and the same out."""
        op, rows = projection.op, projection.rows
        if not rows:
            return self._from_stack(op, expert, tokens)
        if not (stacks := self._stacks_for(rows)):
            return self._by_case(rows, expert, tokens)

        def chosen(product: Op, weights: Sequence[Value]) -> Value:
            if stored(weights[0]) is not None:
                stack = stacks.of(list(map(stored, weights)))
                return self._sliced(product, stack, _summed_axis(product) + 1, expert, tokens)
            return self._again(product, stacks.chosen(weights, expert), tokens)

        return _remade(rows, chosen)

    def can_batch(self, projection: ExpertProduct) -> bool:
        """A packed weight can't: all the experts would be decoded into memory at once."""
        rows = projection.rows
        plain = all(stored(op.operands[1]) is not None for op in _products_in(projection))
        return plain and (not rows or self._stacks_for(rows) is not None)

    def by_each(self, projection: ExpertProduct, tokens: Value) -> Value:
        """One batched product, of experts x tokens x features, which reads a stack in place."""

        def batched(op: Op, weights: Sequence[Value]) -> Value:
            stack, axis = weights[0], _summed_axis(op)
            if projection.rows:
                assert self.stacks
                stack, axis = self.stacks.of(list(map(stored, weights))), axis + 1
                stack = stablehlo.convert(reshaped_type(weights[0], shape_of(stack)), stack)
            made = reshaped_type(op.result, [*shape_of(tokens)[:2], shape_of(op.result)[-1]])
            numbers = stablehlo.DotDimensionNumbers.get([0], [0], [2], [axis])
            return edits.remade(op, made, [tokens, stack], dot_dimension_numbers=numbers)

        return _remade(projection.rows or [projection.op.result], batched)

    def _stacks_for(self, rows: Sequence[Value]) -> Stacks | None:
        return self.stacks if len(rows) > 1 and _stackable(rows) else None

    def _from_stack(self, op: Op, expert: Value, tokens: Value) -> Value:
        if packed := Decoded.behind(op.operands[1]):
            return self._packed(op, packed.codes.at(expert), tokens)
        return self._sliced(op, stored(op.operands[1]), _summed_axis(op), expert, tokens)

    def _by_case(self, rows: Sequence[Value], expert: Value, tokens: Value) -> Value:
        made = reshaped_type(rows[0], [shape_of(tokens)[0], shape_of(rows[0])[1]])
        case = stablehlo.CaseOp([made], expert, len(rows))
        for region, row in zip(case.regions, rows, strict=True):
            with ir.InsertionPoint(region.blocks.append()):
                stablehlo.return_([_remade([row], lambda op, w: self._again(op, w[0], tokens))])
        for product in mlir.find(case.operation, "stablehlo.dot_general"):
            if stored(product.operands[1]) is None:  # It was packed, and is in its best form.
                continue
            if self.platform == "cpu":  # Or two products would share a copy of the tokens.
                with ir.InsertionPoint(product):
                    product.operands[0] = _tied(*product.operands)
            if self.platform in ("cpu", "cuda"):
                one_token.spare_copy(product)
        return case.result

    def _again(self, op: Op, weight: Value, tokens: Value) -> Value:
        """An expert's own product, for other tokens."""
        if packed := Decoded.behind(weight):
            return self._packed(op, packed.codes, tokens)
        if edits.producer(weight):
            weight = stablehlo.convert(weight.type, stored(weight))
        return edits.remade(op, _rows_like(op, tokens), [tokens, weight])

    def _packed(self, op: Op, codes: Codes, tokens: Value) -> Value:
        if self.platform == "cpu" and not self.sharded:
            made = packed_products.product(tokens, codes, "cpu")
        else:
            weight = stablehlo.convert(reshaped_type(op.operands[1], codes.shape), codes.decoded())
            made = self._times(op, tokens, weight, 1)
        return stablehlo.convert(_rows_like(op, tokens), made)

    def _sliced(self, op: Op, stack: Value, axis: int, expert: Value, tokens: Value) -> Value:
        """`axis` is the stack's that is summed over."""
        sizes, free, cpu = [1, *shape_of(stack)[1:]], 3 - axis, self.platform == "cpu"
        if cpu and not self.sharded:
            sizes[free] = min(sizes[free], max(_BLOCK_ELEMENTS // sizes[axis], _NARROWEST_BLOCK))

        def block(start: Value) -> Value:
            starts = [expert, *(start if each == free else number(0) for each in (1, 2))]
            # Unless it is tied, a CPU upcasts all the experts ahead of the loop.
            part = stablehlo.dynamic_slice(
                _tied(stack, start, expert) if cpu else stack, starts, sizes
            )
            weight = edits.reshape(part, sizes[1:])
            weight = stablehlo.convert(reshaped_type(op.operands[1], sizes[1:]), weight)
            made = self._times(op, tokens, weight, axis - 1)
            return stablehlo.convert(reshaped_type(op.result, shape_of(made)), made)

        def fill(turn: Value, made: Value) -> Value:
            start = stablehlo.multiply(turn, number(sizes[free]))
            return stablehlo.dynamic_update_slice(made, block(start), [number(0), start])

        # A block that would overhang is moved back by both slices alike.
        blocks = math.ceil(shape_of(stack)[free] / sizes[free])
        return edits.fill(blocks, _rows_like(op, tokens), fill) if blocks > 1 else block(number(0))

    def _times(self, op: Op, tokens: Value, weight: Value, axis: int) -> Value:
        """In f32, with the precision that `op` asks for."""
        shape = [shape_of(tokens)[0], shape_of(weight)[1 - axis]]
        if shape[0] == 1 and self.platform != "cpu":
            # The slice is fused into a sum, where a library's matmul would need a copy.
            return edits.reshape(one_token.summed(tokens, weight, axis), shape)
        if self.platform == "cpu" and (shape[0] == 1 or element_of(weight) != "bf16"):
            tokens, weight = edits.convert(tokens, "float32"), edits.convert(weight, "float32")
        numbers = stablehlo.DotDimensionNumbers.get([], [], [1], [axis])
        made = mlir.tensor_type("float32", shape)
        return edits.remade(op, made, [tokens, weight], dot_dimension_numbers=numbers)


def _rows_like(op: Op, tokens: Value) -> ir.Type:
    return reshaped_type(op.result, [shape_of(tokens)[0], shape_of(op.result)[-1]])


def _summed_axis(op: Op) -> int:
    return Product.of(op).contracted[1][0]


def _tied(value: Value, *others: Value) -> Value:
    """`value`, which XLA now takes to depend on the others."""
    return stablehlo.OptimizationBarrierOp([value, *others]).results[0]


def _operands(rows: Sequence[Value]) -> list[Sequence[Value]]:
    """For each operand of the ops that make `rows`, every expert's own."""
    return list(zip(*(row.owner.operands for row in rows), strict=True))


def _products_in(projection: ExpertProduct) -> list[Op]:
    """The first expert's."""
    ops = [projection.rows[0].owner.operation if projection.rows else projection.op]
    for op in ops:  # The list grows as they are found.
        ops += [] if op.name == "stablehlo.dot_general" else map(edits.producer, op.operands)
    return [op for op in ops if op.name == "stablehlo.dot_general"]


def _stackable(rows: Sequence[Value]) -> bool:
    ops = [row.owner.operation for row in rows]
    if len({(op.name, len(op.operands), op.result.type) for op in ops}) > 1:
        return False
    if ops[0].name != "stablehlo.dot_general":
        return all(map(_stackable, _operands(rows)))
    weights, axes = _operands(rows)[1], {op.attributes["dot_dimension_numbers"] for op in ops}
    return len(axes) == 1 and len(set(map(stored, weights)) - {None}) != 1 and alike(weights)


def _remade(rows: Sequence[Value], product: Callable[[Op, Sequence[Value]], Value]) -> Value:
    """The ops that make `rows`, around another `product`, which gets every expert's weight."""
    op = rows[0].owner.operation
    if op.name == "stablehlo.dot_general":
        return product(op, _operands(rows)[1])
    first, *more = (_remade(each, product) for each in _operands(rows))
    if more:
        return stablehlo.concatenate([first, *more], len(shape_of(first)) - 1)
    return stablehlo.convert(reshaped_type(rows[0], shape_of(first)), first)
