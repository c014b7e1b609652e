"""Tokens multiplied by the experts that they chose, and no others. The values are the same.

This is done as a program is compiled, so the portable one keeps the plain products that other
compilers and the tensor-parallel planner look for.
"""

from __future__ import annotations

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.edits import at, number
from hloflow.ir.mlir import Module, Op, Value, reshaped_type, shape_of
from hloflow.ir.rewrite.expert_products import Products
from hloflow.ir.rewrite.expert_tiles import tiled
from hloflow.ir.rewrite.routing import ExpertProduct, Routing, projections, routings, summing
from hloflow.ir.shard import shardings

_LARGEST_SHARE, _MOST_CHOICES = 0.5, 64
"""Of the experts, that the tokens of a call may choose, for each choice to get its own product."""


def speed_up(module: Module, platform: str) -> None:
    if not (main := mlir.functions(module).get(mlir.ENTRY)):
        return
    sharded = shardings.partitions(module) > 1
    for routing in list(routings(mlir.body(main))):
        if min(routing.each, *shape_of(routing.select.result)) <= 0:  # A dynamic size is negative.
            continue
        if sharded:
            _unconstrain(routing)
        found = [each for each in projections(routing) if min(shape_of(each.taken)) > 0]
        _rewrite(routing, found, Products(platform, sharded))


def _rewrite(routing: Routing, found: list[ExpertProduct], products: Products) -> None:
    # A GPU can't batch packed experts, and its host would have to run a loop over them.
    unrolled = products.platform == "cuda" and not all(each.is_plain_stack for each in found)
    most = min(routing.experts * (2 if unrolled else _LARGEST_SHARE), _MOST_CHOICES)
    if routing.tokens * routing.each <= max(routing.each, most):
        router = edits.producer(routing.choices)
        for each in found:
            if not router or router.is_before_in_block(each.op):
                with ir.InsertionPoint(each.op), each.op.location:
                    each.op.result.replace_all_uses_with(_chosen_rows(routing, each, products))
    elif found and (total := summing(routing)):
        with ir.InsertionPoint(total), total.location:
            rows = tiled(routing, found, products)
            summed = reshaped_type(total.operands[0], shape_of(rows))
            total.operands[0] = stablehlo.convert(summed, rows)


def _unconstrain(routing: Routing) -> None:
    """The planner says how the values between the router and the sum are split. They will go."""
    router, pending, seen = edits.producer(routing.choices), [routing.select], set[Op]()
    while pending:
        made = filter(None, map(edits.producer, pending.pop().operands))
        new = {op for op in made if not router or router.is_before_in_block(op)} - seen
        seen |= new
        pending += new
    for op in (op for op in seen if op.name in shardings.CONSTRAINTS):
        edits.replace(op, list(op.operands))


def _chosen_rows(routing: Routing, projection: ExpertProduct, products: Products) -> Value:
    """A loop over the choices, which fills in one row for each. The others stay zero.

    A GPU's host would run the loop, outside any CUDA graph, so there it is unrolled.
    """
    count, result = routing.tokens * routing.each, projection.op.result
    choices = edits.convert(edits.reshape(routing.choices, [count]), "int32")

    def fill(choice: Value, rows: Value) -> Value:
        expert = stablehlo.clamp(number(0), at(choices, [choice]), number(routing.experts - 1))
        place = [expert, stablehlo.divide(choice, number(routing.each))]
        token = at(projection.taken, place if len(shape_of(projection.taken)) == 3 else place[1:])
        row = products.by_one(projection, expert, edits.reshape(token, [1, *shape_of(token)]))
        row = edits.reshape(row, [1, *shape_of(row)])
        return stablehlo.dynamic_update_slice(rows, row, [*place, number(0)])

    if products.platform != "cuda":
        return edits.fill(count, result.type, fill)
    made = edits.full(result, 0)
    for turn in range(count):
        made = fill(number(turn), made)
    return made
