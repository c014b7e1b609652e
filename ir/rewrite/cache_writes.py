"""A token's keys and values, written so that XLA's CPU back end doesn't copy the cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir, scalars
from hloflow.ir.edits import loop, number
from hloflow.ir.mlir import Op, Value, shape_of

_ROWS, _SLOTS = 0, 2


def speed_up(main: Op) -> None:
    for op in mlir.operations(mlir.body(main)):
        if _writes_a_token(op) and (writes := _of_every_row(op)):
            with ir.InsertionPoint(op), op.location:
                edits.replace(op, [_selected(writes)])
            for unused in reversed(writes[:-1]):
                unused.erase()
    for op in filter(_writes_a_token, mlir.operations(mlir.body(main))):
        cache, new, *starts = op.operands
        with ir.InsertionPoint(op), op.location:
            write = partial(stablehlo.dynamic_update_slice, update=new, start_indices=starts)
            edits.replace(op, [_unfused(cache, starts[_SLOTS], write)])


def _writes_a_token(op: Op) -> bool:
    if op.name != "stablehlo.dynamic_update_slice":
        return False
    cache, new, *starts = op.operands
    one = len(starts) == 4 and mlir.static_type(cache.type) and shape_of(new)[_SLOTS] == 1
    return bool(one) and mlir.element_of(starts[_SLOTS]) == "i32"


def _unfused(cache: Value, slot: Value, write: Callable[[Value], Value]) -> Value:
    """A loop of one iteration, across which XLA can't fuse.

    It would otherwise fuse so small an update into each of its readers, and copy the cache for
    them.
    """
    start = stablehlo.minimum(slot, number(0))
    return loop(start, stablehlo.add(start, number(1)), cache, lambda _, held: write(held))


def _of_every_row(last: Op) -> list[Op]:
    """The writes to a bf16 cache that end with this one, if they are one for each row, in order."""
    rows, heads, _, width = shape_of(last.result)
    found, op = list[Op](), last
    for row in reversed(range(rows)):
        if op is None or not _writes_a_token(op) or mlir.element_of(op.result) != "bf16":
            return []
        alone = op is last or len(edits.users(op.result)) == 1
        own_row = rows == 1 or scalars.Scalars().value(op.operands[2 + _ROWS]) == row
        if not (alone and own_row and shape_of(op.operands[1]) == [1, heads, 1, width]):
            return []
        found.insert(0, op)
        op = edits.producer(op.operands[0])
    return found


def _selected(writes: Sequence[Op]) -> Value:
    """XLA updates a slice of bf16 by converting the whole array to f32 and back. A choice between
    integers becomes a store of only what changes."""
    cache, slots = writes[0].operands[0], [op.operands[2 + _SLOTS] for op in writes]
    shape = shape_of(cache)
    bits, places = (mlir.tensor_type(dtype, shape) for dtype in ("uint16", "int32"))
    new = stablehlo.concatenate([op.operands[1] for op in writes], _ROWS)
    new = stablehlo.bitcast_convert(mlir.tensor_type("uint16", shape_of(new)), new)
    within = (stablehlo.clamp(number(0), slot, number(shape[_SLOTS] - 1)) for slot in slots)
    wanted = stablehlo.concatenate([edits.reshape(slot, [1]) for slot in within], 0)

    def write(held: Value) -> Value:
        chosen = stablehlo.compare(
            stablehlo.iota(places, _SLOTS),
            stablehlo.broadcast_in_dim(places, wanted, [_ROWS]),
            stablehlo.ComparisonDirectionAttr.get("EQ"),
        )
        spread = stablehlo.broadcast_in_dim(bits, new, [0, 1, 2, 3])
        made = stablehlo.select(chosen, spread, stablehlo.bitcast_convert(bits, held))
        return stablehlo.bitcast_convert(cache.type, made)

    return _unfused(cache, slots[0], write)
