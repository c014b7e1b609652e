"""How a program multiplies by its weights, and a copy of it that shows what it multiplies."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Module, Op, Value, shape_of
from hloflow.ir.shard.dimensions import DOTS, Product, looks_up_rows


@dataclass(frozen=True)
class Use:
    """A weight as a matrix, or as a batch of them, by the argument's own axes."""

    batch: tuple[int, ...]
    summed: tuple[int, ...]
    lookup: bool = False
    """Whether rows are taken from it, as from an embedding."""


def use_of(weight: Value) -> Use | None:
    """Its first product, or else a lookup."""
    if found := next(_products(weight), None):
        return found[0]
    taken = ((op, at, axes) for op, at, axes in _users(weight) if not at and axes == [0, 1])
    return Use((), (1,), lookup=True) if any(looks_up_rows(op) for op, _, _ in taken) else None


def is_only_multiplied(weight: Value) -> bool:
    """Whether all its uses are products and lookups, which can take a block of it at a time."""
    return all(
        op.name == "stablehlo.dot_general" or looks_up_rows(op) for op, _, _ in _users(weight)
    )


def is_used_in_place(weight: Value) -> bool:
    """Whether XLA's CPU back end makes no f32 copy of it, after `half_products`."""

    def in_place(op: Op, side: int) -> bool:
        if op.name != "stablehlo.dot_general" or len(shape_of(op.operands[side])) != 2:
            return looks_up_rows(op)
        product, other = Product.of(op), shape_of(op.operands[1 - side])
        tokens = math.prod(other[axis] for axis in product.free[1 - side])
        halves = all(mlir.element_of(value) == "bf16" for value in op.operands)
        return halves and tokens > 1 and not product.batch[side]

    is_half = (typed := mlir.static_type(weight.type)) and typed[0] == "bfloat16"
    return bool(is_half) and all(in_place(op, side) for op, side, _ in _users(weight))


def show_inputs(module: Module, uses: Mapping[int, Use]) -> list[list[int]]:
    """Also return what the arguments at these positions are multiplied by, a row for each token.

    For each result that is added, it gives the positions that share it.
    """
    block = mlir.main_block(module)
    shared: dict[tuple[Value, tuple[int, ...]], list[int]] = {}
    for position, wanted in uses.items():
        for use, op, other, summed in _products(block.arguments[position]):
            if use == wanted and op.parent == mlir.main(module):
                shared.setdefault((other, summed), []).append(position)
    returned = list(edits.terminator(block).operands)
    with ir.InsertionPoint(edits.terminator(block)):
        for other, summed in shared:
            shape = shape_of(other)
            rest = [axis for axis in range(len(shape)) if axis not in summed]
            sizes = [math.prod(shape[axis] for axis in own) for own in (rest, summed)]
            rows = edits.reshape(stablehlo.transpose(other, [*rest, *summed]), sizes)
            returned.append(edits.convert(rows, "float32"))
    edits.set_returned(block, returned)
    edits.refresh_signature(mlir.main(module), results=[])
    return list(shared.values())


def _products(weight: Value) -> Iterator[tuple[Use, Op, Value, tuple[int, ...]]]:
    """Each with its other operand, and the axes of that which meet the use's `summed`."""
    for op, side, axes in _users(weight):
        if op.name in DOTS:
            product = Product.of(op)
            met = zip(product.contracted[side], product.contracted[1 - side], strict=True)
            pairs = sorted((axes[own], other) for own, other in met if axes[own] >= 0)
            batch = sorted(axes[own] for own in product.batch[side] if axes[own] >= 0)
            use = Use(tuple(batch), tuple(own for own, _ in pairs))
            yield use, op, op.operands[1 - side], tuple(other for _, other in pairs)


def _users(value: Value, axes: Sequence[int] | None = None) -> Iterator[tuple[Op, int, list[int]]]:
    """Past the ops that only move or cast it. Each axis is one of the weight's, or -1 if new."""
    shape = shape_of(value)
    axes = list(range(len(shape)) if axes is None else axes)
    for op, position in reversed(edits.users(value)):
        if op.name == "stablehlo.convert" and "f" in mlir.element_of(op.result):
            yield from _users(op.result, axes)
        elif op.name == "stablehlo.transpose":
            yield from _users(op.result, [axes[axis] for axis in op.attributes["permutation"]])
        elif op.name == "stablehlo.reshape":
            after = shape_of(op.result)
            if [size for size in shape if size != 1] == [size for size in after if size != 1]:
                kept = (axis for axis, size in zip(axes, shape, strict=True) if size != 1)
                yield from _users(op.result, [-1 if size == 1 else next(kept) for size in after])
        else:
            yield op, position, axes
