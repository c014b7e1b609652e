"""Each stage alone, fed the reference's input for it, so that errors neither pile up nor hide."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hloflow.runtime import xla
from hloflow.runtime.check.decode import is_large
from hloflow.runtime.check.reference_values import UNLUCKY, real_rows
from hloflow.runtime.check.tolerance import Rule, as_rows
from hloflow.runtime.check.verdict import Findings
from hloflow.runtime.runner import LoadedBundle
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.generation import LOGITS
from hloflow.spec.report import Check, Measure
from hloflow.spec.signature import TOKEN, TensorSpec
from hloflow.spec.wiring import Operand, Stage, StagedFunction
from hloflow.tasks.base.process import progress
from hloflow.tasks.steps.plan.spans import Span
from hloflow.tasks.steps.validate.cases import InputCase
from hloflow.tasks.steps.validate.feed import Feed
from hloflow.tasks.steps.validate.narrow import FEWEST_ELEMENTS, unluckiest
from hloflow.tasks.steps.validate.tokenwise import Decoding, decodings
from hloflow.tasks.steps.validate.widened import StageCall, WideStages


class StageChecker:
    """For one span."""

    def __init__(
        self, loaded: LoadedBundle, wide: WideStages, rule: Rule, findings: Findings
    ) -> None:
        self._loaded, self._wide, self._rule, self._findings = loaded, wide, rule, findings
        self._exact_as_shipped = rule.precision is None and not loaded.product_bits
        """Otherwise a stage's logic is checked in f32 on the CPU, apart from its rounding."""
        self.feeds: dict[tuple[str, str], tuple[Feed, Feed]] = {}
        """By function and case, what was fed in f32 and as shipped: a reproducer's inputs."""

    def check(
        self,
        name: str,
        span: Span,
        feeds: Mapping[str, tuple[Feed, Feed]],
        late: Sequence[tuple[InputCase, Arrays]],
        ours: Arrays,
    ) -> Arrays:
        """Stage by stage and then case by case, so that each weight is read once.

        `ours` are the values of earlier spans that the reference lacks. This gives its own such.
        """
        functions = self._loaded.manifest.functions
        function = functions[name]
        self.feeds = {(name, case): pair for case, pair in feeds.items()}
        truths = {case: truth for case, (truth, _) in feeds.items() if truth.fed}
        fills_cache = function.role == "forward"
        steps = decodings(functions, truths, late, is_large(self._loaded)) if fills_cache else []
        every = {
            f"{group}/{case}": (pair[side], function, span.stages)
            for side, group in enumerate(("truth", "native"))
            for case, pair in feeds.items()
        }
        for each in steps:
            where = functions[each.step], span.steps[each.step]
            every |= {f"{each.step}/{n}": (t.feed, *where) for n, t in enumerate(each.tokens)}
        for key, (feed, its, stages) in every.items():
            specs = _crossing(its.stages[: stages.start], its.stages[stages.start : stages.stop])
            feed.take_up(specs, dtypes.under(key, ours), wide=not key.startswith("native"))
        if truths and not self._exact_as_shipped:
            self._wide.prepare(its.stages[n] for _, its, stages in every.values() for n in stages)

        for number in span.stages:
            stage = function.stages[number]
            progress.report("validate", doing=f"at {stage.name}")
            weights = self._weights(stage, {})
            self._loaded.read_ahead(name, number + 1)
            for case_name, (truth, native) in feeds.items():
                for check, value, measure in self._measure(function, stage, weights, truth, native):
                    self._findings.add(measure, check, name, case_name, stage.name, value)
            held = {stage.arguments[i]: weight for i, weight in weights.items()}
            for each in steps:
                for due in each.due_after(number):
                    self._check_tokens(due, held, each)
                for token in each.tokens:
                    token.feed.forget(each.spent_after(number))
            for feed in itertools.chain(*feeds.values()) if steps else ():
                feed.forget(steps[0].spent_after(number))
            del weights, held
            progress.report("validate", 1)
        return {
            f"{key}/{spec.name}": feed.values[spec.name]
            for key, (feed, its, stages) in every.items()
            for spec in _crossing(its.stages[: stages.stop], its.stages[stages.stop :])
            if spec.name in feed.own
        }

    def _weights(self, stage: Stage, held: Mapping[Operand, xla.Buffer]) -> dict[int, xla.Buffer]:
        taken = stage.weights.items()
        return {i: held[a] if a in held else self._loaded.weight(a) for i, a in taken}

    def _check_tokens(
        self, stage: Stage, held: Mapping[Operand, xla.Buffer], decoding: Decoding
    ) -> None:
        """A stage of a step. A token that fails is kept, for the reproducer."""
        weights = self._weights(stage, held)
        program = self._exact(stage, weights)
        for token in decoding.tokens:
            made = _named(stage, program(token.arguments(stage, weights)))
            for value, measure in token.compare(made, self._rule):
                self._findings.add(measure, "logic", decoding.step, token.case, stage.name, value)
                if not measure.passed:
                    self.feeds.setdefault((decoding.step, token.case), (token.snapshot(made),) * 2)
            token.feed.carry_on(made)
            token.feed.forget([LOGITS])

    def _shipped(self, stage: Stage) -> StageCall:
        return self._loaded.executable(stage.program).on_host

    def _exact(self, stage: Stage, weights: dict[int, xla.Buffer]) -> StageCall:
        return self._shipped(stage) if self._exact_as_shipped else self._wide.of(stage, weights)

    def _measure(
        self,
        function: StagedFunction,
        stage: Stage,
        weights: dict[int, xla.Buffer],
        truth: Feed,
        native: Feed,
    ) -> Iterator[tuple[Check, str, Measure]]:
        def run(program: StageCall, feed: Feed, wide: bool) -> Arrays:
            return _named(stage, program(feed.arguments(stage, weights, wide)))

        def rows(array: Array) -> Array:
            real = real_rows(array, function.inputs, truth.inputs)
            return as_rows(array) if real is None else as_rows(array)[real]

        half = self._rule.precision is not None
        shipped = self._shipped(stage)
        names = [spec.name for spec in stage.outputs if spec.dtype != TOKEN]
        if truth.fed:
            made = run(self._exact(stage, weights), truth, wide=half)
            for name in (name for name in names if name in truth.reference):
                yield "logic", name, self._rule.logic(rows(made[name]), rows(truth.reference[name]))
            truth.carry_on(made)
        if native.fed:
            made = run(shipped, native, wide=False)
            # The logic check vouches for our f32 program, so that gives the truth for this input.
            exact = run(self._wide.of(stage, weights), native, wide=True) if truth.fed else None
            for name in (name for name in names if name in native.reference):
                yardstick = rows(exact[name]) if exact else None
                theirs, unlucky = rows(native.reference[name]), None
                if exact and name in function.results and theirs.size < FEWEST_ELEMENTS:
                    unlucky = self._unluckiest(stage, weights, name, truth, native)
                alone = None if unlucky is None else rows(unlucky)
                measure = self._rule.shipped(rows(made[name]), yardstick, theirs, unlucky=alone)
                yield "shipped", name, measure
            native.carry_on(made)

    def _unluckiest(
        self, stage: Stage, weights: dict[int, xla.Buffer], name: str, truth: Feed, native: Feed
    ) -> Array | None:
        """For the stage alone, whose inputs err by a rounding. The chain's joins the reference."""
        wide = self._wide.of(stage, weights)

        def run(feed: Feed) -> Array:
            return _named(stage, wide(feed.arguments(stage, weights, True)))[name]

        taken = (name for name in stage.takes if name in truth.reference)
        known = [name for name in taken if truth.values[name].dtype == "float32"]
        if not known or name not in truth.reference or truth.reference[name].dtype != "float32":
            return None
        theirs = {n: dtypes.widened(native.values[n]) for n in known}
        inherited = {n: theirs[n] - truth.values[n] for n in known}
        native.reference[name + UNLUCKY] = unluckiest(run, truth, inherited, run(truth))
        roundings = {n: theirs[n] * np.float32(self._rule.epsilon / 4) for n in known}
        return unluckiest(
            run, replace(native, values=native.values | theirs), roundings, run(native)
        )


def _crossing(makers: Sequence[Stage], takers: Sequence[Stage]) -> list[TensorSpec]:
    taken = {name for stage in takers for name in stage.takes}
    return [spec for stage in makers for spec in stage.outputs if spec.name in taken]


def _named(stage: Stage, results: Sequence[Array]) -> Arrays:
    return dict(zip(stage.makes, results, strict=True))
