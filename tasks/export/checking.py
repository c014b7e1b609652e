"""Holding an export's outputs to the bundle's reference values, by the bundle's own rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hloflow.runtime.chain_check import measure_end_to_end, stored_cases
from hloflow.runtime.compare import Rule, as_rows, rule_for
from hloflow.runtime.effects import Recorder
from hloflow.runtime.reference_values import ReferenceValues
from hloflow.runtime.runner import LoadedBundle
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError, ValidationError, some
from hloflow.spec.options import Options
from hloflow.spec.report import Measure
from hloflow.storage.tensors import LazyTensor
from hloflow.tasks.export.subject import Subject
from hloflow.tasks.read.survey import survey
from hloflow.tasks.validate.cases import make_cases


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Arrays
    values: ReferenceValues


@dataclass(frozen=True)
class Expected:
    cases: list[Case]
    rule: Rule
    origin: str


def expected_of(subject: Subject) -> Expected:
    """The stored values; or for a bundle that has none, what it gives itself."""
    validation = subject.bundle.manifest.validation
    if any(case.function == subject.name for case in validation.cases):
        stored = stored_cases(subject.bundle)
        cases = [
            Case(name, given, values) for f, name, given, values in stored if f == subject.name
        ]
        origin = f"the bundle's reference values ({some(case.name for case in cases)})"
        return Expected(cases, rule_for(validation), origin)
    rule, cases = _rule_of_programs(subject), []
    try:
        loaded = _load(subject, Recorder())
        for drawn in make_cases({subject.name: subject.function}, Options()):
            inputs = {spec.name: drawn.inputs[spec.name] for spec in subject.inputs}
            made = loaded.run(inputs, subject.name)
            values = ReferenceValues({}, made) if rule.precision else ReferenceValues(made, {})
            cases.append(Case(drawn.name, inputs, values.reduced(subject.inputs, inputs)))
    except InputError as error:
        raise InputError(
            "the export can't be checked: the bundle has no reference values, and doesn't run here",
            str(error).partition("\n")[0],
            "Pass --no-validate to publish it unchecked.",
        ) from None
    return Expected(cases, rule, "the bundle's own on XLA, as it has no reference values")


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
            if array is None or array.shape != spec.shape:
                raise _failure(name, f"is missing, or isn't of the shape {list(spec.shape)}")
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


def require_same_calls(subject: Subject, runs: Sequence[tuple[Arrays, Recorder]]) -> None:
    """The export's host calls must be the bundle's: as many, in order, with the same values."""
    loaded, rule = _load(subject, theirs := Recorder()), _rule_of_programs(subject)
    for inputs, ours in runs:
        theirs.calls.clear()
        loaded.run(inputs, subject.name)
        found, wanted = ([name for name, _ in each.calls] for each in (ours, theirs))
        if found != wanted:
            cause = f"are {some(found) or 'none'}, and the bundle's are {some(wanted)}"
            raise _failure("its host calls", cause)
        for (name, sent), (_, expected) in zip(ours.calls, theirs.calls, strict=True):
            for a, b in zip(sent, expected, strict=True):
                measure = rule.shipped(as_rows(a), None, as_rows(b), len(subject.function.stages))
                _share(measure, f"what {name} is sent", "reference")
