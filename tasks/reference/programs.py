"""The reference for new weights in a bundle whose source module is no longer at hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hloflow.spec import digests, dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.wiring import Operand
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.checkpoints import stock_readers
from hloflow.storage.tensors.lazy import LazyTensor, as_bytes
from hloflow.tasks.model import Query, Reference, stage_weight_bytes


@dataclass(frozen=True)
class ProgramsReference(Reference):
    """The bundle's portable programs, which passed against their source, on the new weights."""

    bundle: Bundle
    weights: Mapping[str, LazyTensor] = field(repr=False)

    @property
    def description(self) -> str:
        return (
            "the source bundle's validated portable programs on stock XLA, with the new weights "
            "as their own format's library reads them"
        )

    @property
    def peak_bytes(self) -> int:
        stages = (stage for f in self.bundle.manifest.functions.values() for stage in f.stages)
        return 4 * max(stage_weight_bytes(stage, self.weights) for stage in stages)

    def _shipped(self, name: str, array: Array) -> Array:
        return array.astype(
            dtypes.named(self.bundle.manifest.weights[name].dtype).numpy, copy=False
        )

    def _weight(self, operand: Operand) -> Array:
        if operand.index is None:
            array = stock_readers.read(self.weights[operand.name], operand.name)
            return self._shipped(operand.name, array)
        layer = self.weights[operand.name].rows(operand.index, operand.index + 1)
        return self._shipped(operand.name, layer.read())

    def checksums(self) -> dict[str, str]:
        return {
            name: digests.checksum(
                as_bytes(self._shipped(name, block)) for block in stock_readers.blocks(tensor, name)
            )
            for name, tensor in self.weights.items()
        }

    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        from hloflow.ir import mlir
        from hloflow.ir.rewrite import widen

        with mlir.context():
            programs = map(self.bundle.program, self.bundle.manifest.programs)
            widens = all(widen.can_widen(mlir.parse(program)) for program in programs)
        return [self._run(query) if widens or not query.wide else {} for query in queries]

    def _run(self, query: Query) -> Arrays:
        from hloflow.ir.rewrite import widen
        from hloflow.runtime import xla

        function, compiled = self.bundle.manifest.functions[query.function], {}
        inputs = {n: dtypes.widened(a) if query.wide else a for n, a in query.inputs.items()}
        values: Arrays = {}
        for stage in function.stages:
            weights = tuple(i for i, a in enumerate(stage.arguments) if a.kind == "weight")
            if (stage.program, weights) not in compiled:
                program = self.bundle.program(stage.program)
                program = widen.widen_program(program, weights) if query.wide else program
                compiled[stage.program, weights] = xla.compile_for_host(
                    program, exact_rounding=True
                )
            taken = [
                self._weight(a)
                if a.kind == "weight"
                else (inputs if a.kind == "input" else values)[a.name]
                for a in stage.arguments
            ]
            results = compiled[stage.program, weights](taken)
            values.update(zip((spec.name for spec in stage.outputs), results, strict=True))
        outputs = zip(function.outputs, function.results, strict=True)
        return values | {spec.name: values[result] for spec, result in outputs}
