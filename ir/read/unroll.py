"""Giving each layer of a stacked model its own ops and its own slice of the weights.

JAX's scan is one `while` over weights stacked by layer. As it stands it is one stage that needs
every layer's weights at once; unrolled, it is the same small program again and again.
"""

from __future__ import annotations

import re
from collections.abc import Container, Sequence

from jaxlib.mlir import ir

from hloflow.ir import edits, limits, mlir, scalars, stacks
from hloflow.ir.mlir import Op, Value
from hloflow.spec import dtypes
from hloflow.spec.sizes import MIB
from hloflow.spec.wiring import Operand

SMALL_STACK_BYTES = 64 * MIB
LONG_LOOP = 128
"""More trips than this, over stacks that are small, are steps in time and not layers."""

_MOST_TRIPS = 10_000
_WHOLE_ROWS = re.compile(r"\[\{\??\}|replicated\}|devices=\[1,")


def unroll(main: Op, arguments: Sequence[Operand]) -> tuple[list[Operand], frozenset[str]]:
    """Unroll the loops over stacked weights. Gives the new arguments, and those loops' probes.

    The copy of a body's op `j` in iteration `i` of the loop `L` has the probe `L.i.j`.
    """
    rows = _RowArguments(main, arguments)
    ops = mlir.operations(mlir.body(main))
    room = limits.MAX_OPS - sum(1 for _ in mlir.walk(main))
    unrolled = set()
    for loop in [op for op in ops if op.name == "stablehlo.while"]:
        size = sum(1 for _ in mlir.walk(loop))
        trips = _schedule(loop, rows, min(room // size, _MOST_TRIPS))
        if trips:
            room -= size * len(trips)
            unrolled.add(loop.attributes[edits.PROBE].value)
            _expand(loop, trips, rows)
    for stack in list(rows.stacks):
        slices = [user for user, _ in edits.users(stack)]
        if len(slices) > 1 and all(_is_top_row(op, main) for op in slices):
            for op in reversed(slices):
                edits.replace(op, [rows.argument(stack, stacks.fixed_row(op) or 0)])
    return rows.finish(), frozenset(unrolled)


def _is_top_row(op: Op, main: Op) -> bool:
    return op.name == "stablehlo.slice" and stacks.takes_one_row(op) and op.parent == main


class _RowArguments:
    """The arguments of `main`, to which slices of its weights are added."""

    def __init__(self, main: Op, arguments: Sequence[Operand]) -> None:
        self._main = main
        self._block = mlir.body(main)
        self._operands = list(arguments)
        self._attributes = edits.argument_attributes(main)
        self._made: dict[tuple[int, int], Value] = {}
        self.stacks = {
            value: position
            for position, value in enumerate(self._block.arguments)
            if arguments[position].kind == "weight"
        }

    def argument(self, stack: Value, row: int) -> Value:
        position = self.stacks[stack]
        if (position, row) not in self._made:
            name = self._operands[position].name
            row_type = mlir.reshaped_type(stack, [1, *stack.type.shape[1:]])
            self._made[position, row] = self._block.add_argument(row_type, stack.location)
            self._operands.append(Operand(kind="weight", name=name, index=row))
            # A sharding that splits the layers' axis has no meaning for one layer.
            inherited = self._attributes[position].items()
            self._attributes.append({k: v for k, v in inherited if _WHOLE_ROWS.search(str(v))})
        return self._made[position, row]

    def finish(self) -> list[Operand]:
        for position in sorted({position for position, _ in self._made}, reverse=True):
            if not edits.is_used(self._block.arguments[position]):
                self._block.erase_argument(position)
                del self._operands[position], self._attributes[position]
        edits.refresh_signature(self._main, self._attributes)
        return self._operands


Trip = dict[Value, tuple[Value, int]]
"""For one iteration: each slice of the body, with the stack and the row that it takes."""


def _schedule(loop: Op, rows: _RowArguments, most: int) -> list[Trip] | None:
    """The iterations of a loop that is worth unrolling."""
    condition, body = mlir.body(loop), stacks.loop_body(loop)
    if any(op.name not in scalars.ARITHMETIC for op in mlir.operations(condition)[:-1]):
        return None
    unchanged = stacks.unchanged_carries(loop)
    sliced = {
        op.result: (stack, op.operands[1])
        for op in mlir.operations(body)
        if op.name == "stablehlo.dynamic_slice" and stacks.takes_one_row(op)
        if (stack := unchanged.get(op.operands[0], op.operands[0])) in rows.stacks
    }
    types = {stack: mlir.static_type(stack.type) for stack, _ in sliced.values()}
    if sum(dtypes.byte_size(*typed) for typed in types.values() if typed) < SMALL_STACK_BYTES:
        most = min(most, LONG_LOOP)
    trips: list[Trip] = []
    carried = [scalars.Scalars().value(start) for start in loop.operands]
    while sliced and len(trips) <= most:
        arguments = [*condition.arguments, *body.arguments]
        known = scalars.Scalars(dict(zip(arguments, carried * 2, strict=True)))
        goes_on = known.value(edits.terminator(condition).operands[0])
        if not goes_on:
            return trips if goes_on == 0 and trips and trips[0] else None
        trips.append({})
        for result, (stack, index) in sliced.items():
            if (row := known.value(index)) is not None:
                trips[-1][result] = stack, min(max(row, 0), stack.type.shape[0] - 1)
        if not trips[-1] or trips[-1].keys() != trips[0].keys():
            return None
        carried = [known.value(value) for value in edits.terminator(body).operands]
    return None


def _live_ops(loop: Op, replaced: Trip) -> tuple[list[tuple[int, Op]], set[Value]]:
    """The body's ops and values that matter once the slices are arguments.

    Only index arithmetic is dropped, and alike in every iteration, so that they stay equal.
    """
    body = stacks.loop_body(loop)
    *ops, last = mlir.operations(body)
    passed = dict(zip(body.arguments, last.operands, strict=True))
    returned = zip(last.operands, loop.results, strict=True)
    pending = [value for value, result in returned if edits.is_used(result)]
    optional = set(replaced)
    for op in ops:
        if op.name in scalars.ARITHMETIC and scalars.is_integer_scalar(op.result.type):
            optional.add(op.result)
        elif not _makes(op, replaced):
            pending += edits.free_values(op)
    live: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in live:
            live.add(value)
            if value in passed:
                pending.append(passed[value])
            elif value in optional and value not in replaced:
                pending += value.owner.operands
    dropped = (optional - live) | set(replaced)
    return [(j, op) for j, op in enumerate(ops) if not _makes(op, dropped)], live


def _makes(op: Op, values: Container[Value]) -> bool:
    return bool(len(op.results)) and op.results[0] in values


def _expand(loop: Op, trips: list[Trip], rows: _RowArguments) -> None:
    body = stacks.loop_body(loop)
    name = loop.attributes[edits.PROBE].value
    kept, live = _live_ops(loop, trips[0])
    passed = list(edits.terminator(body).operands)
    point = ir.InsertionPoint(loop)
    carried = list(loop.operands)
    for iteration, trip in enumerate(trips):
        values = dict(zip(body.arguments, carried, strict=True))
        values.update({result: rows.argument(*row) for result, row in trip.items()})
        for position, op in kept:
            probe = ir.StringAttr.get(f"{name}.{iteration}.{position}")
            edits.clone(op, point, values).attributes[edits.PROBE] = probe
        carried = [
            values.get(new, new) if new in live else old
            for new, old in zip(passed, carried, strict=True)
        ]
    edits.replace(loop, carried)
