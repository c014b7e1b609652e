"""Each stage alone, fed the reference's input for it, so that errors neither pile up nor hide."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hloflow.ir import widen
from hloflow.runtime import arguments, xla
from hloflow.runtime.compare import Rule, as_rows
from hloflow.runtime.reference_values import ReferenceValues, real_rows
from hloflow.runtime.runner import LoadedBundle
from hloflow.runtime.verdict import Findings
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.report import Check, Measure
from hloflow.spec.signature import TOKEN
from hloflow.spec.wiring import Stage, StagedFunction
from hloflow.storage.bundle import Bundle
from hloflow.tasks.validate.cases import Case

Run = Callable[[Sequence[Array | xla.Buffer]], list[Array]]


@dataclass
class Feed:
    """One case's values so far, at one precision: the reference's where it has them, else ours."""

    inputs: Arrays
    reference: Arrays
    values: Arrays

    def arguments(self, stage: Stage, weights: dict[int, xla.Buffer], wide: bool) -> list[Array]:
        taken = []
        for position, operand in enumerate(stage.arguments):
            if operand.kind == "weight":
                taken.append(weights[position])
            else:
                array = (self.inputs if operand.kind == "input" else self.values)[operand.name]
                taken.append(dtypes.widened(array) if wide else array)
        return taken

    def carry_on(self, made: Arrays) -> None:
        for name, ours in made.items():
            theirs = self.reference.get(name)
            usable = theirs is not None and theirs.shape == ours.shape
            self.values[name] = self.reference[name].astype(ours.dtype) if usable else ours


class StageChecker:
    def __init__(
        self, bundle: Bundle, loaded: LoadedBundle, rule: Rule, findings: Findings
    ) -> None:
        self._bundle, self._loaded, self._rule, self._findings = bundle, loaded, rule, findings
        self._wide: dict[tuple[str, tuple[int, ...]], Run] = {}
        self.feeds: dict[tuple[str, str], tuple[Feed, Feed]] = {}
        """By function and case, what was fed in f32 and as shipped: a reproducer's inputs."""

    def check(
        self,
        name: str,
        cases: Sequence[tuple[Case, ReferenceValues]],
        advance: Callable[[], None],
    ) -> None:
        """Stage by stage and then case by case, so that each weight is read once."""
        function = self._bundle.manifest.functions[name]
        feeds = []
        for case, values in cases:
            inputs = arguments.bind(function.inputs, case.inputs)
            feeds.append(
                (case.name, Feed(inputs, values.truth, {}), Feed(inputs, values.native, {}))
            )
        for stage in function.stages:
            taken = enumerate(stage.arguments)
            weights = {i: self._loaded.weight(a) for i, a in taken if a.kind == "weight"}
            for case_name, truth, native in feeds:
                for check, value, measure in self._measure(function, stage, weights, truth, native):
                    self._findings.add(measure, check, name, case_name, stage.name, value)
                self.feeds[name, case_name] = truth, native
            del weights
            advance()

    def _measure(
        self,
        function: StagedFunction,
        stage: Stage,
        weights: dict[int, xla.Buffer],
        truth: Feed,
        native: Feed,
    ) -> Iterator[tuple[Check, str, Measure]]:
        def run(program: Run, feed: Feed, wide: bool) -> Arrays:
            results = program(feed.arguments(stage, weights, wide))
            return dict(zip((spec.name for spec in stage.outputs), results, strict=True))

        def rows(array: Array) -> Array:
            real = real_rows(array, function.inputs, truth.inputs)
            return as_rows(array) if real is None else as_rows(array)[real]

        half = self._rule.precision is not None
        shipped = self._loaded.executable(stage.program).on_host
        names = [spec.name for spec in stage.outputs if spec.dtype != TOKEN]
        if truth.reference:
            made = run(self._widen(stage, weights) if half else shipped, truth, wide=half)
            for name in (name for name in names if name in truth.reference):
                yield "logic", name, self._rule.logic(rows(made[name]), rows(truth.reference[name]))
            truth.carry_on(made)
        if native.reference:
            made = run(shipped, native, wide=False)
            # The logic check vouches for our f32 program, so that gives the truth for this input.
            exact = run(self._widen(stage, weights), native, wide=True) if truth.reference else None
            for name in (name for name in names if name in native.reference):
                yardstick = rows(exact[name]) if exact else None
                theirs = rows(native.reference[name])
                yield "shipped", name, self._rule.shipped(rows(made[name]), yardstick, theirs)
            native.carry_on(made)

    def _widen(self, stage: Stage, weights: dict[int, xla.Buffer]) -> Run:
        """From the stored program, or a fault in that would escape."""
        key = (stage.program, tuple(weights))
        if key not in self._wide:
            program = widen.widen_program(self._bundle.program(stage.program), key[1])
            self._wide[key] = xla.compile_for_host(program)
        return self._wide[key]
