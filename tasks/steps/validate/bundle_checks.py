"""The tasks that check one span of the bundle against the source's values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from hloflow.runtime import arguments
from hloflow.runtime.check.chain import check_case
from hloflow.runtime.check.late import functions_for
from hloflow.runtime.check.reference_values import ReferenceValues
from hloflow.runtime.check.stretch import Stretch
from hloflow.runtime.check.verdict import Findings
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import ValidationError
from hloflow.spec.generation import generates
from hloflow.spec.packing import part_name
from hloflow.spec.signature import TOKEN
from hloflow.storage.bundle.weights import ModelWeights
from hloflow.storage.fs import files
from hloflow.storage.tensors.packed import packed_among
from hloflow.tasks.base.process import page_cache, progress
from hloflow.tasks.steps.plan.coverage import WHOLE, Scope
from hloflow.tasks.steps.plan.graph import Task
from hloflow.tasks.steps.validate.results import ChainFindings, StageFindings
from hloflow.tasks.steps.validate.running import RunningTask
from hloflow.tasks.steps.validate.stagewise import LackingValueError, StageChecker, StageRun
from hloflow.tasks.steps.validate.trials import StageTrial, TokenTrial, few_tokens_trials

_DECODED_AT = (0.2, 1)
"""How far along each text the tokens are that `decode` is checked on."""

_SPANS_BEHIND = 1
"""How far the checks of single stages usually lag the chain."""


def check_stages(task: RunningTask) -> StageFindings | Scope:
    (_, route, index), bundle = task.request.task, task.candidate.bundle
    try:
        checker, ours = run_stages(task, route, index)
    except LackingValueError:
        if task.coverage.scope.in_order:
            raise
        return task.coverage.scope.replace(in_order=True)
    weights, own = (
        ModelWeights(bundle),
        set(task.route.spans[index].weights if route == WHOLE else ()),
    )
    packed = packed_among({n: weights[n] for n in bundle.manifest.packed if part_name(n) in own})
    return StageFindings(
        **_found(task, checker.findings),
        ours=task.save("ours", ours),
        unlucky=task.save("unlucky", checker.unlucky),
        decoded={part_name(n): each.as_type("float32").checksum() for n, each in packed.items()},
    )


def run_stages(
    task: RunningTask, route: int, index: int, observe: Callable[[StageRun], None] = lambda _: None
) -> tuple[StageChecker, dict[str, Arrays]]:
    """With the checker, our values that later spans need, by trial."""
    opened, own = task.opened, task.coverage.routes[route]
    span, given, ours = own.spans[index], defaultdict[str, Arrays](dict), dict[str, Arrays]()
    for maker, found in task.results(StageFindings).items():
        if maker.route == route and maker.span in span.makers:
            for key, arrays in found.ours.open().items():
                given[key] |= arrays
    checker = StageChecker(
        opened.loaded_for(route), opened.wide, task.plan.rule, task.coverage.repeated, observe
    )
    for name, trials in _trials(task, route, index).items():
        ours |= checker.check(trials, span.steps.get(name, span.stages), given)
    return checker, ours


def _trials(task: RunningTask, route: int, index: int) -> dict[str, dict[str, StageTrial]]:
    """By function, the main one first, since `decode` starts from the cache that it makes."""
    own, (truth, native) = task.coverage.routes[route], task.values(route, index)
    trials = list[StageTrial]()
    for case in task.cases(route):
        if case.few_tokens:
            for name in functions_for(own.functions, case.function, case.name):
                given = case.name, case.inputs, truth[case.name]
                trials += few_tokens_trials(own.functions, name, *given)
            continue
        inputs = arguments.bind(own.main.inputs, case.inputs)
        for wide, found in ((True, truth), (False, native)):
            if case.name in found:
                whole = StageTrial(
                    own.main, own.main_name, case.name, inputs, found[case.name], wide
                )
                decodes = wide and generates(own.functions) and route == task.coverage.deep
                tokens = [TokenTrial(own.functions, whole, s) for s in _DECODED_AT if decodes]
                tokens = tokens[-1:] if tokens and tokens[0].beginnings else tokens
                trials += [*(each for token in tokens for each in token.beginnings), whole, *tokens]
    return {
        name: {str(n): trial for n, trial in enumerate(trials) if trial.name == name}
        for name in own.functions
        if any(trial.name == name for trial in trials)
    }


def check_chain_of_span(task: RunningTask) -> ChainFindings:
    """It also leaves a sample of the span's reference values, for the bundle to carry."""
    (_, number, index), route = task.request.task, task.route
    span, main, found = route.spans[index], route.main, task.values(number, index)
    before = (
        task.result(Task("chain", number, index - 1), ChainFindings).carried.open() if index else {}
    )
    unlucky = (
        task.result(Task("stages", number, index), StageFindings).unlucky.open()
        if span.has_outputs
        else {}
    )
    made = {value for n in span.stages for value in main.stages[n].makes}
    outputs = {s.name for s in main.outputs if main.values[s.name] in made and s.dtype != TOKEN}
    stages = {route.main_name: span.stages, **span.steps} if len(route.spans) > 1 else {}
    findings, carried, samples = Findings(), {}, {}
    progress.report("validate", doing=f"end to end at {span.name}")
    for case in (case for case in task.cases(number) if case.shipped):
        truth, native = (own.get(case.name, {}) for own in found)
        if lacking := sorted(outputs - truth.keys() - native.keys()):
            raise ValidationError(
                f"the source doesn't give the bundle's output {lacking[0]}",
                "It is another model, or was exported otherwise.",
                first_failure=lacking[0],
            )
        if case.few_tokens:
            kept = {*route.functions[case.function].values, *(() if case.late else made)}
            values = sample = ReferenceValues(
                *({n: g[n] for n in g if n in kept} for g in (truth, native))
            )
        else:
            expected = {output: case.expected[output] for output in outputs & case.expected.keys()}
            whole = ReferenceValues(truth, native | unlucky.get(case.name, {}), expected)
            values = whole.reduced(main.inputs, case.inputs)
            sample = whole.reduced(main.inputs, case.inputs, main.values)
        stretch = Stretch(stages, before.get(case.name, {}))
        asked = case.function, case.name, case.inputs, values, task.plan.rule, findings
        check_case(
            task.opened.loaded_for(number), *asked, stretch, deep=number == task.coverage.deep
        )
        carried[case.name] = stretch.after
        samples[case.name] = sample.to_arrays() if task.candidate.is_draft else {}
    _make_room(task, index - _SPANS_BEHIND)
    return ChainFindings(
        **_found(task, findings),
        agreement=tuple(findings.agreement) if number == WHOLE else (),
        carried=task.save("carried", carried),
        samples=task.save("samples", samples),
    )


def _make_room(task: RunningTask, index: int) -> None:
    """Free the pages of a span that is checked, for the next to reuse: fresh ones cost more."""
    manifest, spans = task.candidate.bundle.manifest, task.route.spans
    if index >= 0 and task.request.task.route == WHOLE and manifest.store == "safetensors":
        done, next_ = (
            {manifest.weights[n].path for n in span.weights} for span in spans[index : index + 2]
        )
        urls = (files.join(task.candidate.bundle.root, path) for path in done - next_)
        page_cache.make_room(urls, manifest.weight_bytes)


def _found(task: RunningTask, findings: Findings) -> dict[str, Any]:
    executables = task.opened.loaded.executables
    return {
        "comparisons": tuple(findings.comparisons),
        "executables_run": executables.in_use,
        "executables_foreign": executables.foreign,
        "executables_broken": executables.broken,
    }
