"""Running an exported module on XLA: whole, or with a few of its weights in memory at a time."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from hloflow.ir import effects, mlir
from hloflow.ir.partition import pieces
from hloflow.ir.partition.join import Edge
from hloflow.runtime import xla
from hloflow.runtime.effects import Recorder
from hloflow.runtime.targets.target import CPU
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.signature import TOKEN
from hloflow.spec.sizes import MIB, format_size
from hloflow.spec.wiring import Operand
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.export import checking, open_shapes
from hloflow.tasks.export.subject import Ran, Subject
from hloflow.tasks.model import Query
from hloflow.tasks.reference.module import piecewise
from hloflow.tasks.reference.module.reference import PIECE_BYTES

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
    with mlir.context():
        calls_host = any(effect.host for effect in effects.in_order(mlir.parse(module)))
    with xla.compile_errors(CPU, "the export"):
        if is_small(subject) or all(operand.kind != "weight" for operand in edge.arguments):
            how, ran = "run whole on XLA", _whole(subject, module, edge, weights, cases, calls_host)
            how += ", with stand-ins for its host calls, which matched the bundle's" * calls_host
        else:
            how = f"run on XLA in pieces of {format_size(PIECE_BYTES)} of weights"
            ran = _in_pieces(module, edge, weights, cases)
    return Ran([dict(zip(edge.outputs, arrays, strict=True)) for arrays in ran], how)


def _read(weights: Mapping[str, LazyTensor], operand: Operand) -> Array:
    tensor, index = weights[operand.name], operand.index
    return (tensor if index is None else tensor.rows(index, index + 1)).read()


def _whole(
    subject: Subject,
    module: bytes,
    edge: Edge,
    weights: Mapping[str, LazyTensor],
    cases: Sequence[Arrays],
    calls_host: bool,
) -> list[list[Array]]:
    loaded = xla.compile_and_load(module, CPU, xla.devices_of(CPU)[:1])
    held = {a: _read(weights, a) for a in edge.arguments if a.kind == "weight"}
    token, ran = piecewise.as_type(None, TOKEN), []
    runs = [(inputs, Recorder()) for inputs in cases]
    for inputs, recorder in runs:
        taken = [held[a] if a in held else inputs.get(a.name, token) for a in edge.arguments]
        ran.append(loaded.answered_by(recorder).on_host(taken))
    if calls_host:
        checking.require_same_calls(subject, runs)
    return ran


def _in_pieces(
    module: bytes, edge: Edge, weights: Mapping[str, LazyTensor], cases: Sequence[Arrays]
) -> list[list[Array]]:
    read = functools.partial(_read, weights)
    positions = [n for n, operand in enumerate(edge.arguments) if operand.kind == "weight"]
    with mlir.context():
        program = pieces.split(mlir.parse(module), pieces.Wishes(positions, (), (), PIECE_BYTES))
    runs = [piecewise.Run(Query("", inputs, wide=False), wide=False) for inputs in cases]
    for run in runs:
        for number, a in zip(program.arguments, edge.arguments, strict=True):
            run.values[number] = a if a.kind == "weight" else run.query.inputs.get(a.name)
    rows = {name: tensor.shape[0] for name, tensor in weights.items() if tensor.shape}
    piecewise.Evaluator(runs, read, rows, exact_rounding=False).evaluate(program, "")

    def array(value: piecewise.Held) -> Array:
        if value is None:
            return piecewise.as_type(None, TOKEN)
        return read(value) if isinstance(value, Operand) else value

    return [[array(run.values[number]) for number in program.results] for run in runs]
