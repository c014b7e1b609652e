"""Products by a bf16 weight, in the form for which XLA's CPU back end doesn't copy the weight.

Asked for a bf16 result, it first makes an f32 copy of each operand, multiplies those, and rounds.
Asked for an f32 one, it takes the weight where it lies. Rounding that gives the same values.
"""

from __future__ import annotations

import math

from jaxlib.mlir import ir

from hloflow.ir import edits, mlir, stacks
from hloflow.ir.mlir import Module, Value, element_of, shape_of
from hloflow.ir.shard.dimensions import Product

_WORTHWHILE_ELEMENTS = 1 << 16


def speed_up(module: Module, platform: str) -> None:
    main = mlir.functions(module).get(mlir.ENTRY)
    for op in mlir.find(main, "stablehlo.dot_general") if main and platform == "cpu" else ():
        halves = all(element_of(value) == "bf16" for value in (*op.operands, op.result))
        if not halves or "algorithm" in op.attributes or Product.of(op).batch[0]:
            continue
        if mlir.static_type(op.result.type) and any(map(_is_large_argument, op.operands)):
            wide = mlir.tensor_type("float32", shape_of(op.result))
            edits.change_type(op.result, wide, ir.InsertionPoint.after(op), op.location)


def _is_large_argument(value: Value) -> bool:
    while (op := edits.producer(value)) is not None and stacks.rearranges(op):
        value = op.operands[0]
    return op is None and math.prod(shape_of(value)) >= _WORTHWHILE_ELEMENTS
