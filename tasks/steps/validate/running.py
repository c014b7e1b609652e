"""A task in a child process: what it was given, and what that process has opened already."""

from __future__ import annotations

import functools
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from hloflow.spec.dtypes import Arrays
from hloflow.spec.sizes import MIB
from hloflow.storage.fs import files
from hloflow.storage.fs.spool import Spool
from hloflow.tasks.base.model import Oracle, Reference
from hloflow.tasks.steps.plan.coverage import Coverage, Route
from hloflow.tasks.steps.plan.graph import INPUTS, SOURCE, VERDICT, Task
from hloflow.tasks.steps.validate.array_file import ArrayFile, Groups
from hloflow.tasks.steps.validate.cases import InputCase
from hloflow.tasks.steps.validate.request import Candidate, PickledPlan, Request, ValidationPlan
from hloflow.tasks.steps.validate.results import Answers, ChosenInputs, TaskResult

if TYPE_CHECKING:
    from hloflow.runtime.runner import LoadedBundle
    from hloflow.tasks.steps.validate.widened import WideStages

R = TypeVar("R", bound=TaskResult)

_KEPT_SECONDS = 60

_SPOOL_SPANS, _SPOOL_SLACK = 4, 256 * MIB
"""A source may be several times its bundle: in a wider type, or as text."""


class OpenPlan:
    """A plan with its source or its bundle loaded. It holds no weights."""

    def __init__(self, plan: ValidationPlan) -> None:
        self.plan, self._routes = plan, dict[int, "LoadedBundle"]()

    @functools.cached_property
    def oracle(self) -> Oracle:
        assert isinstance(self.plan.reference, Reference)
        return self.plan.reference.start()

    @functools.cached_property
    def loaded(self) -> LoadedBundle:
        from hloflow.runtime.runner import LoadedBundle  # Only the bundle's tasks import XLA.

        own = self.plan.candidate
        assert own
        return LoadedBundle.to_check(own.bundle, own.target or "cpu", own.executables)

    @functools.cached_property
    def wide(self) -> WideStages:
        from hloflow.tasks.steps.validate.widened import WideStages

        return WideStages(self.loaded.bundle)

    def loaded_for(self, route: int) -> LoadedBundle:
        from hloflow.runtime.check.chain import reduced

        if route not in self._routes and self.plan.coverage:
            self._routes[route] = reduced(self.loaded, self.plan.coverage.routes[route].left_out)
        return self._routes[route]

    def close(self) -> None:
        if "oracle" in vars(self):
            self.oracle.close()


class SourceValues(NamedTuple):
    """By case. One that the source didn't run at a precision isn't listed there."""

    truth: dict[str, Arrays]
    native: dict[str, Arrays]


@dataclass(frozen=True)
class RunningTask:
    request: Request
    opened: OpenPlan
    given: Mapping[Task, TaskResult]

    @property
    def plan(self) -> ValidationPlan:
        return self.opened.plan

    @property
    def coverage(self) -> Coverage:
        assert self.plan.coverage
        return self.plan.coverage

    @property
    def route(self) -> Route:
        return self.coverage.routes[self.request.task.route]

    @property
    def reference(self) -> Reference:
        assert isinstance(self.plan.reference, Reference)
        return self.plan.reference

    @property
    def candidate(self) -> Candidate:
        assert self.plan.candidate
        return self.plan.candidate

    def result(self, task: Task, kind: type[R]) -> R:
        found = self.given[task]
        assert isinstance(found, kind)
        return found

    def results(self, kind: type[R]) -> dict[Task, R]:
        return {task: found for task, found in self.given.items() if isinstance(found, kind)}

    def save(self, name: str, groups: Groups) -> ArrayFile:
        return ArrayFile.of(groups, self.request.url(f"{name}.safetensors"))

    def cases(self, route: int, *, long: bool = False) -> list[InputCase]:
        """Those that are `long` go through the runtime's loop, and have checks of their own."""
        chosen = self.result(INPUTS, ChosenInputs)
        inputs, expected = chosen.inputs.open(), chosen.expected.open()
        return [
            InputCase(**own, inputs=inputs[key], expected=expected[key])
            for own in chosen.routes[route]
            if own["long"] == long and (key := f"{route}/{own['name']}")
        ]

    def values(self, route: int, index: int) -> SourceValues:
        """All that the source gave for the values that a span takes and makes."""
        spans, found = self.coverage.routes[route].spans, SourceValues({}, {})
        for leg in {spans[index].leg, spans[-1 if spans[index].has_outputs else index].leg}:
            answers = self.result(Task("reference", route, leg), Answers)
            for precision, case in answers.answered:
                getattr(found, precision).setdefault(case, {})
            for own, saved in zip(found, (answers.truth, answers.native), strict=True):
                for case, arrays in saved[index].open().items() if index in saved else ():
                    own.get(case, {}).update(arrays)
        return found


_kept: dict[str, tuple[OpenPlan, threading.Timer]] = {}


def _close(name: str) -> None:
    if kept := _kept.pop(name, None):
        kept[0].close()


@contextmanager
def running(
    request: Request, plan: PickledPlan, given: Mapping[Task, TaskResult]
) -> Iterator[RunningTask]:
    """The plan stays open for a while, since the next task here is likely to be of the same one."""
    opened, timer = _kept.pop(plan.name, None) or (OpenPlan(plan.open()), None)
    if timer:
        timer.cancel()
    try:
        with closing(_spool_for(request.task, opened.plan.coverage)) as spool, files.spooled(spool):
            yield RunningTask(request, opened, given)
    except BaseException:
        opened.close()
        raise
    timer = threading.Timer(_KEPT_SECONDS, _close, [plan.name])
    _kept[plan.name], timer.daemon = (opened, timer), True
    _close(plan.name) if request.task in (SOURCE, VERDICT) else timer.start()


def _spool_for(task: Task, coverage: Coverage | None) -> Spool:
    """Remote weights stay on the local disk during a task, which may pass over them often."""
    spans = coverage.routes[task.route].spans if coverage else ()
    own = (s for n, s in enumerate(spans) if task.span == (s.leg if task.on_source else n))
    room = _SPOOL_SPANS * sum(span.nbytes for span in own) + _SPOOL_SLACK
    return Spool(min(room, shutil.disk_usage(tempfile.gettempdir()).free // 4))
