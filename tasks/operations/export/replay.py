"""Running an exported module on XLA: whole, or with a few of its weights in memory at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hloflow.ir import mlir
from hloflow.ir.partition import pieces
from hloflow.ir.partition.join import Edge
from hloflow.runtime import xla
from hloflow.runtime.check.tolerance import Rule, as_rows, bundle_rule
from hloflow.runtime.effects import Recorder
from hloflow.runtime.evaluate import Run
from hloflow.runtime.runner import LoadedBundle
from hloflow.runtime.targets.target import CPU
from hloflow.runtime.xla.stock import StockXla
from hloflow.spec import dataflow
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import ValidationError, some
from hloflow.spec.report import Measure
from hloflow.spec.sizes import MIB, format_size
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.base.survey import compute_precision
from hloflow.tasks.operations.export import open_shapes
from hloflow.tasks.operations.export.function import ExportedFunction, Replay
from hloflow.tasks.sources.reference.memory import PIECE_BYTES

WHOLE_BYTES = 512 * MIB
"""An export with more weights than this is never loaded whole to be checked."""


def is_small(subject: ExportedFunction) -> bool:
    return subject.weight_bytes <= WHOLE_BYTES


def run_on_xla(
    subject: ExportedFunction,
    module: bytes,
    edge: Edge,
    weights: Mapping[str, LazyTensor],
    cases: Sequence[Arrays],
) -> Replay:
    """`module` and `weights` are as they were read back from the export."""
    if open_shapes.open_inputs(subject):
        if len(cases) > 1:  # Each has shapes of its own.
            each = [run_on_xla(subject, module, edge, weights, [inputs]) for inputs in cases]
            return Replay([outputs for ran in each for outputs in ran.outputs], each[0].how)
        shapes = {name: array.shape for name, array in cases[0].items()}
        module = open_shapes.fixed(module, edge.arguments, shapes)
    recorder, how = Recorder(), "run whole on XLA"
    whole = is_small(subject) or all(operand.kind != "weight" for operand in edge.arguments)
    steps: dataflow.Dataflow[pieces.Step]
    if whole:
        steps = dataflow.one_call(module, len(edge.arguments), len(edge.outputs))
    else:
        how = f"run on XLA in pieces of {format_size(PIECE_BYTES)} of weights"
        with mlir.parsed(module) as parsed:
            steps = pieces.split(parsed, edge.arguments, PIECE_BYTES)
    stock_xla = StockXla(Weights(weights), exact_rounding=False, host=recorder)
    with xla.compile_errors(CPU, "the export"):
        stock_xla.evaluate(steps, edge.arguments, runs := [Run(inputs) for inputs in cases])
        if whole and (recorder.calls or subject.calls_host):
            _require_same_calls(subject, cases, recorder)
            how += ", with stand-ins for its host calls, which matched the bundle's"
    return Replay([dict(zip(edge.outputs, run.results, strict=True)) for run in runs], how)


def _require_same_calls(subject: ExportedFunction, cases: Sequence[Arrays], ours: Recorder) -> None:
    """The export's host calls must be the bundle's: as many, in order, with the same values."""
    loaded, rule = load(subject, theirs := Recorder()), rule_of_programs(subject)
    for inputs in cases:
        loaded.run(inputs, subject.name)
    found, wanted = ([name for name, _ in each.calls] for each in (ours, theirs))
    if found != wanted:
        cause = f"are {some(found) or 'none'}, and the bundle's are {some(wanted)}"
        raise failure("its host calls", cause)
    for (name, sent), (_, expected) in zip(ours.calls, theirs.calls, strict=True):
        for a, b in zip(sent, expected, strict=True):
            measure = rule.shipped(as_rows(a), None, as_rows(b), len(subject.function.stages))
            share(measure, f"what {name} is sent", "reference")


def rule_of_programs(subject: ExportedFunction) -> Rule:
    precision = compute_precision(subject.programs().values())
    return replace(bundle_rule(subject.bundle.manifest), precision=precision)


def load(subject: ExportedFunction, host: Recorder) -> LoadedBundle:
    return LoadedBundle(subject.bundle, target="cpu", executables=False, resident=False, host=host)


def share(measure: Measure, name: str, case: str) -> float:
    if not measure.passed:
        raise failure(name, f"{measure.fault}, on the {case} inputs")
    return measure.share


def failure(name: str, cause: str) -> ValidationError:
    return ValidationError(
        f"the export failed its check, and wasn't published: {name} {cause}",
        "If `hloflow validate BUNDLE` passes, the format or its exporter is at fault.",
        first_failure=name,
    )
