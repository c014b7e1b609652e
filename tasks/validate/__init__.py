"""Validate: what was written, read back from the bundle, against the source's own numbers."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping

from hloflow.runtime.compare import rule_for
from hloflow.runtime.verdict import failure
from hloflow.spec.errors import InputError
from hloflow.spec.options import Options
from hloflow.spec.report import Report
from hloflow.spec.wiring import StagedFunction
from hloflow.storage import files
from hloflow.storage.bundle import Bundle
from hloflow.tasks import child, page_cache, progress
from hloflow.tasks.job import Job, recorded_options, source_files
from hloflow.tasks.plan.plan import Plan
from hloflow.tasks.read import read
from hloflow.tasks.read.model import Reference, StoredValues
from hloflow.tasks.validate.answers import Answers, ask
from hloflow.tasks.validate.html_report import render
from hloflow.tasks.validate.trial import Trial, Validated
from hloflow.tasks.workspace import Workspace


def take_reference(plan: Plan, workspace: Workspace) -> Answers | StoredValues:
    """Run the source. It needs nothing that we write, so it overlaps streaming and compiling."""
    if isinstance(plan.reference, StoredValues):
        return plan.reference
    if plan.reference is None:
        raise InputError(
            f"{plan.job.source} has no reference values to validate against",
            "Convert its own source instead, or pass --no-validate.",
        )
    programs, folder = plan.programs, workspace.state("scratch")
    answers = _ask(
        plan.reference, programs.functions, programs.precision, plan.weight_bytes, plan.job, folder
    )
    listed = (source_files(url, workspace.dest).values() for url in plan.job.locations)
    page_cache.make_room((file.url for each in listed for file in each), plan.weight_bytes)
    return answers


def validate(draft: Bundle, answers: Answers | StoredValues, workspace: Workspace) -> Validated:
    """Check a bundle that has no manifest yet, and raise the diagnosis if it is wrong."""
    folder = f"{workspace.dest}.failed-{draft.manifest.job.recipe[:8]}"
    return _judged(
        Trial(draft, rule_for(draft.manifest.validation), folder, is_draft=True), answers
    )


def validate_against(
    bundle: Bundle, source: str, given: Options, target: str | None = None, executables: bool = True
) -> Report:
    """Check a published bundle afresh. The source is read with the options that made it."""
    manifest = bundle.manifest
    options = recorded_options(manifest).model_copy(update=given.model_dump(exclude_unset=True))
    job = Job.prepare(source, options)
    model = read(job)
    progress.report(progress.Progress("read", finished=True))
    if not isinstance(model.reference, Reference):
        raise InputError(
            f"{source} is a bundle", "Pass --against the source that it was made from."
        )
    for name, function in manifest.functions.items():
        theirs = model.functions.get(name)
        inputs = [(s.name, s.dtype, s.shape) for s in function.inputs]
        if theirs is None or inputs != [(s.name, s.dtype, s.shape) for s in theirs.inputs]:
            raise InputError(
                f"{source} has no function {name} with the bundle's inputs",
                "Pass the source that the bundle was made from, and its --checkpoint if any.",
            )
    rule = rule_for(manifest.validation, given.rtol, given.atol)
    with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch:
        model_facts = manifest.functions, rule.precision, manifest.weight_bytes
        answers = _ask(model.reference, *model_facts, job, scratch)
        trial = Trial(bundle, rule, f"{scratch}.failed", False, target or "cpu", executables)
        return _judged(trial, answers).report


def _ask(
    reference: Reference,
    functions: Mapping[str, StagedFunction],
    precision: str | None,
    weight_bytes: int,
    job: Job,
    folder: str,
) -> Answers:
    progress.report(progress.Progress("reference"))
    arguments = reference, functions, precision is not None, weight_bytes, job.options, folder
    answers = child.call(ask, *arguments, doing=f"running {job.source} for reference values")
    progress.report(progress.Progress("reference", finished=True))
    return answers


def _judged(trial: Trial, answers: Answers | StoredValues) -> Validated:
    progress.report(progress.Progress("validate"))
    elsewhere = trial.target != "cpu"
    validated = child.call(_check, trial, answers, doing="validating", accelerators=elsewhere)
    report = validated.report
    if report.status == "failed":
        if report.reproducer:
            page = render(trial.bundle.manifest, report, {})
            files.write_bytes(files.join(report.reproducer, "report.html"), page)
        raise failure(report)
    progress.report(progress.Progress("validate", finished=True))
    return validated


def _check(trial: Trial, answers: Answers | StoredValues) -> Validated:
    from hloflow.tasks.validate import check

    if isinstance(answers, StoredValues):
        return check.check_carried_over(trial, answers)
    return check.check_afresh(trial, answers)
