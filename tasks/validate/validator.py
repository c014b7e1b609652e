"""Validate: what was written, read back from the bundle, against the source's own numbers."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from hloflow.runtime.check.tolerance import Rule, bundle_rule
from hloflow.runtime.check.verdict import failure
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.options import Options
from hloflow.spec.report import Report
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.tasks.dest.draft import Draft
from hloflow.tasks.dest.workspace import Workspace
from hloflow.tasks.job import Job, recorded_options
from hloflow.tasks.locate.model_folder import CONFIG
from hloflow.tasks.model import Reference, StoredValues
from hloflow.tasks.plan.plan import Plan
from hloflow.tasks.process import child, page_cache, progress
from hloflow.tasks.read.readers import read
from hloflow.tasks.reference.references import reference_for
from hloflow.tasks.transform.pipeline import transform
from hloflow.tasks.validate.answers import Answers, ask
from hloflow.tasks.validate.candidate import Candidate
from hloflow.tasks.validate.html_report import render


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
    rule = Rule(programs.precision, finite=CONFIG in plan.assets)
    facts = programs.functions, rule, plan.weight_bytes
    try:
        answers = _ask(plan.reference, *facts, plan.job, folder)
    except ValidationError:
        for weight in plan.weights.values():
            weight.checksum()  # A NaN among them is the cause, and streaming may not be there yet.
        raise
    read_from = plan.job.files_read(workspace.dest).values()
    page_cache.make_room((file.url for file in read_from), plan.weight_bytes)
    return answers


def validate(draft: Draft, answers: Answers | StoredValues, workspace: Workspace) -> Draft:
    """Check a bundle that has no manifest yet, and raise the diagnosis if it is wrong."""
    manifest = draft.bundle.manifest
    folder = f"{workspace.dest}.failed-{manifest.job.recipe[:8]}"
    bundle, report = _judged(Candidate(draft.bundle, bundle_rule(manifest), folder, True), answers)
    return replace(draft, bundle=bundle, report=report)


def validate_against(
    bundle: Bundle, source: str, given: Options, target: str | None = None, executables: bool = True
) -> Report:
    """Check a published bundle afresh. The source is read with the options that made it."""
    manifest = bundle.manifest
    options = recorded_options(manifest).model_copy(update=given.model_dump(exclude_unset=True))
    job = Job.prepare(source, options)
    model = transform(read(job), job.options)
    progress.report("read", finished=True)
    if not isinstance(reference := reference_for(model), Reference):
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
    rule = bundle_rule(manifest, given.rtol, given.atol)
    # Made now, so that it is ours alone, and left only if a reproducer is written into it.
    failures = tempfile.mkdtemp(prefix="hloflow-", suffix=".failed")
    try:
        with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch:
            facts = manifest.functions, rule, manifest.weight_bytes
            answers = _ask(reference, *facts, job, scratch)
            candidate = Candidate(bundle, rule, failures, False, target, executables)
            return _judged(candidate, answers)[1]
    finally:
        with suppress(OSError):
            os.rmdir(failures)


def _ask(
    reference: Reference,
    functions: Mapping[str, StagedFunction],
    rule: Rule,
    weight_bytes: int,
    job: Job,
    folder: str,
) -> Answers:
    progress.report("reference")
    arguments = reference, functions, rule, weight_bytes, job.options, folder
    answers = child.call(ask, *arguments, doing=f"running {job.source} for reference values")
    progress.report("reference", finished=True)
    return answers


def _judged(candidate: Candidate, answers: Answers | StoredValues) -> tuple[Bundle, Report]:
    progress.report("validate")
    elsewhere = candidate.target not in (None, "cpu")
    validated = child.call(_check, candidate, answers, doing="validating", accelerators=elsewhere)
    report = validated.report
    assert report
    if report.status == "failed":
        if report.reproducer:
            page = render(candidate.bundle.manifest, report, {})
            files.write_bytes(files.join(report.reproducer, "report.html"), page)
        raise failure(report)
    progress.report("validate", finished=True)
    return validated.bundle, report


def _check(candidate: Candidate, answers: Answers | StoredValues) -> Draft:
    from hloflow.tasks.validate import check

    if isinstance(answers, StoredValues):
        return check.check_carried_over(candidate, answers)
    return check.check_afresh(candidate, answers)
