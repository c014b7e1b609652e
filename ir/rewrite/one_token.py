"""Products of a single token, put in the forms that XLA runs fastest. The values are the same.

This is done as a program is compiled, so the portable one keeps the plain matmuls that other
compilers and the tensor-parallel planner look for.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Module, Op, Value, element_of, reshaped_type, shape_of
from hloflow.ir.shard.dimensions import Product

_WORTHWHILE_ELEMENTS = 1 << 16
_LANES, _PIECES = (64, 128), range(9, 15)
"""Fewer pieces leave too much to add up. With more, XLA copies a bf16 weight into f32 for them."""


def speed_up(module: Module, platform: str) -> None:
    main = mlir.functions(module).get(mlir.ENTRY)
    for op in mlir.operations(mlir.body(main)) if main and platform in ("cpu", "cuda") else ():
        if op.name == "stablehlo.dot_general" and "algorithm" not in op.attributes:
            spare_copy(op, cpu=platform == "cpu")


def spare_copy(op: Op, *, cpu: bool = False) -> None:
    """Rewrite one product, if that saves a copy of its weight."""
    if all(mlir.static_type(value.type) for value in (*op.operands, op.result)):
        with ir.InsertionPoint(op), op.location:
            if (made := _by_rows(op, cpu)) is not None:
                edits.replace(op, [edits.reshape(made, shape_of(op.result))])


def _by_rows(op: Op, cpu: bool) -> Value | None:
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
    fitting = (n for n in _LANES if not shape[1] % n and shape[1] // n in _PIECES)
    if cpu and (lanes := next(fitting, None)):
        return in_lanes(token, lanes, lambda start: columns(weight, start, lanes))
    return summed(_own_copy(token, weight) if cpu else token, weight, 1)


def _own_copy(token: Value, weight: Value) -> Value:
    """The same values, in ops that differ for each weight. Two products of one token would share
    its broadcast, which XLA's CPU back end then writes out, twice as large as the weight."""
    vector = edits.convert(token, "float32")
    is_nan = stablehlo.compare(vector, vector, stablehlo.ComparisonDirectionAttr.get("NE"))
    marked = stablehlo.add(vector, edits.full(vector, ir.BlockArgument(weight).arg_number + 1))
    return stablehlo.select(is_nan, marked, vector)


def columns(matrix: Value, start: int, count: int) -> Value:
    return stablehlo.slice(matrix, [0, start], [shape_of(matrix)[0], start + count], [1, 1])


def in_lanes(token: Value, lanes: int, piece: Callable[[int], Value]) -> Value:
    """A token times a matrix, of which `piece` gives so many columns from a start, in f32.

    The pieces' terms are added lane by lane. XLA's CPU back end makes one vector loop of that,
    which reads each weight once and is shared among the cores, unlike its sum over a row.
    """
    width = math.prod(shape_of(token))
    vector, terms = edits.convert(edits.reshape(token, [width]), "float32"), []
    for start in range(0, width, lanes):
        own = edits.convert(piece(start), "float32")
        factors = stablehlo.slice(vector, [start], [start + lanes], [1])
        terms.append(stablehlo.multiply(own, stablehlo.broadcast_in_dim(own.type, factors, [1])))
    total = functools.reduce(stablehlo.add, terms)
    # XLA would turn a product with known ones into a sum, and take the loop apart for it.
    ones = stablehlo.optimization_barrier([edits.full(factors, 1)])
    numbers = stablehlo.DotDimensionNumbers.get([], [], [1], [0])
    return stablehlo.dot_general(reshaped_type(total, shape_of(total)[:1]), total, ones, numbers)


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
