"""Products of a single token, put in the forms that XLA runs fastest. The values are the same.

This is done as a program is compiled, so the portable one keeps the plain matmuls that other
compilers and the tensor-parallel planner look for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Module, Op, Value, element_of, reshaped_type, shape_of
from hloflow.ir.shard.dimensions import Product

_WORTHWHILE_ELEMENTS = 1 << 16


def speed_up(module: Module, *, cpu: bool) -> None:
    main = mlir.functions(module).get(mlir.ENTRY)
    for op in mlir.operations(mlir.body(main)) if main else ():
        if op.name != "stablehlo.dot_general" or "algorithm" in op.attributes:
            continue
        if not all(mlir.static_type(value.type) for value in (*op.operands, op.result)):
            continue
        with ir.InsertionPoint(op), op.location:
            made = _grouped(op) or (_by_rows(op) if cpu else None)
            if made is not None:
                edits.replace(op, [_reshape(made, shape_of(op.result))])


def _reshape(value: Value, shape: Sequence[int]) -> Value:
    return stablehlo.reshape(reshaped_type(value, shape), value)


def _made_by(value: Value, name: str) -> Op | None:
    op = edits.producer(value)
    return op if op is not None and op.name == f"stablehlo.{name}" else None


def _dot(
    op: Op, left: Value, right: Value, batch: list[int], summed: tuple[int, int], shape: list[int]
) -> Value:
    """A product with `op`'s precision and result type."""
    numbers = stablehlo.DotDimensionNumbers.get(batch, batch, [summed[0]], [summed[1]])
    attributes = {name: op.attributes[name] for name in op.attributes}
    attributes["dot_dimension_numbers"] = numbers
    result = reshaped_type(op.result, shape)
    return edits.insert(op, op.name, [result], [left, right], **attributes).result


def _grouped(op: Op) -> Value | None:
    """Attention that reads shared keys or values where they lie, and not a copy for each head."""
    query, other = op.operands
    product, shape = Product.of(op), shape_of(query)
    if len(shape) != 4 or shape[2] != 1 or len(shape_of(other)) != 4:
        return None
    if product.batch != ([0, 1], [0, 1]) or product.contracted != ([3], [2]):
        return None
    summed = 2
    if (turn := _made_by(other, "transpose")) is not None:
        if list(turn.attributes["permutation"]) != [0, 1, 3, 2]:
            return None
        other, summed = turn.operands[0], 3
    merge = _made_by(other, "reshape")
    repeat = None if merge is None else _made_by(merge.operands[0], "broadcast_in_dim")
    if repeat is None or len(repeated := shape_of(repeat.result)) != 5:
        return None
    batch, heads, copies, *rest = repeated
    source, places = repeat.operands[0], list(repeat.attributes["broadcast_dimensions"])
    sizes = dict(zip(places, shape_of(source), strict=True))
    kept = [sizes.get(dimension, 1) for dimension in range(5)] == [batch, heads, 1, *rest]
    if not kept or places != sorted(places) or shape_of(other) != [batch, heads * copies, *rest]:
        return None
    query = _reshape(query, [batch, heads, copies, shape[3]])
    made = [batch, heads, copies, shape_of(op.result)[3]]
    return _dot(op, query, _reshape(source, [batch, heads, *rest]), [0, 1], (3, summed), made)


def _by_rows(op: Op) -> Value | None:
    """A token times a bf16 weight, which XLA's CPU matmul would first copy into f32.

    An f16 weight is copied in this form too, so it is left alone.
    """
    token, weight = op.operands
    product, shape = Product.of(op), shape_of(weight)
    if (widening := _made_by(weight, "convert")) is not None and element_of(weight) == "f32":
        weight = widening.operands[0]
    if len(shape) != 2 or edits.producer(weight) is not None:
        return None
    if (element_of(weight), element_of(op.result)) != ("bf16", "f32"):
        return None
    if product.batch[1] or product.contracted[1] != [1] or math.prod(shape) < _WORTHWHILE_ELEMENTS:
        return None
    if math.prod(shape_of(token)) != shape[1] or element_of(token) not in ("f32", "bf16"):
        return None
    rows, width = shape
    zero = stablehlo.constant(ir.Attribute.parse("dense<0.0> : tensor<f32>"))
    vector = stablehlo.convert(reshaped_type(zero, [width]), _reshape(token, [width]))
    wide = reshaped_type(zero, shape)
    terms = stablehlo.multiply(
        stablehlo.broadcast_in_dim(wide, vector, [1]), stablehlo.convert(wide, weight)
    )
    total = stablehlo.ReduceOp([reshaped_type(zero, [rows])], [terms], [zero], [1])
    block = total.regions[0].blocks.append(zero.type, zero.type)
    with ir.InsertionPoint(block):
        stablehlo.return_([stablehlo.add(*block.arguments)])
    return total.result
