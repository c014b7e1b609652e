"""Comparing an export's outputs with the bundle's reference values, by the bundle's own rule."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hloflow.ir.partition.join import Edge
from hloflow.runtime.check.chain import measure_end_to_end, stored_cases
from hloflow.runtime.check.late_calls import LateCall
from hloflow.runtime.check.reference_values import ReferenceValues
from hloflow.runtime.check.tolerance import Rule, as_rows, bundle_rule
from hloflow.runtime.effects import Recorder
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError, first_line, some
from hloflow.spec.generation import IDS, SHORT_CASE
from hloflow.spec.options import Options
from hloflow.spec.wiring import StagedFunction, parts
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.operations.export import open_shapes, replay
from hloflow.tasks.operations.export.function import ExportedFunction
from hloflow.tasks.operations.export.replay import failure, load, rule_of_programs, share
from hloflow.tasks.steps.validate.cases import make_cases


@dataclass(frozen=True)
class Expectation:
    name: str
    inputs: Arrays
    values: ReferenceValues
    shapes: Mapping[str, tuple[int | None, ...]]
    """Those of the outputs."""


@dataclass(frozen=True)
class Expected:
    cases: list[Expectation]
    rule: Rule
    origin: str


def expected_of(subject: ExportedFunction) -> Expected:
    """The stored values; or for a bundle that has none, what it gives itself."""
    manifest, cases = subject.bundle.manifest, _stored(subject)
    stored = f"the bundle's reference values ({some(case.name for case in cases)})"
    if any(case.name != SHORT_CASE for case in cases):
        return Expected(cases, bundle_rule(manifest), stored)
    rule, known = bundle_rule(manifest) if cases else rule_of_programs(subject), len(cases)
    try:
        is_open = open_shapes.open_inputs(subject)
        for name, inputs, made in _at_two_sizes(subject) if is_open else _as_it_is(subject):
            cases.append(own_answer(subject, rule, name, inputs, made))
    except InputError as error:
        raise InputError(
            "the export can't be checked: the bundle has no reference values, and doesn't run here",
            first_line(error),
            "Pass --no-validate to publish it unchecked.",
        ) from None
    own = f"the bundle's own on XLA ({some(case.name for case in cases[known:])})"
    origin = f"{stored} and {own}" if known else f"{own}, as it has no reference values"
    return Expected(cases, rule, origin)


def _stored(subject: ExportedFunction) -> list[Expectation]:
    """Those that went through every layer. The short text fills the start of the main function."""
    manifest, declared = subject.bundle.manifest, {s.name: s.shape for s in subject.outputs}
    part = next(each for each in parts(manifest.functions) if subject.name in each)
    if subject.name != next(iter(part)) or not manifest.validation.cases:
        return []
    found = []
    for case, inputs, values in stored_cases(subject.bundle):
        if case.name == SHORT_CASE and case.function in part:
            call, groups = LateCall(subject.function, inputs), (values.truth, values.native)
            batch, length = call.inputs[IDS].shape
            rows = np.arange(batch * length).reshape(batch, length)[call.real]
            truth, native = ({n: as_rows(g[n]) for n in g if n in declared} for g in groups)
            values = ReferenceValues(truth, native, rows=dict.fromkeys(declared, rows))
            found.append(Expectation(case.name, call.inputs, values, declared))
        elif case.function == subject.name and not case.left_out:
            found.append(Expectation(case.name, inputs, values, declared))
    return found


def own_answer(
    subject: ExportedFunction, rule: Rule, name: str, inputs: Arrays, made: Arrays
) -> Expectation:
    """What the bundle `made` of these inputs, as the values to match."""
    values = ReferenceValues({}, made) if rule.precision else ReferenceValues(made, {})
    shapes = {output: array.shape for output, array in made.items()}
    return Expectation(name, inputs, values.reduced(subject.inputs, inputs), shapes)


def _drawn(subject: ExportedFunction, function: StagedFunction) -> Iterator[tuple[str, Arrays]]:
    for case in make_cases({subject.name: function.replace(role="plain", state=())}, Options()):
        yield case.name, {spec.name: case.inputs[spec.name] for spec in subject.inputs}


def _as_it_is(subject: ExportedFunction) -> Iterator[tuple[str, Arrays, Arrays]]:
    loaded = load(subject, Recorder())
    for name, inputs in _drawn(subject, subject.function):
        yield name, inputs, loaded.run_stored(inputs, subject.name)


def _at_two_sizes(subject: ExportedFunction) -> Iterator[tuple[str, Arrays, Arrays]]:
    """One size couldn't show that an export's dimensions are still open."""
    sized = list(itertools.islice(open_shapes.accepted(subject), 2))
    if not sized:
        raise InputError("No size that we tried suits all of its open dimensions at once.")
    function = subject.function
    [stage] = function.stages
    edge = Edge(stage.arguments, stage.makes)
    results = function.values
    program = subject.bundle.program(stage.program)
    for size, fixed in sized:
        for name, inputs in _drawn(subject, fixed):
            ran = replay.run_on_xla(subject, program, edge, subject.weights, [inputs])
            [made] = ran.outputs
            outputs = {spec.name: made[results[spec.name]] for spec in subject.outputs}
            yield f"{name} at size {size}", inputs, outputs


def judge(
    subject: ExportedFunction, expected: Expected, ran: Sequence[Arrays], *, in_f32: bool
) -> float:
    """The largest error as a share of its bound. Raises if any is beyond that."""
    rule, depth, shares = expected.rule, len(subject.function.stages), [0.0]
    for case, outputs in zip(expected.cases, ran, strict=True):
        values = case.values
        for spec in subject.outputs:
            name, array = spec.name, outputs.get(spec.name)
            if array is None or array.shape != case.shapes[name]:
                raise failure(name, f"is missing, or isn't of the shape {list(case.shapes[name])}")
            if name not in values.truth and name not in values.native:
                raise failure(name, "has no reference values in the bundle")
            measures, _ = measure_end_to_end(
                rule, case.name, name, array, values, depth, in_f32=in_f32
            )
            shares += (share(each, name, case.name) for _, each in measures)
    return max(shares)


def require_same_weights(ours: Mapping[str, LazyTensor], read: Mapping[str, LazyTensor]) -> None:
    """A tolerance would miss a few wrong values among billions."""
    for name, tensor in ours.items():
        back = read.get(name)
        if back is None or (back.dtype, back.shape) != (tensor.dtype, tensor.shape):
            found = dtypes.describe(back.dtype, back.shape) if back else "nothing"
            raise failure(name, f"reads back as {found}")
        record = getattr(tensor, "record", None)
        if back.checksum() != (record.checksum if record else tensor.checksum()):
            raise failure(name, "reads back with other values")
