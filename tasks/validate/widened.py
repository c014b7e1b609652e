"""Stored half-precision stages, run in f32."""

from collections.abc import Callable, Mapping, Sequence

from hloflow.ir.rewrite import blocks, retype
from hloflow.runtime import xla
from hloflow.spec.dtypes import Array
from hloflow.spec.wiring import Stage
from hloflow.storage.bundle.reader import Bundle

StageCall = Callable[[Sequence[Array | xla.Buffer]], list[Array]]


class WideStages:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._compiled: dict[tuple[str, tuple[int, ...]], StageCall] = {}

    def of(self, stage: Stage, weights: Mapping[int, xla.Buffer]) -> StageCall:
        """From the stored program, or a fault in that would escape. No weight is copied."""
        half = {i: w for i, w in weights.items() if w.dtype.name in blocks.PASSED_AS}
        split = self._bundle.manifest.layout.tensor_parallel > 1  # Each device upcasts its part.
        if (key := (stage.program, tuple(half))) not in self._compiled:
            widen = retype.widen_program if split else blocks.widen_in_blocks
            program = widen(self._bundle.program(stage.program), tuple(half))
            self._compiled[key] = xla.load_on_cpu(program, stock=False).on_host
        run = self._compiled[key]
        if split:
            return run
        bits = {i: xla.to_host(w).view(blocks.PASSED_AS[w.dtype.name]) for i, w in half.items()}
        return lambda arguments: run([bits.get(i, given) for i, given in enumerate(arguments)])
