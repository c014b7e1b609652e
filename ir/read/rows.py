"""Giving each unrolled layer only its own row of what is stacked, such as a KV cache.

A loop reads and writes a stack at its counter. Unrolled, each such op takes one row instead. The
rows are taken before the first layer and joined after the last, so that no layer sees a stack.
"""

from __future__ import annotations

from dataclasses import dataclass

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir, scalars, stacks
from hloflow.ir.mlir import Op, Value, reshaped_type, shape_of

_READ, _WRITE = "stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice"


@dataclass(frozen=True)
class _Access:
    """An op that touches only one row of its first operand."""

    axis: int
    row: int
    holder: Op
    position: int
    """The operand of `holder` that gives the row's number."""


@dataclass(frozen=True)
class _Written:
    """A stack, with some of its rows replaced."""

    base: Value
    axis: int
    rows: dict[int, Value]


def take_rows(main: Op, weights: set[Value], counters: set[Value]) -> None:
    _RowTracker(main, weights, counters).run()


class _RowTracker:
    def __init__(self, main: Op, weights: set[Value], counters: set[Value]) -> None:
        self._block, self._known = mlir.body(main), scalars.Scalars()
        self._weights, self._counters = set(weights), set(counters)
        """The first with what only rearranges them, and the second with what follows from them."""
        self._early: set[Value] = set()
        self._written: dict[Value, _Written] = {}
        self._taken: dict[tuple[Value, int, int], Value] = {}

    def run(self) -> None:
        for op in mlir.operations(self._block)[:-1]:
            if not self._counters.isdisjoint(op.operands) and self._counts(op):
                self._counters.add(op.result)
            elif not self._narrowed(op):
                self._follow(op)
        for value, written in reversed(self._written.items()):
            self._join(value, written)
        self._sink_result_joins()

    def _counts(self, op: Op) -> bool:
        return op.name in scalars.ARITHMETIC and self._known.value(op.result) is not None

    def _follow(self, op: Op) -> None:
        if op.name == "stablehlo.slice" or (len(op.operands) == 1 and stacks.rearranges(op)):
            if op.operands[0] in self._weights:
                self._weights.add(op.result)
            if op.operands[0] in self._early and op.name != "stablehlo.convert":
                self._make_early(op)

    def _make_early(self, op: Op) -> None:
        edits.discard(op, edits.PROBE)  # The reference computes it only inside its layer.
        op.attributes[edits.HOIST] = ir.UnitAttr.get()
        self._early.add(op.result)

    def _narrowed(self, op: Op) -> bool:
        """Have an op take one row of its stack, if it is at a counter."""
        if op.name not in (_READ, _WRITE, "stablehlo.scatter") or not self._is_stack(op):
            return False
        if not (access := self._access(op)):
            return False
        stack, part = op.operands[0], op.operands[1] if op.name == _WRITE else op.result
        sizes = [1 if axis == access.axis else n for axis, n in enumerate(shape_of(stack))]
        with ir.InsertionPoint(op), op.location:
            if op.name == "stablehlo.scatter" or shape_of(part) != sizes:
                made = self._on_row(op, access, self._row(stack, access.axis, access.row))
            else:
                made = part if op.name == _WRITE else self._row(stack, access.axis, access.row)
        if op.name == _READ:
            inner = edits.producer(made)
            edits.replace(op, [made])
            if inner is not None and inner.name == _READ and shape_of(part) != sizes:
                self._narrowed(inner)  # It may be at the counters of two loops.
            return True
        before = self._written.get(stack)
        if not before or before.axis != access.axis:
            before = _Written(stack, access.axis, {})
        rows = before.rows | {access.row: made}
        self._written[op.result] = _Written(before.base, access.axis, rows)
        return True

    def _is_stack(self, op: Op) -> bool:
        """Whether a value is stacked by layer. One that a layer computes for itself is not."""
        if len(op.results) != 1 or not mlir.static_type((value := op.operands[0]).type):
            return False
        if value in self._written or value in self._weights or value in self._early:
            return True
        maker = edits.producer(value)
        return maker is None or edits.trip_of(maker) != edits.trip_of(op) or not edits.trip_of(op)

    def _access(self, op: Op) -> _Access | None:
        whole = shape_of(op.operands[0])
        if op.name == "stablehlo.scatter":
            return self._scattered(op, whole)
        first, part = (2, op.operands[1]) if op.name == _WRITE else (1, op.result)
        for axis, size in enumerate(shape_of(part)):
            index = op.operands[first + axis]
            fixed = op.operands[0] in self._weights and whole[axis] > 1
            known = self._known.value(index) if fixed or index in self._counters else None
            if size == 1 and known is not None:
                return _Access(axis, min(max(known, 0), whole[axis] - 1), op, first + axis)
        return None

    def _scattered(self, op: Op, whole: list[int]) -> _Access | None:
        """As `stack.at[layer, ...].set(value)` is lowered."""
        numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
        axes, holder, positions = list(numbers.scattered_dims_to_operand_dims), op, [1]
        if len(axes) > 1:
            holder = edits.made_by(op.operands[1], "concatenate")
            if holder is None or len(holder.operands) != len(axes):
                return None
            if holder.attributes["dimension"].value != numbers.index_vector_dim:
                return None
            positions = list(range(len(axes)))
        for axis, position in zip(axes, positions, strict=False):
            index = holder.operands[position]
            while (spread := edits.made_by(index, "broadcast_in_dim")) is not None:
                index = spread.operands[0]
            row = self._known.value(index) if index in self._counters else None
            if axis in numbers.inserted_window_dims and row is not None and 0 <= row < whole[axis]:
                return _Access(axis, row, holder, position)
        return None

    def _on_row(self, op: Op, access: _Access, row: Value) -> Value:
        """A copy of `op` on one row, which is then row 0."""
        zero = edits.full(access.holder.operands[access.position], 0)
        holder = copy = edits.clone(access.holder, ir.InsertionPoint(op), {})
        holder.operands[access.position] = zero
        edits.discard(holder, edits.PROBE)
        if access.holder != op:
            copy = edits.clone(op, ir.InsertionPoint(op), {access.holder.result: holder.result})
        copy.operands[0] = row
        if op.name != _READ:
            copy.result.set_type(row.type)
            edits.discard(copy, edits.PROBE)
        elif row in self._weights:
            self._weights.add(copy.result)
        return copy.result

    def _row(self, stack: Value, axis: int, row: int) -> Value:
        while (written := self._written.get(stack)) and written.axis == axis:
            if row in written.rows:
                return written.rows[row]
            stack = written.base
        whole = shape_of(stack)
        if whole[axis] == 1:
            return stack
        sizes = [1 if each == axis else size for each, size in enumerate(whole)]
        spread = edits.made_by(stack, "broadcast_in_dim")
        if spread is not None and not shape_of(spread.operands[0]):
            return stablehlo.broadcast_in_dim(reshaped_type(stack, sizes), spread.operands[0], [])
        if (stack, axis, row) not in self._taken:
            starts = [row if each == axis else 0 for each in range(len(whole))]
            limits = [start + size for start, size in zip(starts, sizes, strict=True)]
            taken = stablehlo.slice(stack, starts, limits, [1] * len(whole))
            if stack in self._weights:
                self._weights.add(taken)
            else:
                self._make_early(edits.producer(taken))
            self._taken[stack, axis, row] = taken
        return self._taken[stack, axis, row]

    def _join(self, value: Value, written: _Written) -> None:
        op, count = edits.producer(value), shape_of(value)[written.axis]
        assert op is not None
        if not edits.is_used(value):
            op.erase()
        elif len(written.rows) == count:
            with ir.InsertionPoint(op), op.location:
                joined = stablehlo.concatenate(
                    [written.rows[n] for n in range(count)], written.axis
                )
            joined.owner.attributes[edits.SINK] = ir.UnitAttr.get()
            edits.replace(op, [joined])

    def _sink_result_joins(self) -> None:
        """Mark the ops that only arrange the layers' rows into a result, so that they run last."""
        *ops, last = mlir.operations(self._block)
        for op in reversed(ops):
            moves = (
                len(op.operands) == 1 and op.name != "stablehlo.convert" and stacks.rearranges(op)
            )
            if (moves or op.name == "stablehlo.concatenate") and edits.HOIST not in op.attributes:
                users = (user for user, _ in edits.users(op.result))
                if all(user == last or edits.SINK in user.attributes for user in users):
                    op.attributes[edits.SINK] = ir.UnitAttr.get()
