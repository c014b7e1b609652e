"""Products of a single token, put in the forms that XLA runs fastest. The values are the same.

This is done as a program is compiled, so the portable one keeps the plain matmuls that other
compilers and the tensor-parallel planner look for.
"""

from __future__ import annotations

import math

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Module, Op, Value, element_of, reshaped_type, shape_of
from hloflow.ir.shard.dimensions import Product

_WORTHWHILE_ELEMENTS = 1 << 16


def speed_up(module: Module, platform: str) -> None:
    main = mlir.functions(module).get(mlir.ENTRY)
    for op in mlir.operations(mlir.body(main)) if main and platform in ("cpu", "cuda") else ():
        if op.name == "stablehlo.dot_general" and "algorithm" not in op.attributes:
            spare_copy(op)


def spare_copy(op: Op) -> None:
    """Rewrite one product, if that saves a copy of its weight."""
    if all(mlir.static_type(value.type) for value in (*op.operands, op.result)):
        with ir.InsertionPoint(op), op.location:
            if (made := _by_rows(op)) is not None:
                edits.replace(op, [edits.reshape(made, shape_of(op.result))])


def _by_rows(op: Op) -> Value | None:
    """A token times a bf16 weight, which XLA's matmul on a CPU or a GPU would first copy into f32.

    An f16 weight is copied in this form too, so it is left alone.
    """
    token, weight = op.operands
    product, shape = Product.of(op), shape_of(weight)
    if (widening := edits.made_by(weight, "convert")) is not None and element_of(weight) == "f32":
        weight = widening.operands[0]
    if len(shape) != 2 or edits.producer(weight) is not None:
        return None
    if (element_of(weight), element_of(op.result)) != ("bf16", "f32"):
        return None
    if product.batch[1] or product.contracted[1] != [1] or math.prod(shape) < _WORTHWHILE_ELEMENTS:
        return None
    if math.prod(shape_of(token)) != shape[1] or element_of(token) not in ("f32", "bf16"):
        return None
    return summed(token, weight, 1)


def summed(token: Value, weight: Value, axis: int) -> Value:
    """A token times a matrix, along the matrix's `axis`, as a sum of terms in f32."""
    shape = shape_of(weight)
    rows, width = shape[1 - axis], shape[axis]
    zero = stablehlo.constant(ir.Attribute.parse("dense<0.0> : tensor<f32>"))
    vector = stablehlo.convert(reshaped_type(zero, [width]), edits.reshape(token, [width]))
    wide = reshaped_type(zero, shape)
    terms = stablehlo.multiply(
        stablehlo.broadcast_in_dim(wide, vector, [axis]), stablehlo.convert(wide, weight)
    )
    total = stablehlo.ReduceOp([reshaped_type(zero, [rows])], [terms], [zero], [axis])
    block = total.regions[0].blocks.append(zero.type, zero.type)
    with ir.InsertionPoint(block):
        stablehlo.return_([stablehlo.add(*block.arguments)])
    return total.result
