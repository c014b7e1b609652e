"""Stored half-precision stages, run in f32."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hloflow.ir.rewrite import retype
from hloflow.runtime import xla
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.wiring import Operand, Stage
from hloflow.storage.bundle.reader import Bundle

StageCall = Callable[[Sequence[Array | xla.Buffer]], list[Array]]

_BLOCK = 1 << 21
_MOST_THREADS = 8
_LINE = 16
"""f32 elements in 64 bytes. XLA shares an array that starts on such a line, and copies others."""


class WideStages:
    """A stage's weights are upcast once for all its runs, into memory that every stage reuses.

    Left to XLA, each run would fault in fresh pages for them, which costs as much as the matmuls.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._compiled: dict[tuple[str, tuple[int, ...]], StageCall] = {}
        self._upcast: dict[Operand, Array] = {}

    def of(self, stage: Stage, weights: Mapping[int, xla.Buffer]) -> StageCall:
        """From the stored program, or a fault in that would escape. Valid until the next call."""
        half = {i: w for i, w in weights.items() if w.dtype.name in dtypes.HALF_PRECISION}
        # Weights that are split over devices would be copied twice more on the way.
        inside = tuple(half) if self._bundle.manifest.layout.tensor_parallel > 1 else ()
        if (key := (stage.program, inside)) not in self._compiled:
            program = retype.widen_program(self._bundle.program(stage.program), inside)
            self._compiled[key] = xla.load_on_cpu(program, stock=False).on_host
        run = self._compiled[key]
        if inside:
            return run
        if any(stage.arguments[i] not in self._upcast for i in half):
            self._fill({stage.arguments[i]: xla.to_host(weight) for i, weight in half.items()})
        wide = {i: self._upcast[stage.arguments[i]] for i in half}
        return lambda arguments: run([wide.get(i, given) for i, given in enumerate(arguments)])

    def _fill(self, weights: Mapping[Operand, Array]) -> None:
        self._upcast.clear()
        free, copies = self._memory, list[tuple[Array, Array]]()
        for operand, weight in weights.items():
            free = free[-(free.ctypes.data // free.itemsize) % _LINE :]
            wide, flat, free = free[: weight.size], weight.reshape(-1), free[weight.size :]
            self._upcast[operand] = wide.reshape(weight.shape)
            blocks = (slice(at, at + _BLOCK) for at in range(0, weight.size, _BLOCK))
            copies += ((wide[block], flat[block]) for block in blocks)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            list(pool.map(lambda pair: np.copyto(*pair), copies))

    @functools.cached_property
    def _memory(self) -> Array:
        """Room for the largest stage. Pages that no stage has reached yet cost nothing."""
        manifest = self._bundle.manifest

        def room(operand: Operand) -> int:
            weight = manifest.weights[operand.name]
            shape = weight.shape if operand.index is None else weight.shape[1:]
            return math.prod(shape) + _LINE if weight.dtype in dtypes.HALF_PRECISION else 0

        stages = (stage for function in manifest.functions.values() for stage in function.stages)
        needs = (sum(room(a) for a in stage.arguments if a.kind == "weight") for stage in stages)
        return np.empty(max(needs), np.float32)
