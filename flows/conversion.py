"""The main job."""

from __future__ import annotations

from typing import Any, NamedTuple

from hloflow.flows import artifacts, steps
from hloflow.flows.cluster.connection import connect
from hloflow.flows.cluster.workers import Workers
from hloflow.flows.declaration import Location, flow, scrub_stored_parameters
from hloflow.spec.options import Options
from hloflow.spec.report import Summary
from hloflow.storage.bundle.reader import Bundle, is_bundle
from hloflow.storage.fs import files
from hloflow.tasks import markdown
from hloflow.tasks.dest.workspace import claim
from hloflow.tasks.job import Job
from hloflow.tasks.plan.plan import Plan
from hloflow.tasks.plan.planner import announce
from hloflow.tasks.process import progress
from hloflow.tasks.publish.freshness import done_by_fingerprint, remember
from hloflow.tasks.publish.provenance import source_groups
from hloflow.tasks.publish.publisher import assemble, publish, summarise
from hloflow.tasks.validate.devices import accelerators, choose_devices, with_devices
from hloflow.tasks.validate.trial import Validated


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
    fingerprint = job.fingerprint(dest)
    with (
        artifacts.failed_validation(dest, job.source),
        artifacts.progress_bars(),
        progress.timed() as timeline,
        connect(job.options) as workers,
    ):
        workers.require_reach(job.locations, dest)
        # Reading takes one core, so another worker uses that time to import XLA.
        source_side = workers.anchor()
        reading = workers.submit(steps.read, job.source, job, beside=source_side)
        anchors = _Anchors(source_side, workers.anchor("hloflow.runtime.xla"))
        model = workers.result(reading)
        plan = workers.call(steps.make_plan, job.source, model, job, beside=anchors.source)
        if is_bundle(dest):
            done = workers.call(steps.compare_with_dest, dest, plan, dest)
        if done:
            remember(job, dest, fingerprint)
            return done
        artifacts.artifact("plan", dest, markdown.of_plan, plan)
        plan.projection.require_memory(workers.memory_limit)
        return _build(plan, dest, workers, anchors, fingerprint, timeline)


class _Anchors(NamedTuple):
    """The workers whose children have imported the source's framework, and XLA alone."""

    source: Any
    xla: Any


def _build(
    plan: Plan,
    dest: str,
    workers: Workers,
    anchors: _Anchors,
    fingerprint: str,
    timeline: progress.Timeline,
) -> Summary:
    job, memory = plan.job, plan.projection.task_bytes
    offered = workers.devices(accelerators(job.options))
    devices = choose_devices(job.options, plan.layout.tensor_parallel, offered)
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
                beside=anchors.source,
                keep_framework=False,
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
                steps.validate_draft,
                dest,
                draft,
                *answers,
                workspace,
                memory=memory["validate"],
                beside=anchors.xla,
            )
            validated = _on_devices(plan, draft, validated, workers, devices)
            artifacts.artifact("validation", dest, markdown.of_report, validated.report)
        manifest = publish(job, workspace, draft, validated, fingerprint, timeline.seconds, sources)
    summary = summarise(dest, manifest, shards, built, validated)
    return summary.model_copy(update={"seconds": timeline.seconds})


def _on_devices(
    plan: Plan, draft: Bundle, validated: Validated, workers: Workers, devices: dict[str, int]
) -> Validated:
    """Each task takes all of its worker's devices, so that no other runs on them meanwhile."""
    memory = plan.projection.task_bytes["validate"]
    running = [
        workers.submit(
            steps.validate_on_device, name, draft, validated, name, memory=memory, devices={name: n}
        )
        for name, n in devices.items()
    ]
    return with_devices(draft, validated, workers.gather(running)[0], plan.job.options)
