"""The main job: read, plan, quantise, stream, compile, validate and publish."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from hloflow.flows import artifacts, steps
from hloflow.flows.cluster.connection import connect
from hloflow.flows.cluster.workers import Workers
from hloflow.flows.declaration import Location, flow
from hloflow.flows.release import release
from hloflow.flows.results import Result, concluded, state_of, unfinished
from hloflow.spec.errors import HloflowError, first_line
from hloflow.spec.manifest import Quality
from hloflow.spec.options import Options
from hloflow.spec.report import Summary
from hloflow.spec.timeline import Timeline
from hloflow.storage.bundle.reader import is_bundle
from hloflow.storage.fs import files
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.process.pending import Pending, R
from hloflow.tasks.operations import markdown
from hloflow.tasks.operations.batch.admission import admit
from hloflow.tasks.operations.series.release import is_finished, standing
from hloflow.tasks.steps.dest.draft import Draft
from hloflow.tasks.steps.dest.workspace import Workspace, claim, codes_folder
from hloflow.tasks.steps.plan.plan import Plan
from hloflow.tasks.steps.plan.planner import announce
from hloflow.tasks.steps.publish.provenance import source_groups
from hloflow.tasks.steps.publish.publisher import REPORT, assemble, publish
from hloflow.tasks.steps.publish.signing import file_groups
from hloflow.tasks.steps.quality import gate
from hloflow.tasks.steps.quality.text import read_eval_text
from hloflow.tasks.steps.quantise.step import shares, with_record
from hloflow.tasks.steps.validate.devices import with_devices
from hloflow.tasks.steps.validate.proof import Proof


@flow("convert", "source", "dest")
def convert(source: Location, dest: Location, options: Options = Options()) -> Summary:  # noqa: B008
    """Turn a checkpoint, a StableHLO export or a bundle into a validated bundle.

    Args:
        source: A StableHLO export, a Hugging Face folder or hub name, or a bundle.
        dest: The bundle's folder or URL.
        options: How to convert.
    """
    began = datetime.now(UTC)
    return concluded(
        convert,
        lambda: _convert(source, dest, options),
        lambda made: Result(f"Done: {markdown.verdict(made)}", files.join(made.dest, REPORT)),
        lambda error: _failure(error, dest, began),
    )


def _convert(source: str, dest: str, options: Options) -> Summary:
    job, dest, done = admit(source, dest, options)
    if done and is_finished(job, done):
        return standing(done, job.options)
    with artifacts.progress_bars() as timeline, connect(job.options) as workers:
        with artifacts.failed_validation(dest, job.source):
            workers.require_reach(job.locations, dest)
            summary = done or convert_on(workers, job, dest, timeline)
        return release(workers, summary, job)


def _failure(error: BaseException, dest: str, began: datetime) -> Result:
    try:
        dest = files.destination(dest)
    except HloflowError:
        return Result(unfinished(error))
    details = error.details if isinstance(error, HloflowError) else {}
    if "promotions" in details:
        return Result(f"Refused: {first_line(error)}", files.join(dest, REPORT))
    state, published = state_of(dest, began)
    kept = details.get("reproducer")
    report = files.join(dest, REPORT) if published else kept and f"{kept}/report.html"
    return Result(unfinished(error, state), report)


def convert_on(workers: Workers, job: Job, dest: str, timeline: Timeline) -> Summary:
    fingerprint = job.fingerprint(dest)
    model = workers.run(steps.read, job)
    plan = workers.run(steps.plan, model, job)
    if (outdated := is_bundle(dest)) and (
        done := workers.run(steps.compare, plan, dest, fingerprint)
    ):
        return done
    plan = plan.with_codes_in(codes_folder(dest))
    text = read_eval_text(job.options.eval_text)
    trial = (
        workers.run(steps.read_texts, plan, text) if gate.needs_text(job.options) else gate.Trial()
    )
    plan = replace(plan, notes=(*plan.notes, *trial.notes))
    devices = _accept(plan, dest, workers)

    with claim(dest, plan, outdated) as workspace, workers.stopping_on_failure():
        plan = _quantised(workers, plan, trial, workspace)
        proof = Proof.of(plan, workspace, steps.crew(workers)) if plan.validates else None
        streaming = [workers.submit(steps.stream, s, job.options, workspace) for s in plan.shards]
        compiling = [workers.submit(steps.compile, c, job, workspace) for c in plan.compile_jobs]
        digesting = [workers.submit(steps.digest, group) for group in source_groups(job, dest)]
        draft = assemble(plan, workspace, _results(streaming), _results(compiling))

        if proof:
            draft = proof.check(draft, dest)
            running = [workers.submit(steps.validate_on_device, name, draft) for name in devices]
            draft = with_devices(draft, _results(running), job.options)
            artifacts.artifact("validation", dest, markdown.of_report, draft.report)
        if trial.original or job.options.eval_text:
            quality = workers.run(steps.evaluate, draft.bundle, text, None, trial.original)
            draft = draft.changed(quality=_judged(quality, draft, job, dest))
        draft = _ready_to_sign(workers, draft, job)
        sources, run = _results(digesting), artifacts.run_id()
        return publish(job, workspace, draft, fingerprint, timeline, sources, run)


def _accept(plan: Plan, dest: str, workers: Workers) -> list[str]:
    """Show the plan, and refuse it if no worker has room. Some accelerators may be at hand."""
    artifacts.artifact("plan", dest, markdown.of_plan, plan)
    plan.projection.require_memory(workers.memory_limit)
    workers.task_bytes = plan.projection.task_bytes
    announce(plan)
    return workers.find_devices(plan.job.options, plan.layout.tensor_parallel)


def _quantised(workers: Workers, plan: Plan, trial: gate.Trial, workspace: Workspace) -> Plan:
    if not plan.quantising:
        return plan
    step = steps.calibrate if trial.calibration else steps.quantise
    own = shares(plan.quantising, trial.calibration)
    return with_record(plan, _results([workers.submit(step, each, workspace) for each in own]))


def _judged(quality: Quality, draft: Draft, job: Job, dest: str) -> Quality:
    limit = job.options.kl_limit
    if quality.mean_kl is not None:
        artifacts.artifact("quality", dest, markdown.of_quality, quality.replace(max_kl=limit))
    return gate.judged(quality, limit, draft.bundle.manifest)


def _ready_to_sign(workers: Workers, draft: Draft, job: Job) -> Draft:
    groups = file_groups(draft) if job.options.sign else []
    taken = _results([workers.submit(steps.sign, draft.bundle.root, each) for each in groups])
    return replace(draft, sha256=ChainMap(*taken))


def _results(started: Sequence[Pending[R]]) -> list[R]:
    return [each.result() for each in started]
