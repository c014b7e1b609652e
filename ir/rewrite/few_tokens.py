"""Products of a few tokens by an f32 weight, with the weight as the left operand.

XLA's CPU back end repacks the right operand at every call, which for a few tokens costs about as
much as the product does.
"""

from __future__ import annotations

import math

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Module, Op, Value, element_of, reshaped_type, shape_of
from hloflow.ir.shard.dimensions import Product

_WORTHWHILE_ELEMENTS, _MOST_TOKENS = 1 << 16, 64


def speed_up(module: Module, platform: str) -> None:
    main = mlir.functions(module).get(mlir.ENTRY)
    for op in mlir.operations(mlir.body(main)) if main and platform == "cpu" else ():
        if op.name == "stablehlo.dot_general" and _is_of_few_tokens(op):
            (tokens, weight), shape = op.operands, shape_of(op.result)
            with ir.InsertionPoint(op), op.location:
                rows = edits.reshape(tokens, [math.prod(shape[:-1]), shape_of(weight)[1]])
                edits.replace(op, [edits.reshape(weight_first(rows, weight), shape)])


def weight_first(rows: Value, weight: Value) -> Value:
    """`rows` times the transposed `weight`. Without the barrier, XLA swaps them back."""
    turned = reshaped_type(weight, [shape_of(weight)[0], shape_of(rows)[0]])
    numbers = stablehlo.DotDimensionNumbers.get([], [], [1], [1])
    made = stablehlo.dot_general(turned, weight, rows, numbers)
    return stablehlo.transpose(stablehlo.optimization_barrier([made]), [1, 0])


def _is_of_few_tokens(op: Op) -> bool:
    values, (tokens, weight), product = (*op.operands, op.result), op.operands, Product.of(op)
    if "algorithm" in op.attributes or edits.producer(weight) is not None or product.batch[1]:
        return False
    if not all(mlir.static_type(each.type) and element_of(each) == "f32" for each in values):
        return False
    *rows, _ = shape_of(tokens) or [0]
    return (
        list(map(list, product.contracted)) == [[len(rows)], [1]]
        and len(shape_of(weight)) == 2
        and math.prod(shape_of(weight)) >= _WORTHWHILE_ELEMENTS
        and 2 <= math.prod(rows) <= _MOST_TOKENS
    )
