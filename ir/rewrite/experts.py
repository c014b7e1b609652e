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
from hloflow.ir.codes import Decoded
from hloflow.ir.edits import at, number
from hloflow.ir.mlir import Module, Op, Value, reshaped_type, shape_of
from hloflow.ir.rewrite import one_token, packed_products
from hloflow.ir.rewrite.expert_stacks import Stacks, alike
from hloflow.ir.rewrite.routing import ExpertProduct, Routing, projections, routings, stored
from hloflow.ir.shard.dimensions import Product

_LARGEST_SHARE = 0.5
"""Of the experts, that all the tokens may choose. A weight is read once for each choice of it."""

_BLOCK_ELEMENTS, _NARROWEST_BLOCK = 1 << 18, 256
"""A CPU copies what it slices from stacked weights, so it takes no more than stays in its cache."""


def speed_up(module: Module, platform: str) -> None:
    """A GPU's host waits for the device at each branch, so there the experts are stacked.

    That is done for any number of tokens, so that all functions share one copy of the weights.
    """
    if not (main := mlir.functions(module).get(mlir.ENTRY)):
        return
    stacks = Stacks(module)
    for routing in list(routings(mlir.body(main))):
        few = routing.tokens * routing.each <= _LARGEST_SHARE * routing.experts
        router = edits.producer(routing.choices)
        for projection in projections(routing) if few or platform == "cuda" else ():
            op, rows = projection.op, projection.rows
            # A dynamic size is negative.
            if min(routing.each, *shape_of(op.result), *shape_of(projection.taken)) <= 0:
                continue
            own = stacks if platform == "cuda" and len(rows) > 1 and _stackable(rows) else None
            with ir.InsertionPoint(op), op.location:
                if few and (not router or router.is_before_in_block(op)):
                    op.result.replace_all_uses_with(
                        _chosen_rows(routing, projection, platform, own)
                    )
                elif own:
                    op.result.replace_all_uses_with(_for_all(rows, projection.taken, own))
    stacks.replace_members()


def _operands(rows: Sequence[Value]) -> list[Sequence[Value]]:
    """For each operand of the ops that make `rows`, every expert's own."""
    return list(zip(*(row.owner.operands for row in rows), strict=True))


def _stackable(rows: Sequence[Value]) -> bool:
    ops = [row.owner.operation for row in rows]
    if len({(op.name, len(op.operands), op.result.type) for op in ops}) > 1:
        return False
    if ops[0].name != "stablehlo.dot_general":
        return all(map(_stackable, _operands(rows)))
    weights, axes = _operands(rows)[1], {op.attributes["dot_dimension_numbers"] for op in ops}
    return len(axes) == 1 and len(set(map(stored, weights)) - {None}) != 1 and alike(weights)


def _for_all(rows: Sequence[Value], taken: Value, stacks: Stacks) -> Value:
    """Every expert's row, by one batched product, since a library would copy a slice."""
    op, count = rows[0].owner.operation, len(rows)
    made = reshaped_type(rows[0], [count, *shape_of(rows[0])])
    if op.name != "stablehlo.dot_general":
        parts = [_for_all(each, taken, stacks) for each in _operands(rows)]
        return stablehlo.concatenate(parts, 2) if parts[1:] else stablehlo.convert(made, parts[0])
    weights = _operands(rows)[1]
    if stored(weights[0]) is None:  # Decoding a packed weight reads its slice in place.
        stacks.chosen(weights, number(0))  # Only to have its parts stacked.
        return stablehlo.concatenate([edits.reshape(row, [1, *shape_of(row)]) for row in rows], 0)
    if len(shape := shape_of(taken)) == 2:
        taken = stablehlo.broadcast_in_dim(reshaped_type(taken, [count, *shape]), taken, [1, 2])
    stack = stacks.of(list(map(stored, weights)))
    stack = stablehlo.convert(reshaped_type(weights[0], shape_of(stack)), stack)
    [axis] = Product.of(op).contracted[1]
    numbers = stablehlo.DotDimensionNumbers.get([0], [0], [2], [axis + 1])
    return edits.remade(op, made, [taken, stack], dot_dimension_numbers=numbers)


def _tied(value: Value, other: Value) -> Value:
    """`value`, which XLA now takes to depend on `other`."""
    return stablehlo.OptimizationBarrierOp([value, other]).results[0]


def _chosen_rows(
    routing: Routing, projection: ExpertProduct, platform: str, stacks: Stacks | None
) -> Value:
    """A loop over the choices, which fills in one row for each. The others stay zero.

    A GPU's host would run the loop, outside any CUDA graph, so there it is unrolled.
    """
    count, result = routing.tokens * routing.each, projection.op.result
    cpu = platform == "cpu"
    step = width = shape_of(result)[2]
    packed = None if projection.rows else Decoded.behind(projection.op.operands[1])
    if cpu and not projection.rows and not packed:
        step = min(width, max(_BLOCK_ELEMENTS // shape_of(projection.taken)[2], _NARROWEST_BLOCK))
    blocks = math.ceil(width / step)  # One that would overhang is moved back by both slices alike.
    flat = edits.reshape(routing.choices, [count])
    choices = stablehlo.convert(mlir.tensor_type("int32", [count]), flat)

    def fill(turn: Value, rows: Value) -> Value:
        choice = stablehlo.divide(turn, number(blocks))
        start = stablehlo.multiply(stablehlo.remainder(turn, number(blocks)), number(step))
        expert = stablehlo.clamp(number(0), at(choices, [choice]), number(routing.experts - 1))
        place = [expert, stablehlo.divide(choice, number(routing.each))]
        token = at(projection.taken, place if len(shape_of(projection.taken)) == 3 else place[1:])
        token = edits.reshape(token, [1, *shape_of(token)])
        if stacks:
            row = _by_index(projection.rows, expert, token, stacks)
        elif projection.rows:
            row = _by_case(projection.rows, expert, token, platform)
        elif packed:
            row = packed_products.product(token, packed.codes.at(expert), platform)
        else:
            row = _from_stack(projection.op, expert, token, (start, step), cpu)
        row = edits.reshape(row, [1, 1, step])
        return stablehlo.dynamic_update_slice(rows, row, [*place, start])

    if platform != "cuda":
        return edits.fill(count * blocks, result.type, fill)
    made = edits.full(result, 0)
    for turn in range(count):
        made = fill(number(turn), made)
    return made


def _by_index(rows: Sequence[Value], expert: Value, token: Value, stacks: Stacks) -> Value:
    """`rows[expert]` for a single token. The slice of each stack is fused into a sum."""
    op, made = rows[0].owner.operation, reshaped_type(rows[0], [1, shape_of(rows[0])[1]])
    if op.name != "stablehlo.dot_general":
        parts = [_by_index(each, expert, token, stacks) for each in _operands(rows)]
        return edits.remade(op, made, parts)
    weight = stacks.chosen(_operands(rows)[1], expert)
    if packed := Decoded.behind(weight):
        row = packed_products.product(token, packed.codes, "cuda")
    else:
        row = one_token.summed(token, weight, Product.of(op).contracted[1][0])
    return stablehlo.convert(made, edits.reshape(row, made.shape))


def _by_case(rows: Sequence[Value], expert: Value, token: Value, platform: str) -> Value:
    case = stablehlo.CaseOp([reshaped_type(rows[0], [1, shape_of(rows[0])[1]])], expert, len(rows))
    for region, row in zip(case.regions, rows, strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            stablehlo.return_([_for_one(row, token, platform)])
    for product in mlir.find(case.operation, "stablehlo.dot_general"):
        if stored(product.operands[1]) is None:  # It was packed, and is already in its best form.
            continue
        if platform == "cpu":  # Or two products would share a copy of the token for every row.
            with ir.InsertionPoint(product):
                product.operands[0] = _tied(*product.operands)
        if platform in ("cpu", "cuda"):
            one_token.spare_copy(product)
    return case.result


def _for_one(row: Value, token: Value, platform: str) -> Value:
    """The ops that make `row`, again for a single token."""
    op, made = row.owner.operation, reshaped_type(row, [1, shape_of(row)[1]])
    if op.name == "stablehlo.dot_general":
        if packed := Decoded.behind(weight := op.operands[1]):
            return stablehlo.convert(made, packed_products.product(token, packed.codes, platform))
        cast = stablehlo.convert(weight.type, stored(weight)) if edits.producer(weight) else weight
        return edits.remade(op, made, [token, cast])
    return edits.remade(op, made, [_for_one(operand, token, platform) for operand in op.operands])


def _from_stack(op: Op, expert: Value, token: Value, block: tuple[Value, int], cpu: bool) -> Value:
    """A `block` of one row: where it starts, and its width."""
    product, weights = Product.of(op), stored(op.operands[1])
    [axis], [free] = product.contracted[1], product.free[1]
    starts, sizes = [expert, number(0), number(0)], [1, *shape_of(weights)[1:]]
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
