"""Holding an export's outputs to the bundle's reference values, by the bundle's own rule."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from hloflow.ir.partition.join import Edge
from hloflow.runtime.check.chain import measure_end_to_end, stored_cases
from hloflow.runtime.check.reference_values import ReferenceValues
from hloflow.runtime.check.tolerance import Rule, as_rows, rule_for
from hloflow.runtime.effects import Recorder
from hloflow.runtime.runner import LoadedBundle
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError, ValidationError, some
from hloflow.spec.options import Options
from hloflow.spec.report import Measure
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.export import open_shapes
from hloflow.tasks.export.subject import Ran, Subject
from hloflow.tasks.survey import survey
from hloflow.tasks.validate.cases import make_cases


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Arrays
    values: ReferenceValues
    shapes: Mapping[str, tuple[int | None, ...]]
    """Those of the outputs."""


@dataclass(frozen=True)
class Expected:
    cases: list[Case]
    rule: Rule
    origin: str


RunProgram = Callable[[Subject, bytes, Edge, Mapping[str, LazyTensor], Sequence[Arrays]], Ran]


def expected_of(subject: Subject, run: RunProgram) -> Expected:
    """The stored values; or for a bundle that has none, what it gives itself."""
    validation = subject.bundle.manifest.validation
    declared = {spec.name: spec.shape for spec in subject.outputs}
    if any(case.function == subject.name for case in validation.cases):
        stored = stored_cases(subject.bundle)
        cases = [
            Case(name, given, values, declared)
            for f, name, given, values in stored
            if f == subject.name
        ]
        origin = f"the bundle's reference values ({some(case.name for case in cases)})"
        return Expected(cases, rule_for(validation), origin)
    rule, cases = _rule_of_programs(subject), []
    try:
        is_open = open_shapes.open_inputs(subject)
        for name, inputs, made in _at_two_sizes(subject, run) if is_open else _as_it_is(subject):
            values = ReferenceValues({}, made) if rule.precision else ReferenceValues(made, {})
            shapes = {output: array.shape for output, array in made.items()}
            cases.append(Case(name, inputs, values.reduced(subject.inputs, inputs), shapes))
    except InputError as error:
        raise InputError(
            "the export can't be checked: the bundle has no reference values, and doesn't run here",
            str(error).partition("\n")[0],
            "Pass --no-validate to publish it unchecked.",
        ) from None
    origin = f"the bundle's own on XLA ({some(case.name for case in cases)})"
    return Expected(cases, rule, f"{origin}, as it has no reference values")


def _drawn(subject: Subject, function: StagedFunction) -> Iterator[tuple[str, Arrays]]:
    for case in make_cases({subject.name: function}, Options()):
        yield case.name, {spec.name: case.inputs[spec.name] for spec in subject.inputs}


def _as_it_is(subject: Subject) -> Iterator[tuple[str, Arrays, Arrays]]:
    loaded = _load(subject, Recorder())
    for name, inputs in _drawn(subject, subject.function):
        yield name, inputs, loaded.run(inputs, subject.name)


def _at_two_sizes(subject: Subject, run: RunProgram) -> Iterator[tuple[str, Arrays, Arrays]]:
    """One size couldn't show that an export's dimensions are still open."""
    sized = list(itertools.islice(open_shapes.accepted(subject), 2))
    if not sized:
        raise InputError("No size that we tried suits all of its open dimensions at once.")
    function = subject.function
    [stage] = function.stages
    edge = Edge(stage.arguments, [spec.name for spec in stage.outputs])
    results = dict(zip((spec.name for spec in function.outputs), function.results, strict=True))
    for size, fixed in sized:
        for name, inputs in _drawn(subject, fixed):
            ran = run(
                subject, subject.bundle.program(stage.program), edge, subject.weights, [inputs]
            )
            assert ran.outputs
            [made] = ran.outputs
            outputs = {spec.name: made[results[spec.name]] for spec in subject.outputs}
            yield f"{name} at size {size}", inputs, outputs


def _rule_of_programs(subject: Subject) -> Rule:
    precision = survey({}, subject.programs()).precision
    return replace(rule_for(subject.bundle.manifest.validation), precision=precision)


def _load(subject: Subject, host: Recorder) -> LoadedBundle:
    return LoadedBundle(subject.bundle, target="cpu", executables=False, resident=False, host=host)


def judge(subject: Subject, expected: Expected, ran: Sequence[Arrays], *, in_f32: bool) -> float:
    """The largest error as a share of its bound. Raises if any is beyond that."""
    rule, depth, shares = expected.rule, len(subject.function.stages), [0.0]
    for case, outputs in zip(expected.cases, ran, strict=True):
        values = case.values
        for spec in subject.outputs:
            name, array = spec.name, outputs.get(spec.name)
            if array is None or array.shape != case.shapes[name]:
                raise _failure(name, f"is missing, or isn't of the shape {list(case.shapes[name])}")
            if name not in values.truth and name not in values.native:
                raise _failure(name, "has no reference values in the bundle")
            measures, _ = measure_end_to_end(
                rule, case.name, name, array, values, depth, in_f32=in_f32
            )
            shares += (_share(each, name, case.name) for _, each in measures)
    return max(shares)


def _share(measure: Measure, name: str, case: str) -> float:
    if not measure.passed:
        raise _failure(name, f"{measure.fault}, on the {case} inputs")
    return measure.share


def _failure(name: str, cause: str) -> ValidationError:
    return ValidationError(
        f"the export failed its check, and wasn't published: {name} {cause}",
        "If `hloflow validate BUNDLE` passes, the format or its exporter is at fault.",
        first_failure=name,
    )


def require_same_weights(ours: Mapping[str, LazyTensor], read: Mapping[str, LazyTensor]) -> None:
    """A tolerance would miss a few wrong values among billions."""
    for name, tensor in ours.items():
        back = read.get(name)
        if back is None or (back.dtype, back.shape) != (tensor.dtype, tensor.shape):
            found = dtypes.describe(back.dtype, back.shape) if back else "nothing"
            raise _failure(name, f"reads back as {found}")
        record = getattr(tensor, "record", None)
        if back.checksum() != (record.checksum if record else tensor.checksum()):
            raise _failure(name, "reads back with other values")


def require_same_calls(subject: Subject, cases: Sequence[Arrays], ours: Recorder) -> None:
    """The export's host calls must be the bundle's: as many, in order, with the same values."""
    loaded, rule = _load(subject, theirs := Recorder()), _rule_of_programs(subject)
    for inputs in cases:
        loaded.run(inputs, subject.name)
    found, wanted = ([name for name, _ in each.calls] for each in (ours, theirs))
    if found != wanted:
        cause = f"are {some(found) or 'none'}, and the bundle's are {some(wanted)}"
        raise _failure("its host calls", cause)
    for (name, sent), (_, expected) in zip(ours.calls, theirs.calls, strict=True):
        for a, b in zip(sent, expected, strict=True):
            measure = rule.shipped(as_rows(a), None, as_rows(b), len(subject.function.stages))
            _share(measure, f"what {name} is sent", "reference")
