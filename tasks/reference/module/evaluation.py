"""Answering for a StableHLO source: whole where it fits, and piece by piece for the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hloflow.ir import constants, mlir
from hloflow.ir.partition import pieces
from hloflow.ir.read import entry, load, shapes, stock
from hloflow.ir.rewrite import tuples, widen
from hloflow.runtime import xla
from hloflow.runtime.targets.target import CPU
from hloflow.spec import digests, dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.wiring import Operand
from hloflow.storage.checkpoints import stock_readers
from hloflow.storage.tensors.lazy import as_bytes
from hloflow.tasks.model import Query
from hloflow.tasks.reference.module import piecewise, reference, stock_weights
from hloflow.tasks.reference.module.reference import ModuleReference


def answer(truth: ModuleReference, queries: Sequence[Query]) -> list[Arrays]:
    with mlir.context():
        module = mlir.parse(truth.module)
        half = widen.half_type(module) is not None
        widens = not half or widen.can_widen(module)
    with xla.compile_errors(CPU, truth.source.name):
        return _answer(truth, queries, half, widens)


def _answer(
    truth: ModuleReference, queries: Sequence[Query], half: bool, widens: bool
) -> list[Arrays]:
    asked = [query for query in queries if widens or not query.wide]
    untouched, known = _stock_reading(truth) if truth.fits_whole and asked else (None, {})

    def weight(operand: Operand) -> Array:
        index, tensor = operand.index, truth.weights[operand.name]
        if operand.name in known:
            return known[operand.name] if index is None else known[operand.name][index : index + 1]
        return (tensor if index is None else tensor.rows(index, index + 1)).read()

    runs_whole = untouched is not None and not truth.rounded
    whole = asked if runs_whole else []
    inner = [q for q in asked if not runs_whole or q.probes]
    found = {id(query): Arrays() for query in queries}
    for query, values in zip(inner, _piecewise(truth, inner, half, weight), strict=True):
        found[id(query)] = values
    if untouched is not None:
        programs = piecewise.Programs(exact_rounding=False)
        for query in whole:
            arguments = [
                weight(operand) if operand.kind == "weight" else _input(query, operand)
                for operand in truth.arguments[: truth.declared]
            ]
            results = programs.get(untouched, half and query.wide)(arguments)
            found[id(query)].update(zip(truth.outputs, results, strict=True))
    return [found[id(query)] for query in queries]


def _input(query: Query, operand: Operand) -> Array | None:
    """None for a token, which callers needn't pass."""
    return query.inputs.get(operand.name)


def _piecewise(
    truth: ModuleReference, queries: Sequence[Query], half: bool, weight: Callable[[Operand], Array]
) -> list[Arrays]:
    if not queries:
        return []
    wishes = pieces.Wishes(
        weights=[n for n, operand in enumerate(truth.arguments) if operand.kind == "weight"],
        loops=truth.loops,
        watched={probe for query in queries for probe in query.probes},
        budget=reference.PIECE_BYTES,
    )
    with mlir.context():
        module = mlir.parse(truth.module)
        program = pieces.split(module, wishes)
        types = mlir.functions(module)[mlir.ENTRY].attributes["function_type"].value.results
        result_types = [mlir.spec_of("a result", result).dtype for result in types]
    runs = [piecewise.Run(query, wide=half and query.wide) for query in queries]
    for run in runs:
        for number, operand in zip(program.arguments, truth.arguments, strict=True):
            run.values[number] = operand if operand.kind == "weight" else _input(run.query, operand)
    rows = {name: tensor.shape[0] for name, tensor in truth.weights.items() if tensor.shape}
    piecewise.Evaluator(runs, weight, rows).evaluate(program, "")
    for run in runs:
        for name, number, dtype in zip(truth.outputs, program.results, result_types, strict=True):
            value = run.values[number]
            value = weight(value) if isinstance(value, Operand) else value
            run.found[name] = piecewise.as_type(value, dtype, run.wide)
        for probe in run.query.probes & truth.conversions.keys():
            operand, dtype = truth.conversions[probe]
            run.found[probe] = piecewise.as_type(weight(operand), dtype, run.query.wide)
    return [run.found for run in runs]


def _stock_reading(truth: ModuleReference) -> tuple[bytes, Arrays]:
    """The untouched module, made callable, and the weights as stock libraries read them."""
    source, calling = truth.source, truth.calling
    arrays: Arrays = {}
    with mlir.context():
        module = stock.parse_whole(source.span, source.name)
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
