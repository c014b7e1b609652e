"""Attention against a cache, put in the form that XLA runs fastest. The values are the same.

This is done as a program is compiled, so the portable one keeps the plain products that other
compilers and the tensor-parallel planner look for.
"""

from __future__ import annotations

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Module, Op, Value, reshaped_type, shape_of
from hloflow.ir.shard.dimensions import Product


def speed_up(module: Module) -> None:
    main = mlir.functions(module).get(mlir.ENTRY)
    for op in mlir.operations(mlir.body(main)) if main else ():
        if op.name != "stablehlo.dot_general" or "algorithm" in op.attributes:
            continue
        if all(mlir.static_type(value.type) for value in (*op.operands, op.result)):
            with ir.InsertionPoint(op), op.location:
                if (made := _grouped(op)) is not None:
                    edits.replace(op, [edits.reshape(made, shape_of(op.result))])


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
    if len(shape) != 4 or len(shape_of(other)) != 4:
        return None
    if product.batch != ([0, 1], [0, 1]) or product.contracted != ([3], [2]):
        return None
    summed = 2
    if (turn := edits.made_by(other, "transpose")) is not None:
        if list(turn.attributes["permutation"]) != [0, 1, 3, 2]:
            return None
        other, summed = turn.operands[0], 3
    merge = edits.made_by(other, "reshape")
    repeat = None if merge is None else edits.made_by(merge.operands[0], "broadcast_in_dim")
    if repeat is None or len(repeated := shape_of(repeat.result)) != 5:
        return None
    batch, heads, copies, *rest = repeated
    source, places = repeat.operands[0], list(repeat.attributes["broadcast_dimensions"])
    sizes = dict(zip(places, shape_of(source), strict=True))
    kept = [sizes.get(dimension, 1) for dimension in range(5)] == [batch, heads, 1, *rest]
    if not kept or places != sorted(places) or shape_of(other) != [batch, heads * copies, *rest]:
        return None
    query = edits.reshape(query, [batch, heads, copies * shape[2], shape[3]])
    made = [batch, heads, copies * shape[2], shape_of(op.result)[3]]
    return _dot(op, query, edits.reshape(source, [batch, heads, *rest]), [0, 1], (3, summed), made)
