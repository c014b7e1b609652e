"""Answering for a StableHLO source: whole where it fits, and piece by piece for the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hloflow.ir import constants, mlir
from hloflow.ir.partition import pieces
from hloflow.ir.read import entry, load, shapes
from hloflow.ir.rewrite import retype, tuples
from hloflow.runtime import xla
from hloflow.runtime.evaluate import Run
from hloflow.runtime.targets.target import CPU
from hloflow.runtime.xla.stock import StockXla, as_type
from hloflow.spec import dataflow, digests, dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.storage.checkpoints import stock_readers
from hloflow.storage.tensors.lazy import HeldTensor, LazyTensor, as_bytes
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.model import Oracle, Query
from hloflow.tasks.origin import ModuleOrigin
from hloflow.tasks.process import progress
from hloflow.tasks.reference import memory
from hloflow.tasks.reference.module import stock_weights
from hloflow.tasks.transform.cast import cast


class ModuleOracle(Oracle):
    def __init__(self, origin: ModuleOrigin, shipped: Mapping[str, str], fits_whole: bool) -> None:
        self._origin, self.fits_whole = origin, fits_whole
        self.weights = {name: cast(t, shipped[name], name) for name, t in origin.weights.items()}

    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        origin = self._origin
        with mlir.context():
            module = mlir.parse(origin.module)
            half = retype.half_type(module) is not None
            widens = not half or retype.can_widen(module)
        runs = {
            n: Run(query.inputs, half and query.wide, query.probes)
            for n, query in enumerate(queries)
            if widens or not query.wide
        }
        with xla.compile_errors(CPU, origin.container.name):
            untouched, known = self._stock_reading() if self.fits_whole and runs else (None, {})
            weights = Weights({**self.weights, **{n: HeldTensor.of(a) for n, a in known.items()}})
            # Once --dtype has changed a weight, the untouched module computes something else.
            rounded = any(t.dtype != origin.weights[n].dtype for n, t in self.weights.items())
            whole = None if rounded else untouched
            inner = {n: run for n, run in runs.items() if not whole or run.probes}
            if inner:
                self._piecewise(list(inner.values()), weights)
            for n, run in inner.items():
                for probe in origin.conversions.keys() & run.probes:
                    operand, dtype = origin.conversions[probe]
                    run.found[probe] = as_type(weights.read(operand), dtype, queries[n].wide)
            if whole:
                call = dataflow.one_call(whole, origin.declared, len(origin.outputs))
                again = [Run(run.inputs, run.wide) for run in runs.values()]
                stock_xla = StockXla(weights, exact_rounding=False)
                made = stock_xla.evaluate(call, origin.arguments[: origin.declared], again)
                for run, results in zip(runs.values(), made, strict=True):
                    run.found.update(zip(origin.outputs, results, strict=True))
        return [runs[n].found if n in runs else {} for n in range(len(queries))]

    def checksums(self) -> dict[str, str]:
        stock_weights.check_other_constants(self._origin)
        arrays = self._stock_reading()[1] if self.fits_whole else {}
        found = {name: digests.checksum([as_bytes(array)]) for name, array in arrays.items()}
        for name in (name for name in self.weights if name not in arrays):
            progress.pulse()
            if (parts := stock_weights.blocks(self._origin, name, self.fits_whole)) is not None:
                found[name] = digests.checksum(as_bytes(self._shipped(name, p)) for p in parts)
        return found

    def _shipped(self, name: str, values: Array) -> Array:
        return values.astype(dtypes.named(self.weights[name].dtype).numpy, copy=False)

    def _piecewise(self, runs: Sequence[Run], weights: Weights[LazyTensor]) -> None:
        origin, watched = self._origin, {probe for run in runs for probe in run.probes}
        with mlir.context():
            module = mlir.parse(origin.module)
            split = pieces.split(
                module, origin.arguments, memory.PIECE_BYTES, origin.loops, watched
            )
            types = mlir.functions(module)[mlir.ENTRY].attributes["function_type"].value.results
            declared = [mlir.spec_of("a result", result).dtype for result in types]
        made = StockXla(weights, exact_rounding=True).evaluate(split, origin.arguments, runs)
        for run, results in zip(runs, made, strict=True):
            for name, value, dtype in zip(origin.outputs, results, declared, strict=True):
                run.found[name] = as_type(value, dtype, run.wide)

    def _stock_reading(self) -> tuple[bytes, Arrays]:
        """The untouched module, made callable, and the weights as stock libraries read them."""
        origin, source, invocation = self._origin, self._origin.container, self._origin.invocation
        arrays: Arrays = {}
        with mlir.context():
            module = load.parse_whole(source.span, source.name)
            written = load.constants_of(module)
            for name, payload in origin.lifted.items():
                if tensor := constants.value_of(written[origin.places[payload]]):
                    arrays[name] = self._shipped(name, tensor.read())
            module = load.as_stablehlo(module, source.name)
            main = entry.make_main(module, invocation.entry, source.name)
            if invocation.platform is not None:
                entry.fix_platform(main, invocation.platform, source.name)
            tuples.flatten_signature(main)
            entry.drop_results(main, invocation.dropped)
            untouched = mlir.to_bytecode(shapes.refine(module, invocation.shapes, source.name))
        for name in origin.bound:
            if (parts := stock_weights.blocks(origin, name, fits_whole=True)) is not None:
                shipped = (self._shipped(name, part) for part in parts)
                arrays[name] = stock_readers.joined(shipped, self.weights[name].shape)
        return untouched, arrays
