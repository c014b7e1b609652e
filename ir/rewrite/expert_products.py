"""Some tokens times one expert's weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.codes import Codes, Decoded
from hloflow.ir.edits import number
from hloflow.ir.mlir import Op, Value, element_of, reshaped_type, shape_of
from hloflow.ir.rewrite import one_token, packed_products
from hloflow.ir.rewrite.expert_stacks import one_of
from hloflow.ir.rewrite.routing import ExpertProduct, stored
from hloflow.ir.shard.dimensions import Product

_BLOCK, _ONE_CORE_BLOCK = (1 << 18, 256), (1 << 15, 8)
"""The most elements in a block of a stacked weight, and its least width.

A CPU copies what it slices, so it takes no more than stays in its cache. XLA gives a small block
to one core. For one token in f32 that is up to twice as fast as passing the copy between cores.
"""


@dataclass(frozen=True)
class Products:
    platform: str
    sharded: bool

    def by_one(self, projection: ExpertProduct, expert: Value, tokens: Value) -> Value:
        """Tokens x features in, and the same out."""
        if projection.rows:
            return self._by_case(projection.rows, expert, tokens)
        op, weight = projection.op, projection.op.operands[1]
        own = partial(one_of, row=lambda stack: edits.at(self._in_loop(stack, expert), [expert]))
        if (stack := stored(weight)) is not None:
            return self._sliced(op, stack, _summed_axis(op), expert, tokens)
        if (packed := Decoded.behind(weight)) and packed.order[_summed_axis(op)] == 2:
            return self._packed(op, packed.codes.one(own), tokens)
        made = self._times(op, tokens, own(weight), _summed_axis(op) - 1)
        return stablehlo.convert(_rows_like(op, tokens), made)

    def _by_case(self, rows: Sequence[Value], expert: Value, tokens: Value) -> Value:
        """Experts that are arguments of their own get a branch each."""
        made = reshaped_type(rows[0], [shape_of(tokens)[0], shape_of(rows[0])[1]])
        case = stablehlo.CaseOp([made], expert, len(rows))
        for region, row in zip(case.regions, rows, strict=True):
            with ir.InsertionPoint(region.blocks.append()):
                stablehlo.return_([_remade(row, partial(self._again, tokens=tokens))])
        for product in mlir.find(case.operation, "stablehlo.dot_general"):
            if stored(product.operands[1]) is None:  # It was packed, and is in its best form.
                continue
            if self.platform == "cpu":  # Or two products would share a copy of the tokens.
                with ir.InsertionPoint(product):
                    product.operands[0] = _tied(*product.operands)
            if self.platform in ("cpu", "cuda"):
                one_token.spare_copy(product)
        return case.result

    def _again(self, op: Op, tokens: Value) -> Value:
        """An expert's own product, for other tokens."""
        weight = op.operands[1]
        if packed := Decoded.behind(weight):
            return self._packed(op, packed.codes, tokens)
        return edits.remade(op, _rows_like(op, tokens), [tokens, _retyped(weight, stored(weight))])

    def _packed(self, op: Op, codes: Codes, tokens: Value) -> Value:
        if self.platform == "cpu" and not self.sharded:
            made = packed_products.product(tokens, codes, "cpu")
        else:
            weight = stablehlo.convert(reshaped_type(op.operands[1], codes.shape), codes.decoded())
            made = self._times(op, tokens, weight, 1)
        return stablehlo.convert(_rows_like(op, tokens), made)

    def _sliced(self, op: Op, stack: Value, axis: int, expert: Value, tokens: Value) -> Value:
        """`axis` is the stack's that is summed over."""
        sizes, free = [1, *shape_of(stack)[1:]], 3 - axis
        if self.platform == "cpu" and not self.sharded:
            only_copied = (shape_of(tokens)[0], axis, element_of(stack)) == (1, 2, "f32")
            most, narrowest = _ONE_CORE_BLOCK if only_copied else _BLOCK
            sizes[free] = min(sizes[free], max(most // sizes[axis], narrowest))

        def block(start: Value) -> Value:
            starts = [expert, *(start if each == free else number(0) for each in (1, 2))]
            part = stablehlo.dynamic_slice(self._in_loop(stack, start, expert), starts, sizes)
            weight = _retyped(op.operands[1], edits.reshape(part, sizes[1:]))
            made = self._times(op, tokens, weight, axis - 1)
            return stablehlo.convert(reshaped_type(op.result, shape_of(made)), made)

        def fill(turn: Value, made: Value) -> Value:
            start = stablehlo.multiply(turn, number(sizes[free]))
            return stablehlo.dynamic_update_slice(made, block(start), [number(0), start])

        # A block that would overhang is moved back by both slices alike.
        blocks = math.ceil(shape_of(stack)[free] / sizes[free])
        return edits.fill(blocks, _rows_like(op, tokens), fill) if blocks > 1 else block(number(0))

    def _in_loop(self, stack: Value, *indices: Value) -> Value:
        """Unless it is tied to them, a CPU upcasts all the experts ahead of the loop."""
        return _tied(stack, *indices) if self.platform == "cpu" else stack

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


def _retyped(weight: Value, part: Value) -> Value:
    """A part of `stored(weight)`, in the weight's type."""
    if (op := edits.producer(weight)) is None or weight == stored(weight):
        return part
    return edits.remade(op, reshaped_type(weight, shape_of(part)), [_retyped(op.operands[0], part)])


def _summed_axis(op: Op) -> int:
    return Product.of(op).contracted[1][0]


def _tied(value: Value, *others: Value) -> Value:
    """`value`, which XLA now takes to depend on the others."""
    return stablehlo.OptimizationBarrierOp([value, *others]).results[0]


def _remade(row: Value, product: Callable[[Op], Value]) -> Value:
    """The ops that make `row`, around another `product`."""
    op = row.owner.operation
    if op.name == "stablehlo.dot_general":
        return product(op)
    first, *more = (_remade(each, product) for each in op.operands)
    if more:
        return stablehlo.concatenate([first, *more], 1)
    return stablehlo.convert(reshaped_type(row, shape_of(first)), first)
