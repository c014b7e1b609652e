"""A half-precision program in f32 that never holds a weight in f32, whatever its width.

Its weights stay as they are stored, and a wide product upcasts a block of one at a time. A block
is still in the CPU's cache when it is multiplied, so this is as fast as having them all in f32.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import codes, edits, mlir
from hloflow.ir.mlir import Op, Value, element_of, reshaped_type, shape_of
from hloflow.ir.rewrite import retype, routing
from hloflow.ir.shard.dimensions import Product

BLOCK_ELEMENTS, FEWEST_ROWS = 1 << 20, 256

PASSED_AS = {"bfloat16": "uint16", "float16": "float16"}
"""XLA's CPU back end would upcast a whole bf16 weight before slicing it, so it gets the bits."""


def widen_in_blocks(program: bytes, weights: Collection[int]) -> bytes:
    """The arguments at `weights` are half-precision ones, and are to be `PASSED_AS`."""
    with mlir.parsed(program) as module:
        block = mlir.main_block(module)
        stored = {n: mlir.spec_of("a weight", block.arguments[n].type).dtype for n in weights}
        retype.widen(module)
        products = (each for own in routing.routings(block) for each in routing.projections(own))
        routed = {routing.stored(each.op.operands[1]) for each in products if each.is_plain_stack}
        for position, dtype in stored.items():
            weight = block.arguments[position]
            narrow = mlir.tensor_type(PASSED_AS[dtype], shape_of(weight))
            cast = edits.change_type(weight, narrow, ir.InsertionPoint.at_block_begin(block))
            if weight in routed:  # The compiler takes blocks of the experts that were chosen.
                with ir.InsertionPoint(cast):
                    half = mlir.tensor_type(dtype, shape_of(weight))
                    if half != narrow:
                        cast.operands[0] = stablehlo.bitcast_convert(half, weight)
                continue
            _follow(cast.result, weight, range(len(shape_of(weight))))
            with ir.InsertionPoint(cast):
                edits.replace(cast, [_upcast(weight)])
        edits.refresh_signature(mlir.main(module))
        return mlir.to_bytecode(module)


def _upcast(narrow: Value) -> Value:
    return codes.as_f32(narrow) if element_of(narrow) == "f16" else codes.from_high_bits(narrow, 16)


def _follow(wide: Value, narrow: Value, order: Sequence[int]) -> None:
    """`wide` is `narrow`, upcast and transposed by `order`. Its users may need only part of it."""
    untouched = list(order) == sorted(order)
    for user, side in edits.users(wide):
        if not any(map(edits.is_used, user.results)):
            continue
        if user.name == "stablehlo.convert" and user.result.type == wide.type:
            _follow(user.result, narrow, order)
        elif user.name == "stablehlo.transpose":
            _follow(user.result, narrow, [order[d] for d in user.attributes["permutation"]])
        elif user.name in ("stablehlo.reshape", "stablehlo.gather") and untouched and not side:
            shape, operands = shape_of(user.result), [narrow, *list(user.operands)[1:]]
            with ir.InsertionPoint(user), user.location:
                moved = edits.remade(user, reshaped_type(narrow, shape), operands)
                _follow(user.result, moved, range(len(shape)))
                user.result.replace_all_uses_with(_upcast(moved))
        elif user.name == "stablehlo.dot_general":
            _in_blocks(user, side, narrow, order)


def _in_blocks(op: Op, side: int, narrow: Value, order: Sequence[int]) -> None:
    product, shape = Product.of(op), shape_of(op.operands[side])
    axis = max(product.free[side], key=shape.__getitem__, default=None)
    if axis is None or element_of(op.result) != "f32" or not math.prod(shape):
        return
    rows = max(BLOCK_ELEMENTS * shape[axis] // math.prod(shape), FEWEST_ROWS)
    if 2 * rows > shape[axis]:
        return
    made_axis, stored_axis = product.result_dimension(side, axis), order[axis]

    def along(sizes: Sequence[Any], at: object, size: Any) -> list[Any]:
        return [size if d == at else each for d, each in enumerate(sizes)]

    def fill(turn: Value, made: Value) -> Value:
        """A last block that would overhang is moved back by both slices alike."""
        start, zero = stablehlo.multiply(turn, edits.number(rows)), edits.number(0)
        stored, result = shape_of(narrow), shape_of(made)
        starts = along([zero] * len(stored), stored_axis, start)
        block = stablehlo.dynamic_slice(narrow, starts, along(stored, stored_axis, rows))
        operands = along(op.operands, side, stablehlo.transpose(_upcast(block), list(order)))
        part = edits.remade(op, reshaped_type(made, along(result, made_axis, rows)), operands)
        place = along([zero] * len(result), made_axis, start)
        return stablehlo.dynamic_update_slice(made, part, place)

    with ir.InsertionPoint(op), op.location:
        filled = edits.fill(math.ceil(shape[axis] / rows), op.result.type, fill)
    op.result.replace_all_uses_with(filled)  # XLA drops what is then unused.
