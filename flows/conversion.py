"""The main job: read, plan, quantise, stream, compile, validate and publish."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from datetime import UTC, datetime

from hloflow.flows import artifacts, steps
from hloflow.flows.cluster.connection import connect
from hloflow.flows.cluster.workers import Workers
from hloflow.flows.declaration import Location, flow
from hloflow.flows.release import release
from hloflow.flows.results import Result, concluded, state_of, unfinished
from hloflow.spec.errors import HloflowError, first_line
from hloflow.spec.manifest import Quantised
from hloflow.spec.options import Options
from hloflow.spec.report import Summary
from hloflow.spec.timeline import Timeline
from hloflow.storage.bundle.reader import is_bundle
from hloflow.storage.fs import files
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.text.documents import read_eval_text
from hloflow.tasks.operations import markdown
from hloflow.tasks.operations.batch.admission import admit
from hloflow.tasks.operations.series.release import is_finished, standing
from hloflow.tasks.steps.dest.draft import Draft
from hloflow.tasks.steps.dest.workspace import Workspace, claim
from hloflow.tasks.steps.plan.plan import Plan
from hloflow.tasks.steps.plan.planner import announce
from hloflow.tasks.steps.publish.provenance import source_groups
from hloflow.tasks.steps.publish.publisher import REPORT, assemble, publish
from hloflow.tasks.steps.publish.signing import file_groups
from hloflow.tasks.steps.quality.limit import within_limit
from hloflow.tasks.steps.quality.measurement import Measurement, asks_for_quality
from hloflow.tasks.steps.quantise.step import merge_records, shares
from hloflow.tasks.steps.validate.devices import with_devices
from hloflow.tasks.steps.validate.validator import Validator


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
    plan = workers.run(steps.plan, model, job, dest)
    replacing = is_bundle(dest)
    if replacing and (done := workers.run(steps.compare, plan, dest, fingerprint)):
        return done
    measurement = _plan_measurement(workers, plan)
    devices = _accept(workers, plan, dest)

    with claim(dest, plan, replacing) as workspace, workers.stopping_on_failure():
        quantised = _quantise(workers, plan, workspace)

        reference = _start_reference(workers, plan, workspace)
        streaming = [workers.submit(steps.stream, s, job.options, workspace) for s in plan.shards]
        compiling = [workers.submit(steps.compile, c, job, workspace) for c in plan.compile_jobs]
        digesting = [workers.submit(steps.digest, group) for group in source_groups(job, dest)]
        written = assemble(
            plan, workspace, quantised, workers.results(streaming), workers.results(compiling)
        )

        validated = _validate(workers, written, reference, devices, job, dest)
        measured = _measure_quality(workers, validated, measurement, job, dest)
        sha256 = _digest_for_signature(workers, measured, job)
        sources, run = workers.results(digesting), artifacts.run_id()
        return publish(job, workspace, measured, fingerprint, timeline, sources, sha256, run)


def _plan_measurement(workers: Workers, plan: Plan) -> Measurement | None:
    if not asks_for_quality(options := plan.job.options):
        return None
    return workers.run(steps.read_text, plan, read_eval_text(options.eval_text))


def _accept(workers: Workers, plan: Plan, dest: str) -> list[str]:
    """Show the plan, and refuse it if no worker has room.

    It returns the job's accelerators for which some worker has a device.
    """
    artifacts.artifact("plan", dest, markdown.of_plan, plan)
    plan.projection.require_memory(workers.memory_limit)
    workers.task_bytes = plan.projection.task_bytes
    announce(plan)
    return workers.find_devices(plan.job.options, plan.layout.tensor_parallel)


def _quantise(workers: Workers, plan: Plan, workspace: Workspace) -> Quantised | None:
    if not plan.quantising:
        return None
    step = steps.calibrate if plan.quantising.calibration else steps.quantise
    running = [workers.submit(step, each, workspace.confirm) for each in shares(plan.quantising)]
    return merge_records(workers.results(running))


def _start_reference(workers: Workers, plan: Plan, workspace: Workspace) -> Validator | None:
    """It needs nothing of the bundle, so it runs while that is written."""
    return Validator.of(plan, workspace, steps.OnWorkers(workers)) if plan.validates else None


def _validate(
    workers: Workers,
    draft: Draft,
    reference: Validator | None,
    devices: list[str],
    job: Job,
    dest: str,
) -> Draft:
    if not reference:
        return draft
    on_cpu = reference.check(draft, dest)
    running = [workers.submit(steps.validate_on_device, name, on_cpu) for name in devices]
    validated = with_devices(on_cpu, workers.results(running), job.options)
    artifacts.artifact("validation", dest, markdown.of_report, validated.report)
    return validated


def _measure_quality(
    workers: Workers, draft: Draft, asked: Measurement | None, job: Job, dest: str
) -> Draft:
    if not asked:
        return draft
    quality = workers.run(steps.evaluate, draft.bundle, asked.text, None, asked.original)
    limit = job.options.kl_limit
    if quality.mean_kl is not None:
        artifacts.artifact("quality", dest, markdown.of_quality, quality.replace(max_kl=limit))
    return draft.changed(quality=within_limit(quality, limit, draft.bundle.manifest))


def _digest_for_signature(workers: Workers, draft: Draft, job: Job) -> Mapping[str, bytes]:
    groups = file_groups(draft) if job.options.sign else []
    running = [workers.submit(steps.sign, draft.bundle.root, each) for each in groups]
    return ChainMap(*workers.results(running))
