"""Recognising weights that are stacked by layer, and the ops that take one layer's slice."""

from __future__ import annotations

import math

from jaxlib.mlir import ir

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Op, Value

SLICES = ("stablehlo.dynamic_slice", "stablehlo.slice")
BARRIER = "stablehlo.optimization_barrier"

_MOVES = ("stablehlo.transpose", "stablehlo.reshape", "stablehlo.convert")
_ANNOTATIONS = ("sdy.sharding_constraint", "sdy.reshard", "Sharding")


def _takes_one_row(op: Op) -> bool:
    """Whether `op` is `operand[i:i + 1]`."""
    if op.name not in SLICES:
        return False
    whole, part = mlir.static_type(op.operands[0].type), mlir.static_type(op.result.type)
    return bool(whole and part and whole[1] and part[1] == (1, *whole[1][1:]))


def rearranges(op: Op) -> bool:
    """Whether the result has all of the first operand's elements, at most moved or cast."""
    if op.name == "stablehlo.broadcast_in_dim":
        before, after = mlir.shape_of(op.operands[0]), mlir.shape_of(op.result)
        axes = list(op.attributes["broadcast_dimensions"])
        return math.prod(before) == math.prod(after) and axes == sorted(axes)
    return op.name in _MOVES or is_annotation(op)


def is_annotation(op: Op) -> bool:
    return (mlir.call_target(op) or op.name) in _ANNOTATIONS


def indexed_axes(op: Op) -> list[int]:
    """The axes of which a slice takes one entry out of several."""
    sizes = zip(mlir.shape_of(op.operands[0]), mlir.shape_of(op.result), strict=True)
    return [axis for axis, (whole, part) in enumerate(sizes) if whole > 1 == part]


def loop_body(loop: Op) -> ir.Block:
    return loop.regions[1].blocks[0]


def convert_after_slicing(main: Op) -> None:
    """Rewrite `convert(stack)[i]` as `convert(stack[i])`, so that no whole stack is computed.

    Ops are numbered after this, and stored bundles name their values by those numbers.
    """
    for op in mlir.operations(mlir.body(main)):
        if op.name != "stablehlo.convert" or edits.producer(op.operands[0]) is not None:
            continue
        stack = op.operands[0]
        found = _only_sliced(op.result) if mlir.static_type(stack.type) else None
        if not found or not found[1]:
            continue
        carriers, slices = found
        for carrier in carriers:
            carrier.set_type(stack.type)
        for sliced in slices:
            narrow = mlir.reshaped_type(stack, sliced.result.type.shape)
            edits.change_type(sliced.result, narrow, ir.InsertionPoint.after(sliced), op.location)
        edits.replace(op, [stack])


def _only_sliced(stack: Value) -> tuple[list[Value], list[Op]] | None:
    """The loop values that carry `stack` and the slices of it, if it has no other use."""
    carriers: list[Value] = []
    slices: list[Op] = []
    for user, position in edits.users(stack):
        if _takes_one_row(user) and not position:
            slices.append(user)
            continue
        if user.name != "stablehlo.while":
            return None
        inner, last = loop_body(user).arguments[position], edits.terminator(loop_body(user))
        idle = [mlir.body(user).arguments[position], user.results[position]]
        uses = [(op, at) for op, at in edits.users(inner) if (op, at) != (last, position)]
        if last.operands[position] != inner or any(map(edits.is_used, idle)):
            return None
        if not all(_takes_one_row(op) and not at for op, at in uses):
            return None
        carriers += [inner, *idle]
        slices += [op for op, _ in uses]
    return carriers, slices
