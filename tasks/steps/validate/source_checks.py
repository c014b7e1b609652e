"""The task that checks what only the source's outputs show: NaN, a constant, rounding, padding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hloflow.runtime.check.tolerance import as_rows
from hloflow.spec import dtypes
from hloflow.spec.errors import ValidationError
from hloflow.spec.options import ZEROS
from hloflow.spec.wiring import StagedFunction
from hloflow.tasks.steps.plan.coverage import WHOLE, Scope
from hloflow.tasks.steps.validate.carried import require_consistent_text
from hloflow.tasks.steps.validate.cases import InputCase
from hloflow.tasks.steps.validate.damage import require_undamaged
from hloflow.tasks.steps.validate.dimensions import allowances
from hloflow.tasks.steps.validate.long_texts import long_answers
from hloflow.tasks.steps.validate.results import Refusal, SourceFindings
from hloflow.tasks.steps.validate.running import RunningTask, SourceValues
from hloflow.tasks.steps.validate.short_inputs import padding_fault


def check_source(task: RunningTask) -> SourceFindings | Scope:
    """Where fewer inputs or layers than all leave a doubt, a thorough validation decides."""
    coverage = task.coverage
    values = [_outputs(task, route) for route in range(len(coverage.routes))]
    wider = coverage.scope.replace(thorough=True)
    if coverage.repeated and _proves_little(task, values[WHOLE]):
        return wider
    try:
        cases, main = _texts(task, coverage.deep), coverage.routes[WHOLE].main
        _refuse_only_nan(task, main, cases, values[-1])
        _refuse_constant(task, main, cases, values[-1])
        damage = next(filter(None, (_damage(task, *each) for each in enumerate(values))), None)
        fault = padding_fault(task, cases, values[-1].truth)
        require_consistent_text(task)
    except ValidationError as error:
        return wider if coverage.repeated else SourceFindings(refusal=(str(error), error.details))
    if damage and coverage.repeated:
        return wider
    long_texts = task.save("long", long_answers(task))
    allowed = allowances(task, cases, values[-1].truth)
    return SourceFindings(
        damage=damage, padding_fault=fault, allowed=allowed, long_texts=long_texts
    )


def _texts(task: RunningTask, route: int) -> list[InputCase]:
    """The cases that start at the first token."""
    return [case for case in task.cases(route) if not case.late]


def _outputs(task: RunningTask, route: int) -> SourceValues:
    """With the other values of the spans that make them."""
    found = SourceValues({}, {})
    for index, span in enumerate(task.coverage.routes[route].spans):
        for own, more in (
            zip(found, task.values(route, index), strict=True) if span.has_outputs else ()
        ):
            own.update({case: own.get(case, {}) | arrays for case, arrays in more.items()})
    return found


def _proves_little(task: RunningTask, found: SourceValues) -> bool:
    """Whether the values that passed through every layer could hide a fault in one."""
    for case in _texts(task, WHOLE):
        if not (truth := found.truth.get(case.name)):  # The program can't run in f32.
            return True
        floats = (a for a in truth.values() if a.size and dtypes.named(a.dtype.name).inexact)
        for rows in map(as_rows, floats):
            constant = len(rows) > 1 and (rows == rows[0]).all() and task.plan.rule.finite
            if constant or np.isnan(rows).any() or not np.isfinite(rows).any():
                return True
    return False


def _damage(task: RunningTask, route: int, found: SourceValues) -> Refusal | None:
    try:
        require_undamaged(task, task.coverage.routes[route], _texts(task, route), found.truth)
    except ValidationError as error:
        return str(error), error.details
    return None


def _refuse_only_nan(
    task: RunningTask, function: StagedFunction, cases: Sequence[InputCase], found: SourceValues
) -> None:
    """An overflow of the shipped type alone is left to a `finite` rule, which names the layer."""
    if any(case.name == "empty" for case in cases):
        return
    foretold = {output for case in cases for output in case.expected}
    by_case = found.truth | ({} if task.plan.rule.finite else found.native)
    answers = [by_case[case.name] for case in cases if case.name in by_case]
    for spec in (spec for spec in function.outputs if spec.name not in foretold):
        known = [a for own in answers if (a := own.get(spec.name)) is not None and a.size]
        inexact = known and dtypes.named(known[0].dtype.name).inexact
        if inexact and not any(np.isfinite(array).any() for array in known):
            raise ValidationError(
                f"every set of inputs makes {spec.name} all NaN or infinite in the source "
                "itself, which proves nothing",
                "Pass inputs that it is meant for with --inputs FILE, and check the weights. "
                "If that result is meant, give it with --expected.",
                first_failure=spec.name,
            )


def _refuse_constant(
    task: RunningTask, function: StagedFunction, cases: Sequence[InputCase], found: SourceValues
) -> None:
    """A trained network's output depends on its input. An export's may be meant not to."""
    if not task.plan.rule.finite or ZEROS in task.plan.options.allow:
        return
    given = [spec.name for spec in function.inputs if not spec.mask]
    if all(np.array_equal(case.inputs[n], cases[0].inputs[n]) for case in cases for n in given):
        return
    for spec in function.outputs:
        first, *others = (found.truth.get(case.name, {}).get(spec.name) for case in cases)
        if first is None or not all(o is not None and np.array_equal(first, o) for o in others):
            return
    raise ValidationError(
        f"the source itself gives the same {function.outputs[0].name} for every input",
        "Some of its weights are probably zeros, as in a file that was only partly downloaded. "
        "Fetch or save it again.",
        f"If the model is meant to be so, pass --allow {ZEROS}.",
        first_failure=function.outputs[0].name,
    )
