"""The reference for new weights in a bundle whose source module is no longer at hand."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from hloflow.ir import mlir
from hloflow.ir.rewrite import retype
from hloflow.runtime.evaluate import Run
from hloflow.runtime.xla.stock import StockXla
from hloflow.spec import dataflow
from hloflow.spec.dtypes import Arrays
from hloflow.spec.wiring import all_stages
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.checkpoints.stock_readers import StockTensor, seeks_rows
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.restacked import by_layers, restacked
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.model import Oracle, Query


class ProgramsOracle(Oracle):
    """The bundle's portable programs, which passed against their source, on the new weights."""

    def __init__(
        self, bundle: Bundle, swapped: Mapping[str, LazyTensor], replaced: Mapping[str, LazyTensor]
    ) -> None:
        """The `replaced` values are in f32, and are laid out as the bundle's weights are."""
        self.bundle, shipped = bundle, bundle.manifest.weights
        stacked, stages = bundle.manifest.stacked, all_stages(bundle.manifest.functions)
        layered = {a.name for s in stages for a in s.weights.values() if a.index is not None}
        self._weights: dict[str, LazyTensor] = {}
        for name, tensor in swapped.items():
            own = restacked(
                StockTensor(shipped[name].dtype, tensor.shape, tensor, name), stacked.get(name)
            )
            unpack = name in stacked or (name in layered and not seeks_rows(tensor))
            self._weights[name] = by_layers(own) if unpack else own
        self._weights |= replaced

    def runs(self, function: str) -> bool:
        return function in self.bundle.manifest.functions

    def checksums(self, names: Collection[str] | None = None, last: bool = True) -> dict[str, str]:
        return {name: tensor.checksum() for name, tensor in self._weights.items()}

    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        programs = {key: self.bundle.program(key) for key in self.bundle.manifest.programs}
        with mlir.context():
            widens = all(retype.can_widen(mlir.parse(program)) for program in programs.values())
        runs = [Run(query.inputs, query.wide, query.probes) for query in queries]
        for name, function in self.bundle.manifest.functions.items():
            asked = (run for run, q in zip(runs, queries, strict=True) if q.function == name)
            own = [run for run in asked if widens or not run.wide]
            modules = [programs[stage.program] for stage in function.stages]
            stages = dataflow.of_stages(function, modules.__getitem__)
            StockXla(Weights(self._weights), exact_rounding=True).evaluate(*stages, own)
            for run in own:
                run.found.update(zip((s.name for s in function.outputs), run.results, strict=True))
        return [run.found for run in runs]
