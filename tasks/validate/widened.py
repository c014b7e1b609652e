"""Stored half-precision stages, run in f32."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from hloflow.ir.rewrite import blocks, retype
from hloflow.runtime import xla
from hloflow.spec.dtypes import Array
from hloflow.spec.wiring import Stage
from hloflow.storage.bundle.reader import Bundle

StageCall = Callable[[Sequence[Array | xla.Buffer]], list[Array]]

_MOST_COMPILES = 2


class WideStages:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._split = bundle.manifest.layout.tensor_parallel > 1  # Each device upcasts its part.
        self._compiled: dict[tuple[str, tuple[int, ...]], Future[xla.Loaded]] = {}

    def prepare(self, stages: Iterable[Stage]) -> None:
        """Compile these side by side, as one compile keeps only one core busy."""
        with ThreadPoolExecutor(_MOST_COMPILES) as pool:
            for key in ((stage.program, self._halves(stage)) for stage in stages):
                if key not in self._compiled:
                    self._compiled[key] = pool.submit(self._compile, *key)

    def _halves(self, stage: Stage) -> tuple[int, ...]:
        stored, taken = self._bundle.manifest.weights, stage.weights.items()
        return tuple(i for i, a in taken if stored[a.name].dtype in blocks.PASSED_AS)

    def _compile(self, program: str, halves: tuple[int, ...]) -> xla.Loaded:
        widen = retype.widen_program if self._split else blocks.widen_in_blocks
        return xla.load_on_cpu(widen(self._bundle.program(program), halves), stock=False)

    def of(self, stage: Stage, weights: Mapping[int, xla.Buffer]) -> StageCall:
        """From the stored program, or a fault in that would escape. No weight is copied."""
        self.prepare([stage])
        loaded = self._compiled[stage.program, (halves := self._halves(stage))].result()
        bits: dict[int, xla.Buffer] = {
            i: loaded.place(
                i, xla.to_host(weights[i]).view(blocks.PASSED_AS[weights[i].dtype.name])
            )
            for i in (() if self._split else halves)
        }
        return lambda given: loaded.on_host(list((dict(enumerate(given)) | bits).values()))
