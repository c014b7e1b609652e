"""What rounding did to the model. Every other check is against a source that is rounded alike.

The source runs in f32 throughout, so that only its weights differ from one run to the next.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing

import numpy as np

from hloflow.runtime.check.reference_values import real_rows
from hloflow.runtime.check.tolerance import Rule, as_rows
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import ValidationError
from hloflow.spec.options import ROUNDING
from hloflow.spec.signature import TOKEN
from hloflow.tasks.base.model import Oracle, Query
from hloflow.tasks.base.process import progress
from hloflow.tasks.steps.plan.coverage import Route
from hloflow.tasks.steps.validate.cases import InputCase
from hloflow.tasks.steps.validate.narrow import FEWEST_ELEMENTS
from hloflow.tasks.steps.validate.running import RunningTask

_TIMES_THE_MATMULS = 8
_HARMLESS_STEPS = 4
"""An error of so many of the type's epsilons is accepted, however little the matmuls' is."""

_LIMITS = {None: 0.5, "int8": 0.15, "fp8": 0.5, "int4": 0.8}
"""By scheme: ten times or more what it does to one weight, and less than an unrelated answer."""

_FEWEST_CHANGED = 0.5
"""The share of an integer output that may change, since rounding decides near ties."""


def require_undamaged(
    task: RunningTask, route: Route, cases: Sequence[InputCase], found: Mapping[str, Arrays]
) -> None:
    """`found` has, by case, the outputs of the source with its weights as they ship."""
    options, reference = task.plan.options, task.reference
    rounding = reference.rounding
    if ROUNDING in options.allow or not rounding:
        return
    scheme = options.quantize if reference.quantised else None
    runs, least = (
        _Runs(task, route, cases, found),
        _HARMLESS_STEPS * Rule(options.weight_dtype).epsilon,
    )
    if not scheme and not (rounding.saved and _beyond(runs.shipped, runs.original, least)):
        return
    if rounding.others:
        _judge_others(runs, rounding.others, options.dtype, least)
    if scheme and rounding.judged_on_text:
        return
    if fault := _beyond(runs.shipped, runs.original, _LIMITS[scheme]):
        raise ValidationError(
            f"{f'--quantize {scheme}' if scheme else f'--dtype {options.dtype}'} damages this "
            f"model: {fault}",
            "Keep the weights that matter most with --unquantized, or use a smaller --group-size "
            "or a wider scheme."
            if scheme
            else "Leave --dtype out, or use bf16 for weights that are too small for f16.",
            f"To accept that, pass --allow {ROUNDING}.",
            first_failure="rounding",
        )


class _Runs:
    """The source's outputs with some of its weights as they were saved: all cases' real rows."""

    def __init__(
        self,
        task: RunningTask,
        route: Route,
        cases: Sequence[InputCase],
        found: Mapping[str, Arrays],
    ) -> None:
        assert task.reference.rounding
        self._reference, self._rounding = task.reference, task.reference.rounding
        self._route, self._cases, self._wide = route, cases, bool(task.plan.rule.precision)
        self._known = [found.get(case.name, {}) for case in cases]
        if not any(self._known):  # Its meaning depends on its types' widths.
            self._wide, self._known = False, []

    @functools.cached_property
    def shipped(self) -> Arrays:
        reusable = self._known and not self._rounding.as_computed
        return self._rows(self._known) if reusable else self.sparing(())

    @functools.cached_property
    def original(self) -> Arrays:
        start = functools.partial(self._reference.start, quantised=self._rounding.saved)
        return self._run(self._reference.original or start)

    def sparing(self, names: Collection[str]) -> Arrays:
        quantised = {name: values for name, (values, _) in self._reference.quantised.items()}
        saved = {name: self._rounding.saved[name] for name in names}
        values = {**self._rounding.as_computed, **saved, **quantised}
        return self._run(functools.partial(self._reference.start, quantised=values))

    def _run(self, start: Callable[[], Oracle]) -> Arrays:
        progress.report("reference", doing="with its weights as they were saved")
        name, left_out = self._route.main_name, frozenset(self._route.left_out)
        queries = [Query(name, case.inputs, self._wide, left_out=left_out) for case in self._cases]
        with closing(start()) as oracle:
            return self._rows(oracle.answer(queries))

    def _rows(self, answers: Sequence[Arrays]) -> Arrays:
        function, joined = self._route.main, Arrays()
        for spec in (spec for spec in function.outputs if spec.dtype != TOKEN):
            rows = []
            for case, answer in zip(self._cases, answers, strict=True):
                if (array := answer.get(spec.name)) is not None and array.size:
                    real = real_rows(array, function.inputs, case.inputs)
                    rows.append(as_rows(array)[slice(None) if real is None else real])
            joined |= {spec.name: np.concatenate(rows)} if rows else {}
        return joined


def _judge_others(runs: _Runs, others: Sequence[str], dtype: str | None, least: float) -> None:
    """The rounding of the weights that no matmul takes, against that of the matmuls' weights."""
    spared = runs.sparing(others)
    if not _beyond(runs.shipped, spared, least):
        return
    usual = {name: _error(spared[name], rows) for name, rows in runs.original.items()}
    if not (fault := _beyond(runs.shipped, spared, least, usual)):
        return
    suspects = list(others)
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        # With only one half rounded: the half that does more.
        suspects = max(first, second, key=lambda half: _harm(runs, {*others} - {*half}, spared))
    raise ValidationError(
        f"--dtype {dtype} damages this model by rounding {suspects[0]}, which no matmul takes: "
        f"{fault}",
        "Leave --dtype out, or use --quantize, which rounds only the matmuls' weights.",
        f"To accept that, pass --allow {ROUNDING}.",
        first_failure=suspects[0],
    )


def _harm(runs: _Runs, spared: Collection[str], without: Arrays) -> float:
    return max(_error(rows, without[name]) for name, rows in runs.sparing(spared).items())


def _beyond(
    after: Arrays, before: Arrays, least: float, usual: Mapping[str, float] | None = None
) -> str | None:
    """The first output that moves by more than `least`, and far more than is `usual`."""
    for name in (name for name in after if name in before):
        # A few numbers may all be close to zero by chance.
        bound = least * max(FEWEST_ELEMENTS / after[name].size, 1) ** 0.5
        if not dtypes.named(after[name].dtype.name).inexact:
            bound = max(bound, _FEWEST_CHANGED)
        error = _error(after[name], before[name])
        if error > max(bound, _TIMES_THE_MATMULS * (usual or {}).get(name, 0)):
            beside = f", and by {usual[name]:.2g} from the matmuls' weights" if usual else ""
            return f"{name} moves by {error:.2g} of its size{beside}"
    return None


def _error(ours: Array, theirs: Array) -> float:
    """The median row's relative error, or 1 if NaN spreads. For integers, the share that differ."""
    if not dtypes.named(ours.dtype.name).inexact:
        return float((ours != theirs).mean())
    if ours.shape[1] < FEWEST_ELEMENTS and ours.size < 4 * FEWEST_ELEMENTS:
        ours, theirs = ours.reshape(1, -1), theirs.reshape(1, -1)
    finite, was_finite = np.isfinite(ours), np.isfinite(theirs)
    both = [np.where(finite & was_finite, each, 0) for each in map(dtypes.widened, (ours, theirs))]
    lost = (~finite & was_finite).any(axis=1).mean()
    return 1.0 if lost > 0.25 else Rule("float16").shipped(both[0], both[1], None).error
