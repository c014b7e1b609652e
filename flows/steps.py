"""The steps that flows run on the workers, and what each needs there."""

from hloflow.flows.cluster.step import Step
from hloflow.flows.cluster.workers import Workers
from hloflow.storage.bundle.signature import require_signed_by_one
from hloflow.tasks.base.process.pending import Pending
from hloflow.tasks.operations.export import exporter
from hloflow.tasks.sources.transform.pipeline import read_model
from hloflow.tasks.steps.compile import compile_program
from hloflow.tasks.steps.plan.planner import make_plan
from hloflow.tasks.steps.publish.freshness import done_by_content
from hloflow.tasks.steps.publish.provenance import describe_sources
from hloflow.tasks.steps.publish.signing import digest_files
from hloflow.tasks.steps.quality.measurement import plan_measurement
from hloflow.tasks.steps.quality.perplexity import measure
from hloflow.tasks.steps.quantise.step import quantise_share
from hloflow.tasks.steps.stream import stream_shard
from hloflow.tasks.steps.validate import devices, published, visits
from hloflow.tasks.steps.validate.errand import Errand, Visited
from hloflow.tasks.steps.validate.proof import Crew

_PARTS = {
    "weights": "checksums",
    "truth": "true values",
    "native": "in its own precision",
    "doubts": "whole outputs",
    "fetch": "read back",
    "alone": "stage by stage",
    "chain": "end to end",
    "verdict": "verdict",
}
"""What the UI calls the parts of a proof."""


def _visit_label(errand: Errand) -> str:
    stages, _, last = errand.label.rpartition(" ")
    return f"{stages}: {_PARTS[last]}" if stages and last in _PARTS else errand.label


read = Step("read", read_model, lambda job: job.source, lane=lambda *_: 0)
plan = Step("plan", make_plan, lambda model, job, dest: job.source, lane=lambda *_: 0)
compare = Step("compare", done_by_content, lambda plan, dest, _: dest)
stream = Step("stream", stream_shard, lambda shard, *_: shard.name, in_child=False, priority=1)
compile = Step("compile", compile_program, lambda work, *_: f"{work.stage} for {work.target.name}")
digest = Step("digest", describe_sources, lambda group: group[0].name, in_child=False)
sign = Step("sign", digest_files, lambda _, records: next(iter(records)), in_child=False)
reference, validate = (
    Step(
        name,
        visits.visit,
        _visit_label,
        priority=2,  # The proof's chains are the longest way through a job.
        lane=lambda errand: errand.visit.lane,
        keeps_child=lambda errand: bool(errand.open_after),
        target=lambda errand: errand.target if errand.candidate else "cpu",
    )
    for name in ("reference", "validate")
)
read_text = Step("read text", plan_measurement, lambda plan, _: plan.job.source, lane=lambda *_: 0)
quantise = Step(
    "quantise", quantise_share, lambda share, _: share.names[0], in_child=False, priority=3
)
calibrate = Step(
    "quantise with text", quantise_share, lambda *_: "all", priority=3, lane=lambda *_: -1
)
evaluate = Step("validate quality", measure, lambda bundle, *_: bundle.root, lane=lambda *_: -1)
read_source = Step("read", published.source_of, lambda bundle, source, _: source, lane=lambda *_: 0)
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
}


def crew(workers: Workers) -> Crew:
    def submit(errand: Errand) -> Pending[Visited]:
        return workers.submit(validate if errand.candidate else reference, errand)

    return Crew(workers.lanes(), submit, workers.local)
