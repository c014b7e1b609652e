"""One task of a validation, on a worker. Unless it has a receipt, a child process does it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from hloflow.storage.fs import files
from hloflow.tasks.base.process import child, progress
from hloflow.tasks.steps.dest.draft import Draft
from hloflow.tasks.steps.plan.coverage import Scope
from hloflow.tasks.steps.plan.graph import Kind, Task
from hloflow.tasks.steps.validate import results
from hloflow.tasks.steps.validate.request import PickledPlan, Request
from hloflow.tasks.steps.validate.results import TaskResult
from hloflow.tasks.steps.validate.running import running

Outcome = TaskResult | Scope | Draft
"""A `Scope` asks for a wider validation in place of this one. The verdict gives a `Draft`."""

_RECEIPTS: dict[Kind, type[TaskResult]] = {
    "inputs": results.ChosenInputs,
    "reference": results.Answers,
    "source": results.SourceFindings,
    "stages": results.StageFindings,
    "chain": results.ChainFindings,
}


def run_task(request: Request, plan: PickledPlan, *needed: Any) -> Outcome:
    """Run the source, or check some of the bundle's stages against it."""
    if wider := next((each for each in needed if isinstance(each, Scope)), None):
        return wider
    task, given = request.task, dict(zip(request.needs, needed, strict=True))
    doing = f"running {request.source} for reference values" if task.on_source else "validating"
    elsewhere = request.target != "cpu" and not task.on_source
    found = _receipt(request) or child.call(
        _perform, request, plan, given, doing=doing, accelerators=elsewhere
    )
    progress.report("reference" if task.on_source else "validate", request.stages)
    return found


def _receipt(request: Request) -> TaskResult | None:
    url, kind = request.url("receipt.json"), _RECEIPTS.get(request.task.kind)
    found = kind.if_whole(files.fetch(url)) if url and kind else None
    usable = found and all(each.is_there for each in found.array_files())
    return found.replace(resumed=True) if found and usable else None


def _perform(request: Request, plan: PickledPlan, given: Mapping[Task, TaskResult]) -> Outcome:
    start = time.process_time()
    with running(request, plan, given) as task:
        found: Outcome = _function(request.task.kind)(task)
    if isinstance(found, TaskResult):
        found = found.replace(cpu_seconds=time.process_time() - start)
        if url := request.url("receipt.json"):
            files.write_bytes(url, found.model_dump_json().encode())
    return found


def _function(kind: Kind) -> Any:
    """Only the bundle's tasks import XLA."""
    if kind in ("inputs", "reference"):
        from hloflow.tasks.steps.validate.answers import answer, choose_inputs

        return choose_inputs if kind == "inputs" else answer
    if kind == "source":
        from hloflow.tasks.steps.validate.source_checks import check_source

        return check_source
    from hloflow.tasks.steps.validate.bundle_checks import check_chain_of_span, check_stages
    from hloflow.tasks.steps.validate.conclusion import conclude

    return {"stages": check_stages, "chain": check_chain_of_span, "verdict": conclude}[kind]
