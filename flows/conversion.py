"""The main job."""

from __future__ import annotations

from prefect import flow

from hloflow.flows import steps
from hloflow.flows.dispatch import Workers, connect
from hloflow.spec.options import Options
from hloflow.spec.report import Summary
from hloflow.storage import files
from hloflow.storage.bundle import is_bundle
from hloflow.tasks import progress
from hloflow.tasks.job import Job
from hloflow.tasks.plan import announce
from hloflow.tasks.plan.plan import Plan
from hloflow.tasks.publish import assemble, publish, summarise
from hloflow.tasks.publish.freshness import done_by_fingerprint
from hloflow.tasks.publish.provenance import source_groups
from hloflow.tasks.workspace import claim


@flow(name="convert", persist_result=False)
def convert(source: str, dest: str, options: Options = Options()) -> Summary:  # noqa: B008
    """Turn a checkpoint, a StableHLO export or a bundle into a validated bundle at `dest`."""
    job, dest = Job.prepare(source, options), files.destination(dest)
    if done := done_by_fingerprint(job, dest):
        return done
    fingerprint = job.fingerprint(dest)
    with progress.timed() as timeline, connect(job.options) as workers:
        model = workers.call(steps.read, job.source, job)
        plan = workers.call(steps.make_plan, job.source, model, job)
        if is_bundle(dest) and (done := workers.call(steps.compare_with_dest, dest, plan, dest)):
            return done
        plan.projection.require_memory(workers.memory_limit)
        return _build(plan, dest, workers, fingerprint, timeline)


def _build(
    plan: Plan, dest: str, workers: Workers, fingerprint: str, timeline: progress.Timeline
) -> Summary:
    job, memory = plan.job, plan.projection.task_bytes
    with claim(dest, plan) as workspace:
        announce(plan)
        # The reference is the longest task that needs nothing else, so it goes first.
        asking = [
            workers.submit(
                steps.take_reference,
                job.source,
                plan,
                workspace,
                memory=memory.get("reference", 0),
                priority=2,
            )
            for _ in range(not job.options.no_validate)
        ]
        streaming = [
            workers.submit(
                steps.stream_shard,
                shard.name,
                shard,
                job.options.store,
                workspace,
                memory=memory["stream"],
                in_child=False,
                priority=1,
            )
            for shard in plan.shards
        ]
        compiling = [
            workers.submit(
                steps.compile_program,
                f"{work.stage} for {work.target.name}",
                work,
                job,
                workspace,
                memory=memory["compile"],
            )
            for work in plan.compile_jobs
        ]
        digesting = [
            workers.submit(steps.describe_sources, group[0].name, group, in_child=False)
            for group in source_groups(job, dest)
            if group
        ]
        answers, shards, built, sources = workers.gather(asking, streaming, compiling, digesting)
        draft = assemble(plan, workspace, shards, built)
        validated = None
        if answers:
            validated = workers.call(
                steps.validate_draft, dest, draft, *answers, workspace, memory=memory["validate"]
            )
        manifest = publish(job, workspace, draft, validated, fingerprint, timeline.seconds, sources)
    summary = summarise(dest, manifest, shards, built, validated)
    return summary.model_copy(update={"seconds": timeline.seconds})
