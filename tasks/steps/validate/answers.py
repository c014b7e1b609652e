"""The tasks that choose the inputs and run the source's framework on them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import HloflowError
from hloflow.spec.generation import generates, long_steps
from hloflow.spec.packing import part_name
from hloflow.tasks.base.model import Query
from hloflow.tasks.steps.plan.coverage import REDUCED, WHOLE, Route, Scope
from hloflow.tasks.steps.plan.graph import Task
from hloflow.tasks.steps.validate.carried import carried_case
from hloflow.tasks.steps.validate.cases import (
    InputCase,
    differ_in_kind,
    make_cases,
    short_case,
    takes_users_inputs,
)
from hloflow.tasks.steps.validate.late_cases import late_cases
from hloflow.tasks.steps.validate.results import Answers, ChosenInputs
from hloflow.tasks.steps.validate.running import RunningTask

Pass = tuple[str, str]
"""`truth` or `native`, and a case's name."""


def choose_inputs(task: RunningTask) -> ChosenInputs:
    routes = _cases(task)
    every = {f"{n}/{case.name}": case for n, cases in enumerate(routes) for case in cases}
    described = ("function", "name", "padded", "long", "shipped")
    return ChosenInputs(
        routes=[[{key: getattr(case, key) for key in described} for case in own] for own in routes],
        inputs=task.save("inputs", {key: case.inputs for key, case in every.items()}),
        expected=task.save("expected", {key: case.expected for key, case in every.items()}),
    )


def _cases(task: RunningTask) -> list[list[InputCase]]:
    """For each route."""
    coverage, options, oracle = task.coverage, task.plan.options, task.opened.oracle
    whole = coverage.routes[WHOLE]
    functions = whole.functions if generates(whole.functions) else {whole.main_name: whole.main}
    if takes_users_inputs(task.plan.functions, options) != whole.main_name:
        options = options.replace(inputs=None, expected=None)
    cases = make_cases(functions, options, oracle.examples())
    cases += filter(None, [carried_case(task)])
    late = late_cases(functions, oracle, options.seed) if long_steps(functions) else []
    if not coverage.repeated:
        return [cases + late]
    drawn, given = [case for case in cases if case.drawn], [c for c in cases if not c.drawn]
    if task.plan.rule.precision == "float16":  # Any set may overflow, in any layer.
        everywhere = drawn
    elif coverage.deep == REDUCED:
        everywhere = [] if coverage.short else drawn[:1]
    else:
        second = drawn[1:] if differ_in_kind(whole.main.inputs) else []
        everywhere = [*drawn[:1], *(replace(case, shipped=False) for case in second)]
    if coverage.deep == WHOLE:
        return [everywhere + given + late]
    short = [short_case(functions, coverage.short, options.seed)] if coverage.short else []
    again = [replace(case, expected={}) for case in cases if not case.long]
    return [short + everywhere + given, again + late]


def answer(task: RunningTask) -> Answers | Scope:
    """Take a route's cases through some spans, from where the task before left them."""
    try:
        return _answer(task)
    except (HloflowError, MemoryError):
        raise
    except Exception:  # A model may fail in any way on a short text, or with layers left out.
        if task.coverage.deep == WHOLE:
            raise
        return task.coverage.scope.replace(thorough=True)


def _answer(task: RunningTask) -> Answers:
    (_, number, leg), route, oracle = task.request.task, task.route, task.opened.oracle
    covered = [index for index, span in enumerate(route.spans) if span.leg == leg]
    last, queries = leg == route.legs[-1], _queries(task)
    checksums = _checksums(task, covered, last) if number == WHOLE else {}
    before = (
        task.result(Task("reference", number, route.spans[leg - 1].leg), Answers) if leg else None
    )
    carried = before.carried.open() if before else {}
    found = {key: carried.get("/".join(key), {}) for key in queries}
    made = _names(route, covered)[1] - set(route.main.carried)
    until = frozenset(n for n in made if not n.startswith("%")).difference(*found.values())

    state: Arrays | None = None if before and before.ended else carried.get("state", {})
    if state is not None and queries and (until or last):
        answers, state = oracle.advance(list(queries.values()), until, last, state)
        found = {key: found[key] | each for key, each in zip(found, answers, strict=True)}

    def only(names: set[str]) -> dict[Pass, Arrays]:
        return {key: {n: own[n] for n in own if n in names} for key, own in found.items()}

    wanted = {index: set.union(*_names(route, [index])) for index in covered}
    outputs = {spec.name for spec in route.main.outputs}
    for index in (n for n in range(leg) if last and route.spans[n].has_outputs):
        wanted[index] = set.union(*_names(route, [index])) & outputs
    later = set.union(*_names(route, range(covered[-1] + 1, len(route.spans)))) | outputs
    carry = {"/".join(key): own for key, own in only(later).items()} | {"state": state or {}}
    truth, native = (
        {
            index: task.save(
                f"{precision}-{index}",
                {c: own for (p, c), own in only(names).items() if p == precision},
            )
            for index, names in wanted.items()
        }
        for precision in ("truth", "native")
    )
    return Answers(
        truth=truth,
        native=native,
        carried=task.save("carried", {} if last else carry),
        ended=state is None,
        answered=tuple(key for key in found if found[key] or (before and key in before.answered)),
        checksums=checksums,
        layers=oracle.layers() if number == WHOLE and task.coverage.deep == REDUCED else {},
    )


def _checksums(task: RunningTask, covered: Iterable[int], last: bool) -> dict[str, str]:
    names = {name for index in covered for name in task.route.spans[index].weights}
    if task.route.main.size_of:  # Its reference reads what the largest size's has read.
        taken = {name for each in task.route.functions.values() for name in each.weights}
        if not (names := names & taken - task.coverage.earlier):
            return {}
    quantised = {n: pair for n, pair in task.reference.quantised.items() if part_name(n) in names}
    every = last and not task.request.task.span
    checksums = task.opened.oracle.checksums(None if every else {*names, *quantised}, last)
    for name, (values, original) in quantised.items():
        checksums[part_name(name)] = values.checksum()
        if name not in checksums:  # No file holds one that an adapter has changed.
            checksums[name] = original.checksum()
    return checksums


def _queries(task: RunningTask) -> dict[Pass, Query]:
    route, half, cases = (
        task.route,
        bool(task.plan.rule.precision),
        task.cases(task.request.task.route),
    )
    probes = frozenset(n for stage in route.main.stages for n in stage.makes) - set(
        route.main.values
    )

    def query(case: InputCase, wide: bool) -> Query:
        return Query(route.main_name, case.inputs, wide, probes, frozenset(route.left_out))

    truth = {("truth", case.name): query(case, half) for case in cases}
    return truth | {("native", c.name): query(c, False) for c in cases if half and c.shipped}


def _names(route: Route, spans: Iterable[int]) -> tuple[set[str], set[str]]:
    """The values that these spans take, and those that they make, with outputs by both names."""
    stages = [route.main.stages[n] for index in spans for n in route.spans[index].stages]
    taken = {name for stage in stages for name in stage.takes}
    made = {name for stage in stages for name in stage.makes}
    return taken, made | {name for name, value in route.main.values.items() if value in made}
