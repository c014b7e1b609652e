"""Answering for a StableHLO source: whole where it fits, and piece by piece for the rest."""

from __future__ import annotations

from collections.abc import Sequence

from hloflow.ir import constants, mlir
from hloflow.ir.partition import pieces
from hloflow.ir.read import entry, load, shapes
from hloflow.ir.rewrite import retype, tuples
from hloflow.runtime import xla
from hloflow.runtime.evaluate import Run
from hloflow.runtime.targets.target import CPU
from hloflow.runtime.xla.stock import StockXla, as_type
from hloflow.spec import dataflow, digests, dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.storage.checkpoints import stock_readers
from hloflow.storage.tensors.lazy import HeldTensor, LazyTensor, as_bytes
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.model import Query
from hloflow.tasks.reference.module import reference, stock_weights
from hloflow.tasks.reference.module.reference import ModuleReference


def answer(truth: ModuleReference, queries: Sequence[Query]) -> list[Arrays]:
    with mlir.context():
        module = mlir.parse(truth.module)
        half = retype.half_type(module) is not None
        widens = not half or retype.can_widen(module)
    runs = {
        n: Run(query.inputs, half and query.wide, query.probes)
        for n, query in enumerate(queries)
        if widens or not query.wide
    }
    with xla.compile_errors(CPU, truth.source.name):
        untouched, known = _stock_reading(truth) if truth.fits_whole and runs else (None, {})
        weights = Weights({**truth.weights, **{n: HeldTensor.of(a) for n, a in known.items()}})
        whole = None if truth.rounded else untouched
        inner = {n: run for n, run in runs.items() if not whole or run.probes}
        if inner:
            _piecewise(truth, list(inner.values()), weights)
        for n, run in inner.items():
            for probe in truth.conversions.keys() & run.probes:
                operand, dtype = truth.conversions[probe]
                run.found[probe] = as_type(weights.read(operand), dtype, queries[n].wide)
        if whole:
            call = dataflow.one_call(whole, truth.declared, len(truth.outputs))
            again = [Run(run.inputs, run.wide) for run in runs.values()]
            stock_xla = StockXla(weights, exact_rounding=False)
            made = stock_xla.evaluate(call, truth.arguments[: truth.declared], again)
            for run, results in zip(runs.values(), made, strict=True):
                run.found.update(zip(truth.outputs, results, strict=True))
    return [runs[n].found if n in runs else {} for n in range(len(queries))]


def _piecewise(truth: ModuleReference, runs: Sequence[Run], weights: Weights[LazyTensor]) -> None:
    watched = {probe for run in runs for probe in run.probes}
    with mlir.context():
        module = mlir.parse(truth.module)
        split = pieces.split(module, truth.arguments, reference.PIECE_BYTES, truth.loops, watched)
        types = mlir.functions(module)[mlir.ENTRY].attributes["function_type"].value.results
        declared = [mlir.spec_of("a result", result).dtype for result in types]
    made = StockXla(weights, exact_rounding=True).evaluate(split, truth.arguments, runs)
    for run, results in zip(runs, made, strict=True):
        for name, value, dtype in zip(truth.outputs, results, declared, strict=True):
            run.found[name] = as_type(value, dtype, run.wide)


def _stock_reading(truth: ModuleReference) -> tuple[bytes, Arrays]:
    """The untouched module, made callable, and the weights as stock libraries read them."""
    source, calling = truth.source, truth.calling
    arrays: Arrays = {}
    with mlir.context():
        module = load.parse_whole(source.span, source.name)
        written = load.constants_of(module)
        for name, payload in truth.lifted.items():
            if tensor := constants.value_of(written[truth.origins[payload]]):
                shipped = dtypes.named(truth.weights[name].dtype).numpy
                arrays[name] = tensor.read().astype(shipped, copy=False)
        module = load.as_stablehlo(module, source.name)
        main = entry.make_main(module, calling.entry, source.name)
        if calling.platform is not None:
            entry.fix_platform(main, calling.platform, source.name)
        tuples.flatten_signature(main)
        entry.drop_results(main, calling.dropped)
        untouched = mlir.to_bytecode(shapes.refine(module, calling.shapes, source.name))
    for name in truth.bound:
        if (parts := stock_weights.blocks(truth, name)) is not None:
            arrays[name] = stock_readers.joined(parts, truth.weights[name].shape)
    return untouched, arrays


def checksums(truth: ModuleReference) -> dict[str, str]:
    stock_weights.check_other_constants(truth)
    arrays = _stock_reading(truth)[1] if truth.fits_whole else {}
    found = {name: digests.checksum([as_bytes(array)]) for name, array in arrays.items()}
    return found | stock_weights.checksums(truth, (n for n in truth.weights if n not in found))
