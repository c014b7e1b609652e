"""Stored half-precision stages, run in f32."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from hloflow.ir import widen
from hloflow.runtime import xla
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.wiring import Operand, Stage
from hloflow.storage.bundle import Bundle

Run = Callable[[Sequence[Array | xla.Buffer]], list[Array]]

_LINE = 16
"""f32 elements in 64 bytes. XLA shares an array that starts on such a line, and copies others."""


class WideStages:
    """A stage's weights are upcast once for all its runs, into memory that every stage reuses.

    Left to XLA, each run would fault in fresh pages for them, which costs as much as the matmuls.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._compiled: dict[tuple[str, tuple[int, ...]], Run] = {}
        self._memory: Array = np.empty(0, np.float32)
        self._upcast: dict[Operand, Array] = {}

    def of(self, stage: Stage, weights: Mapping[int, xla.Buffer]) -> Run:
        """From the stored program, or a fault in that would escape. Valid until the next call."""
        half = {i: w for i, w in weights.items() if w.dtype.name in dtypes.HALF_PRECISION}
        # Weights that are split over devices would be copied twice more on the way.
        inside = tuple(half) if self._bundle.manifest.layout.tensor_parallel > 1 else ()
        if (key := (stage.program, inside)) not in self._compiled:
            program = widen.widen_program(self._bundle.program(stage.program), inside)
            self._compiled[key] = xla.compile_for_host(program, stock=False)
        run = self._compiled[key]
        if inside:
            return run
        if any(stage.arguments[i] not in self._upcast for i in half):
            self._fill({stage.arguments[i]: xla.to_host(weight) for i, weight in half.items()})
        wide = {i: self._upcast[stage.arguments[i]] for i in half}
        return lambda arguments: run([wide.get(i, given) for i, given in enumerate(arguments)])

    def _fill(self, weights: Mapping[Operand, Array]) -> None:
        self._upcast.clear()
        needed = sum(weight.size + _LINE for weight in weights.values())
        if len(self._memory) < needed:
            self._memory = np.empty(needed, np.float32)
        free = self._memory
        for operand, weight in weights.items():
            free = free[-(free.ctypes.data // free.itemsize) % _LINE :]
            self._upcast[operand], free = (
                free[: weight.size].reshape(weight.shape),
                free[weight.size :],
            )
            np.copyto(self._upcast[operand], weight)
