"""Validation's tasks, and the tasks whose results each one takes. Pure."""

from __future__ import annotations

from typing import Literal, NamedTuple

from hloflow.tasks.steps.plan.coverage import Coverage

Kind = Literal["inputs", "reference", "source", "stages", "chain", "verdict"]
"""Choosing the inputs, running the source, and checking what only its outputs show. Then running
the bundle's stages alone, running them end to end, and judging all the findings."""


class Task(NamedTuple):
    kind: Kind
    route: int = 0
    span: int = 0

    @property
    def on_source(self) -> bool:
        """Whether it needs nothing of the bundle, and so can run while that is written."""
        return self.kind in ("inputs", "reference", "source")

    def __str__(self) -> str:
        return f"{self.kind}-{self.route}-{self.span}"


Graph = dict[Task, tuple[Task, ...]]
"""Each task comes after those that it needs."""

INPUTS, SOURCE, VERDICT = Task("inputs"), Task("source"), Task("verdict")


def task_graph(coverage: Coverage | None) -> Graph:
    """With no `coverage`, the bundle is checked against values that are stored."""
    if coverage is None:
        return {VERDICT: ()}
    graph: Graph = {INPUTS: ()}
    ends = []
    for number, route in enumerate(coverage.routes):
        before: tuple[Task, ...] = ()
        for leg in route.legs:
            graph[task := Task("reference", number, leg)] = (INPUTS, *before)
            before = (task,)
        outputs = {span.leg for span in route.spans if span.has_outputs} | {route.legs[-1]}
        ends += [Task("reference", number, leg) for leg in sorted(outputs)]
    graph[SOURCE] = (INPUTS, *ends)
    for number, route in enumerate(coverage.routes):
        for index, span in enumerate(route.spans):
            legs = sorted({span.leg, route.legs[-1]}) if span.has_outputs else [span.leg]
            values = (INPUTS, *(Task("reference", number, leg) for leg in legs))
            every = span.has_outputs or coverage.scope.in_order
            makers = sorted(span.makers if every else span.inner_makers)
            stages = Task("stages", number, index)
            graph[stages] = (*values, *(Task("stages", number, n) for n in makers))
            earlier = [Task("chain", number, index - 1)] if index else []
            graph[Task("chain", number, index)] = (*values, *earlier, *[stages] * span.has_outputs)
    graph[VERDICT] = tuple(graph)
    return graph
