"""Evaluating modules on this CPU, by stock XLA, with none of our rewriting."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hloflow.ir import mlir
from hloflow.ir.rewrite import retype
from hloflow.runtime.effects import Host, stand_in
from hloflow.runtime.evaluate import Place, Run, Value, evaluate
from hloflow.runtime.moves import moved, read_moved
from hloflow.runtime.xla.cached import load_cached
from hloflow.runtime.xla.loaded import Loaded
from hloflow.spec import dtypes
from hloflow.spec.dataflow import Call, Dataflow, Move, Moved
from hloflow.spec.dtypes import Array
from hloflow.spec.signature import TOKEN, TensorSpec
from hloflow.spec.sizes import MIB
from hloflow.spec.wiring import Operand
from hloflow.storage.tensors.lazy import LazyTensor, aligned_empty
from hloflow.storage.tensors.weights import Weights

_MOST_READ_BYTES = 512 * MIB
"""More of one weight than this is mapped, and kept for the next block that is taken from it."""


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


@dataclass
class StockXla:
    """It compiles each distinct module once, and holds one step's weights at a time."""

    weights: Weights[Any]
    exact_rounding: bool
    """Otherwise XLA may skip the rounding between fused half-precision ops."""
    host: Host = stand_in
    _compiled: dict[tuple[bytes, bool], tuple[Loaded, list[TensorSpec]]] = field(
        default_factory=dict
    )
    _held: dict[Operand, Array] = field(default_factory=dict)
    _step: Call[bytes | Move] | None = None
    _mapped: dict[tuple[str, int, int], Array] = field(default_factory=dict)

    def evaluate(
        self,
        dataflow: Dataflow[Any],
        arguments: Sequence[Operand],
        runs: Sequence[Run],
        **how: Any,
    ) -> Place | None:
        # Wide runs come last, so each weight's f32 copy can take its place.
        together = sorted(runs, key=lambda run: run.wide)
        try:
            return evaluate(dataflow, arguments, together, self.read, self._call, **how)
        finally:
            self._held, self._mapped = {}, {}

    def read(self, weight: Operand) -> Array:
        if not isinstance(weight, Moved):
            return self.weights.read(weight)
        tensor: LazyTensor = self.weights[weight.name]

        def rows(start: int, stop: int) -> Array:
            if (key := (weight.name, start, stop)) not in self._mapped:
                part = tensor if stop - start == tensor.shape[0] else tensor.rows(start, stop)
                if part.nbytes <= _MOST_READ_BYTES:
                    return part.read()
                self._mapped.clear()
                self._mapped[key] = part.mapped()
            return self._mapped[key]

        return read_moved(weight, tensor.shape, rows)

    def _move(self, move: Move, wide: bool, value: Value, *indices: Value) -> Value:
        """A weight stays unread, so that only what is left of it in the end is read."""
        given = (int(self.read(n) if isinstance(n, Operand) else n) for n in indices)
        starts = (next(given) if start is None else start for start in move.starts)
        limits = zip(starts, move.whole, move.sizes, strict=False)
        move = move.replace(
            starts=tuple(min(max(start, 0), whole - size) for start, whole, size in limits),
            dtype="float32" if wide and move.dtype in dtypes.HALF_PRECISION else move.dtype,
        )
        if not isinstance(value, Operand):
            return moved(value, move)
        own = value if isinstance(value, Moved) else Moved(kind="weight", name=value.name)
        return own.replace(moves=(*own.moves, move))

    def _call(self, step: Call[Any], run: Run, taken: list[Value]) -> list[Value]:
        if isinstance(step.callee, Move):
            return [self._move(step.callee, run.wide, *taken)]
        loaded, specs = self._load(step.callee, run.wide)
        wanted = {value for value in taken if isinstance(value, Operand)}
        kept = wanted if step is self._step else ()
        self._held, self._step = {a: self._held[a] for a in kept if a in self._held}, step
        for position, (value, spec) in enumerate(zip(taken, specs, strict=True)):
            if isinstance(value, Operand):
                held = self._held.pop(value, None)
                if held is None or held.dtype.name not in (spec.dtype, self._type_of(value)):
                    held = self.read(value)
                taken[position] = self._held[value] = as_type(held, spec.dtype)
            elif value is None and spec.dtype != TOKEN:  # An argument that it ignores.
                taken[position] = np.zeros(spec.static_shape or (), dtypes.named(spec.dtype).numpy)
            else:
                taken[position] = as_type(value, spec.dtype)
        return loaded.on_host(taken)

    def _type_of(self, weight: Operand) -> str:
        return str(self.weights[weight.names[0]].dtype)

    def _load(self, program: bytes, wide: bool) -> tuple[Loaded, list[TensorSpec]]:
        if (program, wide) not in self._compiled:
            final = retype.widen_program(program, ()) if wide else program
            with mlir.parsed(final) as module:
                block = mlir.main_block(module)
                specs = [mlir.spec_of("an argument", value.type) for value in block.arguments]
                del module, block
            loaded = load_cached(final, exact_rounding=self.exact_rounding)
            self._compiled[program, wide] = loaded.answered_by(self.host), specs
        return self._compiled[program, wide]
