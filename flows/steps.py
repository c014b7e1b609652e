"""The steps that flows run on the workers, and what each needs there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hloflow.flows.cluster.step import Step
from hloflow.flows.cluster.workers import Started, Workers
from hloflow.storage.bundle.signature import require_signed_by_one
from hloflow.tasks.operations.export import exporter
from hloflow.tasks.operations.export.huggingface import folder, writing
from hloflow.tasks.sources.transform.pipeline import read_model
from hloflow.tasks.steps.compile import compile_program
from hloflow.tasks.steps.plan.graph import SOURCE, VERDICT
from hloflow.tasks.steps.plan.planner import make_plan
from hloflow.tasks.steps.publish.freshness import done_by_content
from hloflow.tasks.steps.publish.provenance import describe_sources
from hloflow.tasks.steps.publish.signing import digest_files
from hloflow.tasks.steps.quality.measurement import plan_measurement
from hloflow.tasks.steps.quality.perplexity import measure
from hloflow.tasks.steps.quantise.step import quantise_share
from hloflow.tasks.steps.stream import stream_shard
from hloflow.tasks.steps.validate import devices, published
from hloflow.tasks.steps.validate.request import PickledPlan, Request
from hloflow.tasks.steps.validate.run_task import Outcome, run_task

read = Step("read", read_model, lambda job: job.source, on_source=True)
plan = Step("plan", make_plan, lambda model, job, dest: job.source, on_source=True)
compare = Step("compare", done_by_content, lambda plan, dest, _: dest)
stream = Step("stream", stream_shard, lambda shard, *_: shard.name, in_child=False, priority=1)
compile = Step("compile", compile_program, lambda work, *_: f"{work.stage} for {work.target.name}")
digest = Step("digest", describe_sources, lambda group: group[0].name, in_child=False)
sign = Step("sign", digest_files, lambda _, records: next(iter(records)), in_child=False)
reference, validate = (
    Step(
        name,
        run_task,
        lambda request: request.label,
        priority=priority,
        keeps_child=lambda request: request.task not in (SOURCE, VERDICT) or not request.last_part,
        target=lambda request: "cpu" if request.task.on_source else request.target,
    )
    for name, priority in (("reference", 3), ("validate", 2))
)
read_text = Step("read text", plan_measurement, lambda plan, _: plan.job.source, on_source=True)
quantise = Step(
    "quantise", quantise_share, lambda share, _: share.names[0], in_child=False, priority=3
)
calibrate = Step("quantise with text", quantise_share, lambda *_: "all", priority=3)
evaluate = Step("validate quality", measure, lambda bundle, *_: bundle.root)
read_source = Step("read", published.source_of, lambda bundle, source, _: source, on_source=True)
validate_on_device = Step(
    "validate on device",
    devices.validate_on_device,
    lambda target, *_: target,
    target=lambda target, *_: target,
)
check_signature = Step(
    "check signature", require_signed_by_one, lambda bundle, _: bundle.root, in_child=False
)
validate_published = Step(
    "validate bundle",
    published.validate_published,
    lambda bundle, *_: bundle.root,
    target=lambda bundle, target, *_: target,
)
export = {
    name: Step(f"export to {name}", exporter.export, lambda bundle, dest, options: dest)
    for name in exporter.FORMATS
    if name != exporter.HUGGING_FACE
}
lay_out_export = Step("export layout", folder.lay_out, lambda bundle, _: bundle.root)
stream_export = Step(
    "stream export", folder.write_shard, lambda _, shard: shard.path, in_child=False
)
check_export = Step("export check", writing.check_in_child, lambda bundle, *_: bundle.root)


@dataclass(frozen=True)
class OnWorkers:
    """The executor that submits validation's tasks to Prefect, for Dask to order and place."""

    workers: Workers

    @property
    def one_machine(self) -> bool:
        return self.workers.local

    def share(self, plan: PickledPlan, *, on_source: bool) -> Started[PickledPlan]:
        return self.workers.share(plan, on_source=on_source)

    def submit(self, request: Request, needs: Sequence[Started[Any]]) -> Started[Outcome]:
        step = reference if request.task.on_source else validate
        return self.workers.submit_after(needs, step, request)

    def result(self, future: Started[Outcome]) -> Outcome:
        return self.workers.results([future])[0]
