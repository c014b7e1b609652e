"""Running a function's pieces in turn, with only one piece's weights in memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hloflow.ir import mlir
from hloflow.ir.partition.pieces import Loop, Piece, Program, Row
from hloflow.ir.rewrite import widen
from hloflow.runtime import xla
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.signature import TOKEN, TensorSpec
from hloflow.spec.wiring import Operand
from hloflow.storage.tensors.lazy import aligned_empty
from hloflow.tasks.model import Query

Held = Array | Operand | None
"""An array, a weight that hasn't been read, or None for a token or a value that is ignored."""


def as_type(array: Array | None, dtype: str, wide: bool = False) -> Array:
    if array is None or dtype == TOKEN:
        return np.zeros(0, bool)
    if wide and dtype in dtypes.HALF_PRECISION:
        dtype = "float32"
    if array.dtype.name == dtype:
        return array
    converted = aligned_empty(array.shape, dtype)
    np.copyto(converted, array, casting="unsafe")
    return converted


@dataclass(frozen=True)
class Compiled:
    """A module on stock XLA, which takes each argument in any type that converts to its own."""

    call: Callable[[Sequence[Array]], list[Array]]
    arguments: Sequence[TensorSpec]

    def __call__(self, arguments: Sequence[Array | None]) -> list[Array]:
        typed = []
        for array, spec in zip(arguments, self.arguments, strict=True):
            if array is None and spec.dtype != TOKEN:
                array = np.zeros(spec.static_shape or (), dtypes.named(spec.dtype).numpy)
            typed.append(as_type(array, spec.dtype))
        return self.call(typed)


class Programs:
    """Compiles each distinct module once."""

    def __init__(self, *, exact_rounding: bool) -> None:
        self._exact_rounding = exact_rounding
        self._compiled: dict[tuple[bytes, bool], Compiled] = {}

    def get(self, program: bytes, wide: bool) -> Compiled:
        if (program, wide) not in self._compiled:
            with mlir.context():
                module = mlir.parse(program)
                if wide:
                    widen.widen(module)
                block = mlir.body(mlir.functions(module)[mlir.ENTRY])
                specs = [mlir.spec_of("an argument", value.type) for value in block.arguments]
                final = mlir.to_bytecode(module) if wide else program
                del module, block
            call = xla.compile_for_host(final, exact_rounding=self._exact_rounding)
            self._compiled[program, wide] = Compiled(call, specs)
        return self._compiled[program, wide]


@dataclass
class Run:
    """One query on its way through the function."""

    query: Query
    wide: bool
    values: dict[int, Held] = field(default_factory=dict)
    found: Arrays = field(default_factory=dict)


class Evaluator:
    """Takes all runs through each piece together, so that a weight is read once."""

    def __init__(
        self,
        runs: Sequence[Run],
        read: Callable[[Operand], Array],
        rows: Mapping[str, int],
        *,
        exact_rounding: bool = True,
    ) -> None:
        self._runs = sorted(runs, key=lambda run: run.wide)
        self._read = read
        self._rows = rows
        self._programs = Programs(exact_rounding=exact_rounding)

    def evaluate(self, program: Program, prefix: str) -> None:
        last_use = {
            number: step for step in program.steps for number in (*step.outputs, *step.inputs)
        }
        own = {number for step in program.steps for number in step.outputs} - set(program.results)
        for step in program.steps:
            labels = {n: prefix + program.labels[n] for n in step.outputs if n in program.labels}
            if isinstance(step, Piece):
                self._run_piece(step)
            elif isinstance(step, Row):
                self._take_row(step)
            else:
                self._run_loop(step)
            for run in self._runs:
                self._record(run, labels)
                for number in (*step.outputs, *step.inputs):
                    if number in own and last_use[number] is step:
                        run.values.pop(number, None)

    def _record(self, run: Run, labels: Mapping[int, str]) -> None:
        for number, name in labels.items():
            if name in run.query.probes and (value := self._array(run.values[number])) is not None:
                run.found[name] = value

    def _array(self, value: Held) -> Array | None:
        return self._read(value) if isinstance(value, Operand) else value

    def _run_piece(self, piece: Piece) -> None:
        weights: dict[Operand, Array] = {}
        for run in self._runs:
            program = self._programs.get(piece.module, run.wide)
            arguments: list[Array | None] = []
            for number, spec in zip(piece.inputs, program.arguments, strict=True):
                value = run.values[number]
                if isinstance(value, Operand):
                    # Wide runs come last, so each weight's f32 copy can take its place.
                    weights[value] = as_type(
                        weights[value] if value in weights else self._read(value), spec.dtype
                    )
                    value = weights[value]
                arguments.append(value)
            run.values.update(zip(piece.outputs, program(arguments), strict=True))

    def _take_row(self, row: Row) -> None:
        for run in self._runs:
            stack = run.values[row.inputs[0]]
            assert isinstance(stack, Operand)
            index = row.fixed
            if index is None:
                index = int(np.asarray(self._array(run.values[row.inputs[1]])))
            index = min(max(index, 0), self._rows[stack.name] - 1)
            run.values[row.outputs[0]] = Operand(kind="weight", name=stack.name, index=index)

    def _run_loop(self, loop: Loop) -> None:
        carried, iteration = loop.inputs[: len(loop.outputs)], 0
        while True:
            self._assign(loop.condition.arguments, carried)
            self.evaluate(loop.condition, "")
            # The trip count is a constant, so any run speaks for all.
            if not self._array(self._runs[0].values[loop.condition.results[0]]):
                return self._assign(loop.outputs, carried)
            self._assign(loop.body.arguments, carried)
            self.evaluate(loop.body, f"{loop.probe}.{iteration}.")
            carried, iteration = loop.body.results, iteration + 1

    def _assign(self, targets: Sequence[int], sources: Sequence[int]) -> None:
        for run in self._runs:
            run.values.update(zip(targets, [run.values[n] for n in sources], strict=True))
