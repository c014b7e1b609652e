"""A few tokens multiplied by the experts that they chose, and no others. The values are the same.

This is done as a program is compiled, so the portable one keeps the plain products that other
compilers and the tensor-parallel planner look for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Module, Op, Value, reshaped_type, shape_of
from hloflow.ir.rewrite import one_token
from hloflow.ir.rewrite.routing import Projection, Routing, projections, routings, stored
from hloflow.ir.shard.dimensions import Product

_LARGEST_SHARE = 0.5
"""Of the experts, that all the tokens may choose. A weight is read once for each choice of it."""

_BLOCK_ELEMENTS, _NARROWEST_BLOCK = 1 << 18, 256
"""A CPU copies what it slices from stacked weights, so it takes no more than stays in its cache."""


def speed_up(module: Module, platform: str) -> None:
    main = mlir.functions(module).get(mlir.ENTRY)
    for routing in list(routings(mlir.body(main))) if main else ():
        if routing.tokens * routing.each > _LARGEST_SHARE * routing.experts:
            continue
        router = edits.producer(routing.choices)
        for projection in projections(routing):
            op = projection.op
            # A dynamic size is negative.
            sized = min(routing.each, *shape_of(op.result), *shape_of(projection.taken)) > 0
            if sized and (not router or router.is_before_in_block(op)):
                with ir.InsertionPoint(op), op.location:
                    op.result.replace_all_uses_with(_chosen_rows(routing, projection, platform))


def _number(value: int) -> Value:
    return stablehlo.constant(ir.Attribute.parse(f"dense<{value}> : tensor<i32>"))


def _at(value: Value, index: Sequence[Value]) -> Value:
    """`value[index]`"""
    rest = shape_of(value)[len(index) :]
    starts = [*index, *(_number(0) for _ in rest)]
    return edits.reshape(stablehlo.dynamic_slice(value, starts, [1] * len(index) + rest), rest)


def _tied(value: Value, other: Value) -> Value:
    """`value`, which XLA now takes to depend on `other`."""
    return stablehlo.OptimizationBarrierOp([value, other]).results[0]


def _chosen_rows(routing: Routing, projection: Projection, platform: str) -> Value:
    """A loop over the choices, which fills in one row for each. The others stay zero."""
    count, result = routing.tokens * routing.each, projection.op.result
    cpu = platform == "cpu"
    step = width = shape_of(result)[2]
    if cpu and not projection.rows:
        step = min(width, max(_BLOCK_ELEMENTS // shape_of(projection.taken)[2], _NARROWEST_BLOCK))
    blocks = math.ceil(width / step)  # One that would overhang is moved back by both slices alike.
    flat = edits.reshape(routing.choices, [count])
    choices = stablehlo.convert(mlir.tensor_type("int32", [count]), flat)
    zero = stablehlo.convert(reshaped_type(result, []), _number(0))
    state = [_number(0), stablehlo.broadcast_in_dim(result.type, zero, [])]
    types = [value.type for value in state]
    loop = stablehlo.WhileOp(types, state)
    test, body = (region.blocks.append(*types) for region in loop.regions)
    with ir.InsertionPoint(test):
        less = stablehlo.ComparisonDirectionAttr.get("LT")
        stablehlo.return_([stablehlo.compare(test.arguments[0], _number(count * blocks), less)])
    with ir.InsertionPoint(body):
        turn, rows = body.arguments
        choice = stablehlo.divide(turn, _number(blocks))
        start = stablehlo.multiply(stablehlo.remainder(turn, _number(blocks)), _number(step))
        expert = stablehlo.clamp(_number(0), _at(choices, [choice]), _number(routing.experts - 1))
        place = [expert, stablehlo.divide(choice, _number(routing.each))]
        token = _at(projection.taken, place if len(shape_of(projection.taken)) == 3 else place[1:])
        token = edits.reshape(token, [1, *shape_of(token)])
        if projection.rows:
            row = _by_case(projection.rows, expert, token, platform)
        else:
            row = _from_stack(projection.op, expert, token, (start, step), cpu)
        row = edits.reshape(row, [1, 1, step])
        rows = stablehlo.dynamic_update_slice(rows, row, [*place, start])
        stablehlo.return_([stablehlo.add(turn, _number(1)), rows])
    return loop.results[1]


def _by_case(rows: Sequence[Value], expert: Value, token: Value, platform: str) -> Value:
    case = stablehlo.CaseOp([reshaped_type(rows[0], [1, shape_of(rows[0])[1]])], expert, len(rows))
    for region, row in zip(case.regions, rows, strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            stablehlo.return_([_for_one(row, token)])
    for product in mlir.find(case.operation, "stablehlo.dot_general"):
        if platform == "cpu":  # Or two products would share a copy of the token for every row.
            with ir.InsertionPoint(product):
                product.operands[0] = _tied(*product.operands)
        if platform in ("cpu", "cuda"):
            one_token.spare_copy(product)
    return case.result


def _for_one(row: Value, token: Value) -> Value:
    """The ops that make `row`, again for a single token."""
    op = row.owner.operation
    if op.name == "stablehlo.dot_general":
        weight = op.operands[1]
        cast = stablehlo.convert(weight.type, stored(weight)) if edits.producer(weight) else weight
        operands = [token, cast]
    else:
        operands = [_for_one(operand, token) for operand in op.operands]
    attributes = {name: op.attributes[name] for name in op.attributes}
    made = reshaped_type(row, [1, shape_of(row)[1]])
    return ir.Operation.create(op.name, [made], operands, attributes).result


def _from_stack(op: Op, expert: Value, token: Value, block: tuple[Value, int], cpu: bool) -> Value:
    """A `block` of one row: where it starts, and its width."""
    product, weights = Product.of(op), stored(op.operands[1])
    [axis], [free] = product.contracted[1], product.free[1]
    starts, sizes = [expert, _number(0), _number(0)], [1, *shape_of(weights)[1:]]
    starts[free], sizes[free] = block
    if cpu:  # Or all the experts would be upcast ahead of the loop.
        weights = _tied(weights, expert)
    weight = edits.reshape(stablehlo.dynamic_slice(weights, starts, sizes), sizes[1:])
    weight = stablehlo.convert(reshaped_type(op.operands[1], sizes[1:]), weight)
    if not cpu:  # The slice is fused into a sum, where a library's matmul would need a copy.
        return one_token.summed(token, weight, axis - 1)
    wide = (stablehlo.convert(reshaped_type(op.result, shape_of(v)), v) for v in (token, weight))
    numbers = stablehlo.DotDimensionNumbers.get([], [], [1], [axis - 1])
    return stablehlo.dot_general(reshaped_type(op.result, [1, sizes[free]]), *wide, numbers)
