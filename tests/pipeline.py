"""The steps of `convert` in a row, with no Prefect or Dask."""

from pathlib import Path

from hloflow.spec.options import Options
from hloflow.storage.fs import files
from hloflow.tasks.compile import compile_program
from hloflow.tasks.dest.workspace import claim
from hloflow.tasks.job import Job
from hloflow.tasks.plan.planner import make_plan
from hloflow.tasks.publish import freshness, provenance
from hloflow.tasks.publish.publisher import assemble, publish, summarise
from hloflow.tasks.read.readers import read
from hloflow.tasks.reference.references import reference_for
from hloflow.tasks.stream import stream_shard
from hloflow.tasks.transform.pipeline import transform
from hloflow.tasks.validate.validator import take_reference, validate


def job_for(source, **options):
    plain = {k: str(v) if isinstance(v, Path) else v for k, v in options.items()}
    return Job.prepare(str(source), Options(**plain))


def plan_for(source, **options):
    job = job_for(source, **options)
    return make_plan(transform(read(job, weightless=True), job.options), job)


def convert_directly(source, dest, *, tamper=lambda model: model, **options):
    """`tamper` may change the model after it is read, as a bug of ours would."""
    job, dest = job_for(source, **options), files.destination(str(dest))
    if done := freshness.done_by_fingerprint(job, dest):
        return done
    fingerprint = job.fingerprint(dest)
    plan = make_plan(tamper(transform(read(job), job.options)), job)
    if done := freshness.done_by_content(plan, dest):
        return done
    with claim(dest, plan) as workspace:
        shards = [stream_shard(shard, job.options.store, workspace) for shard in plan.shards]
        built = [compile_program(work, job, workspace) for work in plan.compile_jobs]
        draft = assemble(plan, workspace, shards, built)
        validated = None
        if not job.options.no_validate:
            validated = validate(draft, take_reference(plan, workspace), workspace)
        sources = list(map(provenance.describe_sources, provenance.source_groups(job, dest)))
        manifest = publish(job, workspace, draft, validated, fingerprint, {}, sources)
    return summarise(dest, manifest, shards, built, validated)


def oracle_of(model):
    return reference_for(model).start()


def tree(folder, *parts):
    """The bytes of every file below some of a folder's parts, or all of it."""
    paths = (p for part in parts or ["."] for p in (Path(folder) / part).rglob("*"))
    return {str(p.relative_to(folder)): p.read_bytes() for p in paths if p.is_file()}


def reseal(bundle, **changes):
    """Change a manifest as its maker could have, so that its digest holds."""
    manifest = bundle.manifest.model_copy(update=changes)
    Path(bundle.root, "manifest.json").write_bytes(manifest.encode())
