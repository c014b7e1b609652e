"""Running an exported module on XLA: whole, or with a few of its weights in memory at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hloflow.ir import mlir
from hloflow.ir.partition import pieces
from hloflow.ir.partition.join import Edge
from hloflow.runtime import xla
from hloflow.runtime.effects import Recorder
from hloflow.runtime.evaluate import Run
from hloflow.runtime.targets.target import CPU
from hloflow.runtime.xla.stock import StockXla
from hloflow.spec import dataflow
from hloflow.spec.dtypes import Arrays
from hloflow.spec.sizes import MIB, format_size
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.weights import Weights
from hloflow.tasks.export import checking, open_shapes
from hloflow.tasks.export.subject import Ran, Subject
from hloflow.tasks.reference.memory import PIECE_BYTES

WHOLE_BYTES = 512 * MIB
"""An export with more weights than this is never loaded whole to be checked."""


def is_small(subject: Subject) -> bool:
    return subject.weight_bytes <= WHOLE_BYTES


def run_on_xla(
    subject: Subject,
    module: bytes,
    edge: Edge,
    weights: Mapping[str, LazyTensor],
    cases: Sequence[Arrays],
) -> Ran:
    """`module` and `weights` are as they were read back from the export."""
    if not open_shapes.open_inputs(subject):
        return _run(subject, module, edge, weights, cases)
    each = [
        _run(subject, open_shapes.fixed(module, edge.arguments, inputs), edge, weights, [inputs])
        for inputs in cases
    ]
    return Ran([outputs for ran in each for outputs in ran.outputs or ()], each[0].how)


def _run(
    subject: Subject,
    module: bytes,
    edge: Edge,
    weights: Mapping[str, LazyTensor],
    cases: Sequence[Arrays],
) -> Ran:
    recorder, how = Recorder(), "run whole on XLA"
    whole = is_small(subject) or all(operand.kind != "weight" for operand in edge.arguments)
    if whole:
        steps = dataflow.one_call(module, len(edge.arguments), len(edge.outputs))
    else:
        how = f"run on XLA in pieces of {format_size(PIECE_BYTES)} of weights"
        with mlir.context():
            steps = pieces.split(mlir.parse(module), edge.arguments, PIECE_BYTES)
    stock_xla = StockXla(Weights(weights), exact_rounding=False, host=recorder)
    with xla.compile_errors(CPU, "the export"):
        ran = stock_xla.evaluate(steps, edge.arguments, [Run(inputs) for inputs in cases])
        effects = subject.bundle.manifest.effects
        if whole and (
            recorder.calls or any(e.host and e.function == subject.name for e in effects)
        ):
            checking.require_same_calls(subject, cases, recorder)
            how += ", with stand-ins for its host calls, which matched the bundle's"
    return Ran([dict(zip(edge.outputs, arrays, strict=True)) for arrays in ran], how)
