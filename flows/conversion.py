"""The main job: read, plan, stream, compile, validate and publish."""

from __future__ import annotations

from collections.abc import Sequence

from hloflow.flows import artifacts, steps
from hloflow.flows.cluster.connection import connect
from hloflow.flows.cluster.workers import Workers
from hloflow.flows.declaration import Location, flow, scrub_stored_parameters
from hloflow.spec.options import Options
from hloflow.spec.report import Summary
from hloflow.spec.timeline import Timeline
from hloflow.storage.bundle.reader import is_bundle
from hloflow.storage.fs import files
from hloflow.tasks import markdown
from hloflow.tasks.dest.workspace import claim
from hloflow.tasks.job import Job
from hloflow.tasks.plan.plan import Plan
from hloflow.tasks.plan.planner import announce
from hloflow.tasks.process.pending import Pending, R
from hloflow.tasks.publish.freshness import done_by_fingerprint
from hloflow.tasks.publish.provenance import source_groups
from hloflow.tasks.publish.publisher import assemble, publish
from hloflow.tasks.validate.devices import with_devices
from hloflow.tasks.validate.proof import Proof


@flow("convert", "source", "dest")
def convert(source: Location, dest: Location, options: Options = Options()) -> Summary:  # noqa: B008
    """Turn a checkpoint, a StableHLO export or a bundle into a validated bundle.

    Args:
        source: A StableHLO export, a Hugging Face folder or hub name, or a bundle.
        dest: The bundle's folder or URL.
        options: How to convert.
    """
    scrub_stored_parameters()
    job, dest = Job.prepare(source, options), files.destination(dest)
    if done := done_by_fingerprint(job, dest):
        return done
    with (
        artifacts.failed_validation(dest, job.source),
        artifacts.progress_bars() as timeline,
        connect(job.options) as workers,
    ):
        workers.require_reach(job.locations, dest)
        return convert_on(workers, job, dest, timeline)


def convert_on(workers: Workers, job: Job, dest: str, timeline: Timeline) -> Summary:
    fingerprint = job.fingerprint(dest)
    model = workers.run(steps.read, job)
    plan = workers.run(steps.plan, model, job)
    if is_bundle(dest) and (done := workers.run(steps.compare, plan, dest, fingerprint)):
        return done
    devices = _admit(plan, dest, workers)

    with claim(dest, plan) as workspace, workers.stopping_on_failure():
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

        return publish(job, workspace, draft, fingerprint, timeline, _results(digesting))


def _admit(plan: Plan, dest: str, workers: Workers) -> list[str]:
    """Show the plan, and refuse it if no worker has room. Some accelerators may be at hand."""
    artifacts.artifact("plan", dest, markdown.of_plan, plan)
    plan.projection.require_memory(workers.memory_limit)
    workers.task_bytes = plan.projection.task_bytes
    announce(plan)
    return workers.find_devices(plan.job.options, plan.layout.tensor_parallel)


def _results(started: Sequence[Pending[R]]) -> list[R]:
    return [each.result() for each in started]
