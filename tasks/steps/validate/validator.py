"""Validate: what was written, read back from the bundle, against the source's own numbers.

This side only submits the graph of tasks, and waits for the verdict. It holds no arrays.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

from hloflow.runtime.check.tolerance import Rule
from hloflow.spec import digests
from hloflow.spec.errors import InputError
from hloflow.storage.bundle.ledger import failure_folder
from hloflow.storage.code_digest import code_digest
from hloflow.storage.fs import files
from hloflow.storage.fs.ownership import Owned
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.locate.model_folder import CONFIG
from hloflow.tasks.base.model import Reference, StoredValues
from hloflow.tasks.base.process import progress
from hloflow.tasks.steps.dest.draft import Draft
from hloflow.tasks.steps.dest.workspace import Workspace
from hloflow.tasks.steps.plan.coverage import REDUCED, Coverage, Scope
from hloflow.tasks.steps.plan.graph import VERDICT, Task, task_graph
from hloflow.tasks.steps.plan.plan import Plan
from hloflow.tasks.steps.validate.request import (
    Candidate,
    PickledPlan,
    Request,
    ValidationPlan,
    make_private,
)
from hloflow.tasks.steps.validate.run_task import Outcome, run_task

_LABELS = {
    "inputs": "inputs",
    "reference": "the source's values",
    "source": "the source's outputs",
    "stages": "stage by stage",
    "chain": "end to end",
    "verdict": "verdict",
}


class Executor(Protocol):
    """What runs the tasks. Its futures mean nothing to anyone else."""

    @property
    def one_machine(self) -> bool: ...

    def share(self, plan: PickledPlan, *, on_source: bool) -> Any: ...

    def submit(self, request: Request, needs: Sequence[Any]) -> Any:
        """Call `run_task` with the request, and the results of the futures in `needs`."""

    def result(self, future: Any) -> Outcome: ...


class InOrder:
    """An executor that runs each task in this process, when its result is first needed."""

    one_machine = True

    def share(self, plan: PickledPlan, *, on_source: bool) -> Callable[[], Any]:
        return lambda: plan

    def submit(self, request: Request, needs: Sequence[Any]) -> Callable[[], Any]:
        return functools.cache(lambda: run_task(request, *[need() for need in needs]))

    def result(self, future: Callable[[], Outcome]) -> Outcome:
        return future()


class Validator:
    """The source's tasks start at once. They need nothing that we write, so they overlap that."""

    def __init__(
        self,
        job: Job,
        reference: Reference | StoredValues,
        rule: Rule,
        cover: Callable[[Scope], Coverage | None],
        executor: Executor,
        folder: str | None,
        target: str = "cpu",
    ) -> None:
        """With no `folder` that every worker shares, the arrays travel with the tasks."""
        self._plan = ValidationPlan(job.source, reference, rule, job.options, None)
        self._cover, self._executor, self._folder, self._target = cover, executor, folder, target
        if folder and job.options.inputs:
            make_private(folder)
        self._start(Scope(thorough=job.options.thorough))

    @classmethod
    def of(cls, plan: Plan, workspace: Workspace, executor: Executor) -> Self:
        """For a conversion. What an earlier attempt at this very validation finished is kept."""
        if plan.reference is None:
            raise InputError(
                f"{plan.job.source} has no reference values to validate against",
                "Convert its own source instead, or pass --no-validate.",
            )
        options = plan.job.options
        rule = Rule(plan.programs.precision, options.rtol, options.atol, CONFIG in plan.assets)
        made_from = plan.recipe(), plan.shards, plan.job.fingerprint(workspace.dest)
        described = getattr(plan.reference, "description", ""), code_digest(__name__)
        key = digests.digest_of(made_from, described)[:16]
        scratch = Owned.private(workspace.state("scratch"))
        scratch.clear(keep=[path for path in scratch.present() if path.startswith(key)])
        folder = workspace.state("scratch", key)
        return cls(plan.job, plan.reference, rule, plan.coverage, executor, folder)

    def check(self, draft: Draft, dest: str) -> Draft:
        """Check a bundle that has no manifest yet, and raise the diagnosis if it is wrong."""
        judged = self.judge(Candidate(draft.bundle, failure_folder(dest), is_draft=True))
        return replace(draft, bundle=judged.bundle, report=judged.report, costs=judged.costs)

    def judge(self, candidate: Candidate) -> Draft:
        while True:
            progress.report("validate")
            self._submit(candidate)
            verdict = self._futures[VERDICT]
            self._futures.clear()  # Dask then keeps only the results that are still needed.
            outcome = self._executor.result(verdict)
            progress.report("validate", finished=True)
            if isinstance(outcome, Draft):
                return outcome
            assert isinstance(outcome, Scope) and outcome != self._scope
            progress.report("reference", finished=True)
            self._start(outcome)

    def _start(self, scope: Scope) -> None:
        self._scope, self._plan = scope, replace(self._plan, coverage=self._cover(scope))
        self._graph, self._futures = task_graph(self._plan.coverage), dict[Task, Any]()
        if self._plan.coverage:
            stages = sum(len(route.main.stages) for route in self._plan.coverage.routes)
            progress.report("reference", total=stages, unit="stage runs")
            progress.report("validate", total=2 * stages, unit="stage checks")
            progress.report("reference")
            self._submit(None)

    def _submit(self, candidate: Candidate | None) -> None:
        """The source's tasks, or else the bundle's, whose receipts hold only for its bytes."""
        plan, on_source = replace(self._plan, candidate=candidate), candidate is None
        made_from = self._scope.model_dump(), candidate and candidate.bundle.manifest.files
        folder = self._folder and files.join(self._folder, digests.digest_of(made_from)[:16])
        shared = self._executor.share(PickledPlan(plan), on_source=on_source)
        for task, needs in self._graph.items():
            if task.on_source == on_source:
                label, stages = _describe(task, plan.coverage)
                request = Request(task, needs, label, plan.source, stages, folder, self._target)
                futures = [shared, *(self._futures[need] for need in needs)]
                self._futures[task] = self._executor.submit(request, futures)


def _describe(task: Task, coverage: Coverage | None) -> tuple[str, int]:
    """What the task is about, and how many stages that is."""
    if not coverage or task.kind not in ("reference", "stages", "chain"):
        return _LABELS[task.kind], 0
    route = coverage.routes[task.route]
    spans = (s for n, s in enumerate(route.spans) if task.span == (s.leg if task.on_source else n))
    names = [route.main.stages[number].name for span in spans for number in span.stages]
    stages = " to ".join(dict.fromkeys((names[0], names[-1])))
    return f"{stages}: {_LABELS[task.kind]}{', in depth' * (task.route == REDUCED)}", len(names)
