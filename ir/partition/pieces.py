"""A function as small programs to run in turn, for a reference that can't hold all its weights.

This shares nothing with the cutter: a piece ends wherever its weights reach a fixed budget, and a
loop over stacked weights stays a loop, for the host to drive.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxlib.mlir import ir

from hloflow.ir import edits, mlir, scalars, stacks
from hloflow.ir.mlir import Module, Op, Value
from hloflow.ir.partition.host_moves import HostMoves, bytes_of
from hloflow.spec.dataflow import Call, Dataflow, Keys, Loop, Move
from hloflow.spec.wiring import Operand

# Cheap ops on weights and constants are redone in each piece that needs them. An export may do
# all of them first, and their results would then all be held at once.
_REDONE = scalars.ARITHMETIC | {"stablehlo.transpose", "stablehlo.iota", "stablehlo.slice"}
_LONGEST_REDONE_CHAIN = 6

Step = bytes | Move
"""A program, or what the host does in place of one."""


def split(
    module: Module,
    arguments: Sequence[Operand],
    budget: int,
    loops: Collection[str] = (),
    watched: Collection[str] = (),
) -> Dataflow[Step]:
    """A piece ends at `budget` bytes of weights. The host drives `loops`, named by their probes."""
    block = mlir.main_block(module)
    weights = {v for v, a in zip(block.arguments, arguments, strict=True) if a.kind == "weight"}
    return _Splitter(module, HostMoves(block, weights, budget, loops), budget).program(
        block, watched
    )


@dataclass
class _Group:
    """The ops of a piece that is being gathered."""

    ops: dict[Op, None] = field(default_factory=dict)
    defined: set[Value] = field(default_factory=set)
    inputs: dict[Value, None] = field(default_factory=dict)
    weight_bytes: int = 0
    shown: dict[Value, None] = field(default_factory=dict)
    """What it must return whether or not a later piece takes it."""


class _Splitter:
    def __init__(self, module: Module, host: HostMoves, budget: int) -> None:
        self._host, self._weights, self._budget = host, host.weights, budget
        self._redone: dict[Value, int] = {}
        self._numbers: dict[Value, int] = {}
        main = mlir.main(module)
        self._symbols = [op for op in mlir.operations(module.body) if op != main]

    def _number(self, values: Any) -> Keys:
        return tuple(self._numbers.setdefault(value, len(self._numbers)) for value in values)

    def program(self, block: Any, watched: Collection[str]) -> Dataflow[Step]:
        *ops, last = mlir.operations(block)
        steps: list[_Group | Call[Step] | Loop[Step]] = [group := _Group()]
        labels: dict[Value, str] = {}
        open_tuples = 0
        for op in ops:
            probe = mlir.attribute(op, edits.PROBE)
            named = {value: f"{probe}#{k}" for k, value in enumerate(op.results)}
            shown = {v: n for v, n in named.items() if n in watched and _can_cross(v)}
            labels.update(shown)
            free = edits.free_values(op)
            if not open_tuples and (hosted := self._hosted(op, probe, watched)):
                taken_here = [v for v in free if self._numbers.get(v) in hosted.inputs]
                self._provide(group, taken_here)
                if isinstance(hosted, Loop) or not group.defined.isdisjoint(taken_here):
                    steps += [hosted, group := _Group()]
                else:  # It needs nothing of this piece, which may therefore go on.
                    steps.insert(-1, hosted)
            elif shown or not self._set_aside(op, free):
                more = self._weight_bytes(self._reach(free, group)[1])
                full = more and group.weight_bytes + more > self._budget
                if full and group.weight_bytes and not open_tuples:
                    steps.append(group := _Group())
                self._add(group, free, op)
                group.shown.update(dict.fromkeys(shown))
            # A tuple can't be handed from one program to another.
            open_tuples += sum(len(edits.users(v)) for v in op.results if mlir.is_tuple(v.type))
            if open_tuples:
                operands = (v for inner in edits.with_nested(op) for v in inner.operands)
                open_tuples -= sum(mlir.is_tuple(v.type) and v in free for v in operands)
        self._provide(group, last.operands)
        results = self._number(last.operands)
        taken = set(results)
        for step in steps:
            taken.update(self._number(step.inputs) if isinstance(step, _Group) else step.inputs)
        built = [self._piece(s, taken) if isinstance(s, _Group) else s for s in steps]
        return Dataflow(
            self._number(block.arguments),
            tuple(step for step in built if step),
            results,
            dict(zip(self._number(labels), labels.values(), strict=True)),
        )

    def _hosted(
        self, op: Op, probe: str, watched: Collection[str]
    ) -> Call[Step] | Loop[Step] | None:
        if move := self._host.move_of(op):
            source, *indices = op.operands
            unknown = (n for n, start in zip(indices, move.starts, strict=False) if start is None)
            return Call(move, self._number([source, *unknown]), self._number(op.results))
        if op not in self._host.loops:
            return None
        condition = self.program(mlir.body(op), ())
        within = {name.split(".", 2)[2] for name in watched if name.startswith(f"{probe}.")}
        body = self.program(stacks.loop_body(op), within)
        captured = self._reach(edits.free_values(op), _Group())[1]
        inputs = self._number([*op.operands, *captured])
        return Loop(probe, inputs, self._number(op.results), condition, body)

    def _set_aside(self, op: Op, free: Sequence[Value]) -> bool:
        """Note an op as one to redo wherever it is needed, if it is."""
        if op.name not in _REDONE or not all(v in self._redone or v in self._weights for v in free):
            return False
        depth = 1 + max((self._redone.get(value, 0) for value in free), default=0)
        if depth <= _LONGEST_REDONE_CHAIN:
            self._redone[op.result] = depth
        return depth <= _LONGEST_REDONE_CHAIN

    def _reach(self, values: Any, group: _Group) -> tuple[dict[Op, None], dict[Value, None]]:
        """The ops to redo, and the new inputs, that would give `group` these values."""
        ops: dict[Op, None] = {}
        inputs: dict[Value, None] = {}

        def visit(value: Value) -> None:
            if value in group.defined or value in group.inputs:
                return
            if value not in self._redone:
                inputs[value] = None
            elif (op := value.owner.operation) not in ops:
                for operand in op.operands:
                    visit(operand)
                ops[op] = None

        for value in values:
            visit(value)
        return ops, inputs

    def _weight_bytes(self, values: Collection[Value]) -> int:
        return sum(bytes_of(value) for value in values if value in self._weights)

    def _add(self, group: _Group, values: Any, op: Op | None = None) -> None:
        ops, inputs = self._reach(values, group)
        if op is not None:
            ops[op] = None
        group.ops.update(ops)
        group.defined.update(result for added in ops for result in added.results)
        group.inputs.update(inputs)
        group.weight_bytes += self._weight_bytes(inputs)

    def _provide(self, group: _Group, values: Any) -> None:
        """Have `group` compute, for the host, those of `values` that nothing else does."""
        wanted = [value for value in values if value in self._redone]
        self._add(group, wanted)
        group.shown.update(dict.fromkeys(wanted))

    def _piece(self, group: _Group, taken: set[Hashable]) -> Call[Step] | None:
        results = [result for op in group.ops for result in op.results]
        outputs = [v for v in results if v in group.shown or self._numbers.get(v) in taken]
        if not outputs:
            return None
        module = edits.module_of(group.ops, group.inputs, outputs)
        main = mlir.main(module)
        for symbol in self._symbols:
            symbol.clone(ip=ir.InsertionPoint(main))
        mlir.run_passes(module, "symbol-dce,strip-debuginfo")
        return Call(mlir.to_bytecode(module), self._number(group.inputs), self._number(outputs))


def _can_cross(value: Value) -> bool:
    return bool(mlir.static_type(value.type)) or mlir.is_token(value.type)
