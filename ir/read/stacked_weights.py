"""Giving `main` an argument for each layer's slice of a weight, in place of the whole stack."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir, stacks
from hloflow.ir.mlir import Op, Value, shape_of
from hloflow.ir.read.views import View, as_rows, in_stored_order
from hloflow.ir.shard import shardings
from hloflow.spec.stacking import Stacking
from hloflow.spec.wiring import Operand

_SLICE_ATTRIBUTES = ("start_indices", "limit_indices", "strides")


@dataclass(frozen=True)
class _Part:
    """A value that is some elements of a weight."""

    value: Value
    view: View
    casts: tuple[ir.Type, ...] = ()
    """The element types that they have passed through."""


@dataclass(frozen=True)
class Sliced:
    arguments: list[Operand]
    stacks: dict[str, Stacking]
    """For each weight that is taken by rows, how it must be stored for that."""


def slice_weights(main: Op, arguments: Sequence[Operand]) -> Sliced:
    block, attributes = mlir.body(main), edits.argument_attributes(main)
    operands, wanted = list(arguments), dict[str, list[tuple[int, list[_Part]]]]()
    for position, (value, operand) in enumerate(zip(block.arguments, arguments, strict=True)):
        typed = mlir.static_type(value.type)
        if operand.kind == "weight" and typed and 0 not in typed[1] and edits.is_used(value):
            whole = _Part(value, View.of(typed[1]))
            wanted.setdefault(operand.name, []).append((position, _slices(whole, main) or [whole]))
    found: dict[str, Stacking] = {}
    for name, uses in wanted.items():
        shape = tuple(shape_of(block.arguments[uses[0][0]]))
        parts = [(position, part) for position, own in uses for part in own]
        stored = as_rows(shape, [part.view for _, part in parts])
        if not stored or not _is_stack(stored[0], stored[1]):
            continue
        found[name], made = stored[0], dict[tuple[int, int], Value]()
        for (position, part), row in sorted(zip(parts, stored[1], strict=True), key=lambda p: p[1]):
            if (position, row) not in made:
                stack = block.arguments[position]
                row_type = mlir.reshaped_type(stack, [1, *found[name].stored_shape[1:]])
                made[position, row] = block.add_argument(row_type, stack.location)
                operands.append(Operand(kind="weight", name=name, index=row))
                attributes.append(shardings.of_row(attributes[position], found[name]))
            _replace(part, made[position, row])
    for position in sorted((p for name in found for p, _ in wanted[name]), reverse=True):
        _erase_users(block.arguments[position])
        block.erase_argument(position)
        del operands[position], attributes[position]
    edits.refresh_signature(main, attributes)
    return Sliced(operands, found)


def _is_stack(stacking: Stacking, rows: list[int]) -> bool:
    """A few columns of a table aren't worth storing it in another order."""
    count = stacking.stored_shape[0]
    return len(set(rows)) > 1 and (stacking.axes == (0,) or 2 * len(set(rows)) >= count)


def _slices(part: _Part, main: Op) -> list[_Part] | None:
    """The smallest slices through which all of its uses go. None if one takes it as it is."""
    found = []
    for op, position in edits.users(part.value):
        if position or op.parent != main or (onward := _through(op, part)) is None:
            return None
        below = _slices(onward, main)
        if below is None and op.name == "stablehlo.slice" and stacks.indexed_axes(op):
            below = [_first_step(op, part) or onward]
        if below is None:
            return None
        found += below
    return found


def _through(op: Op, part: _Part) -> _Part | None:
    if op.name != "stablehlo.slice" and not stacks.rearranges(op):
        return None
    if not (typed := mlir.static_type(op.result.type)) or 0 in typed[1]:
        return None
    view: View | None
    if op.name == "stablehlo.convert":
        return replace(part, value=op.result, casts=(*part.casts, op.result.type.element_type))
    if op.name == "stablehlo.transpose":
        view = part.view.transposed(list(op.attributes["permutation"]))
    elif op.name == "stablehlo.slice":
        starts, steps = (tuple(op.attributes[key]) for key in ("start_indices", "strides"))
        view = part.view.sliced(starts, typed[1], steps)
    else:
        view = part.view.reshaped(typed[1])
    return replace(part, value=op.result, view=view) if view else None


def _first_step(op: Op, part: _Part) -> _Part | None:
    """Split a slice such as `stack[3, :, :64]` in two, and give the one that takes the layer."""
    axes, whole = stacks.indexed_axes(op), shape_of(part.value)
    sizes = [1 if axis in axes else size for axis, size in enumerate(whole)]
    if sizes == shape_of(op.result):
        return None
    starts, limits, steps = (list(op.attributes[key]) for key in _SLICE_ATTRIBUTES)
    firsts = [start if axis in axes else 0 for axis, start in enumerate(starts)]
    with ir.InsertionPoint(op), op.location:
        ends = [first + size for first, size in zip(firsts, sizes, strict=True)]
        layer = stablehlo.slice(part.value, firsts, ends, [1] * len(whole))
        starts = [start - first for start, first in zip(starts, firsts, strict=True)]
        limits = [1 if axis in axes else limit for axis, limit in enumerate(limits)]
        edits.replace(op, [stablehlo.slice(layer, starts, limits, steps)])
    return _through(layer.owner.operation, part)


def _replace(part: _Part, row: Value) -> None:
    """Make a slice out of the argument that has its elements."""
    op, factors = edits.producer(part.value), part.view.factors
    assert op is not None
    with ir.InsertionPoint(op), op.location:
        if (stored := in_stored_order(factors)) != factors:
            apart = edits.reshape(row, [factor.size for factor in stored])
            row = stablehlo.transpose(apart, [stored.index(factor) for factor in factors])
        if shape_of(row) != shape_of(part.value):
            row = edits.reshape(row, shape_of(part.value))
        for element in part.casts:
            row = stablehlo.convert(ir.RankedTensorType.get(shape_of(row), element), row)
    part.value.replace_all_uses_with(row)


def _erase_users(value: Value) -> None:
    for op, _ in edits.users(value):
        _erase_users(op.result)
        op.erase()
