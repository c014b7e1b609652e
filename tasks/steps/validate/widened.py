"""Stored half-precision stages, run in f32."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from hloflow.ir import mlir
from hloflow.ir.rewrite import blocks, retype
from hloflow.ir.shard import shardings
from hloflow.runtime import xla
from hloflow.runtime.xla.cached import load_cached
from hloflow.spec.dtypes import Array
from hloflow.spec.wiring import Stage
from hloflow.storage.bundle.reader import Bundle

StageCall = Callable[[Sequence[Array | xla.Buffer]], list[Array]]

_MOST_COMPILES = 2


class WideStages:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._split = bundle.manifest.layout.tensor_parallel > 1
        # No signature vouches for the machine code in the cache.
        self._load = xla.load_on_cpu if bundle.is_signed else load_cached
        self._compiled: dict[tuple[str, tuple[int, ...]], Future[xla.Loaded]] = {}

    def prepare(self, stages: Iterable[Stage]) -> None:
        """Compile these side by side, as one compile keeps only one core busy."""
        with ThreadPoolExecutor(_MOST_COMPILES) as pool:
            for key in ((stage.program, self._halves(stage)) for stage in stages):
                if key not in self._compiled:
                    self._compiled[key] = pool.submit(self._compile, *key)

    def _halves(self, stage: Stage) -> tuple[int, ...]:
        stored, taken = self._bundle.manifest.weights, stage.weights.items()
        return tuple(i for i, a in taken if stored[a.names[0]].dtype in blocks.PASSED_AS)

    def _compile(self, program: str, halves: tuple[int, ...]) -> xla.Loaded:
        stored = self._bundle.program(program)
        if not self._split:
            return self._load(blocks.widen_in_blocks(stored, halves), stock=False)
        with mlir.parsed(stored) as module:
            if shardings.has_code_for_each_device(module):
                return self._load(retype.widen_program(stored, halves), stock=False)
            # Annotations change no value, and with them the devices would upcast whole weights.
            shardings.forget(module)
            shardings.set_partitions(module, 1)
            return self._load(blocks.widen_in_blocks(mlir.to_bytecode(module), halves), stock=False)

    def of(self, stage: Stage, weights: Mapping[int, xla.Buffer]) -> StageCall:
        """From the stored program, or a fault in that would escape. No weight is copied."""
        self.prepare([stage])
        loaded = self._compiled[stage.program, (halves := self._halves(stage))].result()
        own: dict[int, xla.Buffer] = {}
        for i, operand in stage.weights.items() if len(loaded.devices) == 1 else ():
            if self._split or i in halves:
                held = (
                    self._bundle.weights.read(operand) if self._split else xla.to_host(weights[i])
                )
                own[i] = loaded.place(
                    i, held.view(blocks.PASSED_AS.get(held.dtype.name, held.dtype))
                )
        return lambda given: loaded.on_host(list((dict(enumerate(given)) | own).values()))
