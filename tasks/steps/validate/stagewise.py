"""Each stage alone, fed the reference's input for it, so that errors neither pile up nor hide."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from hloflow.runtime import xla
from hloflow.runtime.check.reference_values import UNLUCKY
from hloflow.runtime.check.tolerance import Rule
from hloflow.runtime.check.verdict import Findings
from hloflow.runtime.evaluate import Run, Value, evaluate
from hloflow.runtime.runner import LoadedBundle
from hloflow.runtime.xla.stock import as_type
from hloflow.spec import dataflow, dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.report import Check, Measure
from hloflow.spec.signature import TOKEN, TensorSpec
from hloflow.spec.wiring import Stage
from hloflow.tasks.base.process import progress
from hloflow.tasks.steps.validate.narrow import FEWEST_ELEMENTS, unluckiest
from hloflow.tasks.steps.validate.trials import StageTrial
from hloflow.tasks.steps.validate.widened import StageCall, WideStages


class LackingValueError(Exception):
    """A stage takes a value that the source didn't report, and no earlier task handed on ours."""


@dataclass(frozen=True)
class StageRun:
    """One call of a stage, as a reproducer needs it."""

    trial: StageTrial
    stage: Stage
    taken: Arrays
    made: Arrays
    passed: bool


@dataclass
class StageChecker:
    loaded: LoadedBundle
    wide: WideStages
    rule: Rule
    repeated: Collection[str]
    """The stages that aren't run alone as they ship, since an earlier one has their program."""
    observe: Callable[[StageRun], None] = lambda _: None
    findings: Findings = field(default_factory=Findings)
    unlucky: dict[str, Arrays] = field(default_factory=dict)

    def check(
        self, trials: Mapping[str, StageTrial], stages: range, ours: Mapping[str, Arrays]
    ) -> dict[str, Arrays]:
        """Trials of one function, which take each stage together, so that a weight is read once.

        `ours` are, by trial, the values of earlier stages that the source lacks. This gives more.
        """
        runs = list(trials.values())
        function, name = runs[0].function, runs[0].name
        every, inputs = function.stages, {spec.name: spec for spec in function.inputs}
        for key, trial in trials.items():
            for spec in _crossing(every[: stages.start], every[stages.start : stages.stop]):
                trial.values[spec.name] = _start(trial, spec, ours.get(key, {}))
        if not self._exact_as_shipped and any(trial.wide for trial in runs):
            self.wide.prepare(every[number] for number in stages)
        needed = {value for stage in every for value in stage.takes}
        state = {
            n for f in self.loaded.manifest.functions.values() for n in map(f.values.get, f.carried)
        }
        truths, own = {trial.case: trial for trial in runs if trial.wide}, set[tuple[int, str]]()
        held: dict[int, _BoundStage] = {}

        def call(step: dataflow.Call[int], trial: Run, given: list[Value]) -> list[Value]:
            assert isinstance(trial, StageTrial)
            number, stage = step.callee, every[step.callee]
            if number not in held:
                held.clear()  # The last stage's weights go before the next one's are read.
                progress.report("validate", doing=f"at {stage.name}")
                held[number] = _BoundStage(self, stage)
                self.loaded.read_ahead(name, number + 1)
            taken = {
                a.name: trial.state(inputs[a.name]) if value is None else value
                for a, value in zip(stage.arguments, given, strict=True)
                if a.kind != "weight"
            }
            theirs = {s.name: a for s in stage.outputs if (a := _usable(trial, s)) is not None}
            lacking = needed.intersection(stage.makes) - theirs.keys()
            own.update((id(trial), value) for value in lacking)
            if trial.wide:
                made = self._in_f32(trial, held[number], taken)
                trial.kept |= {} if function.state else {n: made[n] for n in made.keys() & state}
            elif lacking or stage.name not in self.repeated:
                made = self._as_shipped(trial, truths.get(trial.case), held[number], taken)
            else:
                made = {}
            return [
                theirs.get(value, made.get(value)) if value in needed else None
                for value in stage.makes
            ]

        flow, arguments = dataflow.of_stages(function, lambda number: number)
        evaluate(
            flow,
            arguments,
            runs,
            self.loaded.bundle.weights.read,
            call,
            ((n, runs) for n in stages),
        )
        later = [spec.name for spec in _crossing(every[: stages.stop], every[stages.stop :])]
        return {
            key: {n: trial.values[n] for n in later if (id(trial), n) in own}
            for key, trial in trials.items()
        }

    @property
    def _exact_as_shipped(self) -> bool:
        """Otherwise a stage's logic is checked in f32 on the CPU, apart from its rounding."""
        return self.rule.precision is None and not self.loaded.product_bits

    def _in_f32(self, trial: StageTrial, bound: _BoundStage, taken: Arrays) -> Arrays:
        made = bound.shipped(taken) if self._exact_as_shipped else bound.widened(taken)
        compared = {s.name: made[s.name] for s in bound.stage.outputs if s.dtype != TOKEN}
        measures = dict(trial.compare(taken, compared, self.rule))
        self._record("logic", trial, bound.stage, taken, made, measures)
        trial.last_taken = taken
        return made

    def _as_shipped(
        self, trial: StageTrial, truth: StageTrial | None, bound: _BoundStage, taken: Arrays
    ) -> Arrays:
        # The logic check vouches for our f32 program, so that gives the truth for this input.
        made, exact, measures = bound.shipped(taken), truth and bound.widened(taken), {}
        for name in (
            s.name for s in bound.stage.outputs if s.dtype != TOKEN and s.name in trial.theirs
        ):
            theirs, unlucky = trial.rows(trial.theirs[name]), None
            if truth and name in trial.function.results and theirs.size < FEWEST_ELEMENTS:
                unlucky = self._unluckiest(bound, name, truth, taken)
            measures[name] = self.rule.shipped(
                trial.rows(made[name]),
                trial.rows(exact[name]) if exact else None,
                theirs,
                unlucky=None if unlucky is None else trial.rows(unlucky),
            )
        self._record("shipped", trial, bound.stage, taken, made, measures)
        return made

    def _unluckiest(
        self, bound: _BoundStage, name: str, truth: StageTrial, native: Arrays
    ) -> Array | None:
        """For the stage alone, whose inputs err by a rounding. That for the chain is kept too."""

        def run(taken: Arrays) -> Array:
            return bound.widened(taken)[name]

        exact = truth.last_taken
        known = [n for n in bound.stage.takes if n in truth.theirs and exact[n].dtype == "float32"]
        if not known or name not in truth.theirs or truth.theirs[name].dtype != "float32":
            return None
        theirs = {n: dtypes.widened(native[n]) for n in known}
        inherited = {n: theirs[n] - exact[n] for n in known}
        self.unlucky.setdefault(truth.case, {})[name + UNLUCKY] = unluckiest(run, exact, inherited)
        roundings = {n: theirs[n] * (self.rule.epsilon / 4) for n in known}
        return unluckiest(run, native | theirs, roundings)

    def _record(
        self,
        check: Check,
        trial: StageTrial,
        stage: Stage,
        taken: Arrays,
        made: Arrays,
        measures: Mapping[str, Measure],
    ) -> None:
        for value, measure in measures.items():
            self.findings.add(measure, check, trial.name, trial.case, stage.name, value)
        self.observe(StageRun(trial, stage, taken, made, all(m.passed for m in measures.values())))


class _BoundStage:
    """A stage with its weights, which are read once for all the trials."""

    def __init__(self, checker: StageChecker, stage: Stage) -> None:
        self.stage, self._checker = stage, checker
        self._weights = {at: checker.loaded.weight(a) for at, a in stage.weights.items()}
        self._wide: StageCall | None = None

    def shipped(self, taken: Arrays) -> Arrays:
        return self._call(self._checker.loaded.executable(self.stage.program).on_host, taken)

    def widened(self, taken: Arrays) -> Arrays:
        self._wide = self._wide or self._checker.wide.of(self.stage, self._weights)
        return self._call(self._wide, {name: dtypes.widened(a) for name, a in taken.items()})

    def _call(self, program: StageCall, taken: Arrays) -> Arrays:
        given = enumerate(self.stage.arguments)
        arguments: list[Array | xla.Buffer] = [
            self._weights[at] if a.kind == "weight" else taken[a.name] for at, a in given
        ]
        return dict(zip(self.stage.makes, program(arguments), strict=True))


def _usable(trial: StageTrial, spec: TensorSpec) -> Array | None:
    """The source's value, in the type that the trial's stages take."""
    theirs = trial.theirs.get(spec.name)
    usable = theirs is not None and theirs.shape == spec.shape and spec.dtype != TOKEN
    return as_type(theirs, spec.dtype, trial.wide) if usable else None


def _start(trial: StageTrial, spec: TensorSpec, ours: Arrays) -> Array:
    found = ours.get(spec.name, _usable(trial, spec))
    if found is None:
        raise LackingValueError(spec.name)
    return found


def _crossing(makers: Sequence[Stage], takers: Sequence[Stage]) -> list[TensorSpec]:
    taken = {name for stage in takers for name in stage.takes}
    return [spec for stage in makers for spec in stage.outputs if spec.name in taken]
