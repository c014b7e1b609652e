"""Validate: what was written, read back from the bundle, against the source's own numbers.

This side only submits the graph of tasks, and waits for the verdict. It holds no arrays.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from hloflow.runtime.check.tolerance import Rule
from hloflow.spec import digests
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.wiring import StagedFunction, as_checked, parts
from hloflow.storage.bundle.ledger import failure_folder
from hloflow.storage.bundle.reader import Bundle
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
from hloflow.tasks.steps.validate.joining import joined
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
    """The source's tasks start at once. They need nothing that we write, so they overlap that.

    Each part of the functions is validated as if it were the whole bundle.
    """

    def __init__(
        self,
        job: Job,
        reference: Reference | StoredValues,
        rule: Rule,
        functions: Mapping[str, StagedFunction],
        cover: Callable[[Scope, int], Coverage | None],
        executor: Executor,
        folder: str | None,
        target: str = "cpu",
    ) -> None:
        """With no `folder` that every worker shares, the arrays travel with the tasks."""
        self._cover, self._executor, self._folder, self._target = cover, executor, folder, target
        if folder and job.options.inputs:
            make_private(folder)
        outlines = {name: each.replace(stages=()) for name, each in functions.items()}
        plan = ValidationPlan(job.source, reference, rule, job.options, None, outlines)
        self._parts = [_Part(plan)]
        if isinstance(reference, Reference):
            mains = enumerate(next(iter(part)) for part in parts(functions))
            self._parts = [
                _Part(replace(plan, reference=reference.of(m), part=n)) for n, m in mains
            ]
        self._start(self._parts, Scope(thorough=job.options.thorough))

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
        functions = plan.programs.functions
        return cls(plan.job, plan.reference, rule, functions, plan.coverage, executor, folder)

    def check(self, draft: Draft, dest: str) -> Draft:
        """Check a bundle that has no manifest yet, and raise the diagnosis if it is wrong."""
        judged = self.judge(Candidate(draft.bundle, failure_folder(dest), is_draft=True))
        return replace(draft, bundle=judged.bundle, report=judged.report, costs=judged.costs)

    def judge(self, candidate: Candidate) -> Draft:
        progress.report("validate")
        for part in self._parts:
            self._submit(part, candidate)
        drafts = [self._verdict(part, candidate) for part in self._parts]
        progress.report("validate", finished=True)
        if not self._parts[0].plan.coverage:
            return drafts[0]
        return joined(candidate.bundle, drafts)

    def _verdict(self, part: _Part, candidate: Candidate) -> Draft:
        """One part's at a time, since one that fails writes the job's reproducer."""
        while True:
            verdict = self._executor.submit(*part.verdict)
            part.futures, part.verdict = {}, ()  # Dask then keeps only what is still needed.
            try:
                outcome = self._executor.result(verdict)
            except ValidationError as error:
                if len(self._parts) == 1:
                    raise
                raise ValidationError(f"{part.name}: {error}", **error.details) from None
            if isinstance(outcome, Draft):
                return outcome
            assert isinstance(outcome, Scope) and outcome != part.scope
            for step in ("validate", "reference"):
                progress.report(step, finished=True)
            self._start([part], outcome)
            progress.report("validate")
            self._submit(part, candidate)

    def _start(self, started: Sequence[_Part], scope: Scope) -> None:
        for part in started:
            coverage = self._cover(scope, part.plan.part)
            part.scope, part.plan = scope, replace(part.plan, coverage=coverage)
        routes = [route for p in started if p.plan.coverage for route in p.plan.coverage.routes]
        if stages := sum(len(route.main.stages) for route in routes):
            progress.report("reference", total=stages, unit="stage runs")
            progress.report("validate", total=2 * stages, unit="stage checks")
            progress.report("reference")
            for part in started:
                self._submit(part, None)

    def _submit(self, part: _Part, candidate: Candidate | None) -> None:
        """The source's tasks, or else the bundle's, whose receipts hold only for its bytes."""
        if candidate and part.plan.coverage:
            root, manifest = candidate.bundle.root, candidate.bundle.manifest
            own = manifest.only(as_checked(manifest.functions)[part.plan.part])
            candidate = replace(candidate, bundle=Bundle(root, own))
        plan, on_source = replace(part.plan, candidate=candidate), candidate is None
        stored = candidate and candidate.bundle.manifest.files
        key = digests.digest_of(plan.part, part.scope.model_dump(), stored)[:16]
        folder = self._folder and files.join(self._folder, key)
        shared = self._executor.share(PickledPlan(plan), on_source=on_source)
        last, prefix = part is self._parts[-1], f"{part.name}, " * (len(self._parts) > 1)
        for task, needs in task_graph(plan.coverage).items():
            if task.on_source == on_source:
                label, stages = _describe(task, plan.coverage)
                where = folder, self._target, last
                request = Request(task, needs, prefix + label, plan.source, stages, *where)
                futures = [shared, *(part.futures[need] for need in needs)]
                if task == VERDICT:
                    part.verdict = request, futures
                else:
                    part.futures[task] = self._executor.submit(request, futures)


@dataclass
class _Part:
    plan: ValidationPlan
    scope: Scope = field(default_factory=Scope)
    futures: dict[Task, Any] = field(default_factory=dict)
    verdict: tuple[Any, ...] = ()
    """The request and the futures of the task that hasn't been submitted yet."""

    @property
    def name(self) -> str:
        return next(iter(parts(self.plan.functions)[self.plan.part]))


def _describe(task: Task, coverage: Coverage | None) -> tuple[str, int]:
    """What the task is about, and how many stages that is."""
    if not coverage or task.kind not in ("reference", "stages", "chain"):
        return _LABELS[task.kind], 0
    route = coverage.routes[task.route]
    spans = (s for n, s in enumerate(route.spans) if task.span == (s.leg if task.on_source else n))
    names = [route.main.stages[number].name for span in spans for number in span.stages]
    stages = " to ".join(dict.fromkeys((names[0], names[-1])))
    return f"{stages}: {_LABELS[task.kind]}{', in depth' * (task.route == REDUCED)}", len(names)
