"""The steps of `convert` in a row, since a machine with a device and no network has no Prefect."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hloflow.spec.options import Options
from hloflow.spec.report import Summary
from hloflow.spec.timeline import Timeline
from hloflow.storage.fs import files
from hloflow.tasks.base.job import Job
from hloflow.tasks.sources.transform.pipeline import read_model
from hloflow.tasks.steps.compile import compile_program
from hloflow.tasks.steps.dest.workspace import claim
from hloflow.tasks.steps.plan.planner import make_plan
from hloflow.tasks.steps.publish.publisher import assemble, publish
from hloflow.tasks.steps.quantise.step import merge_records, quantise_share, shares
from hloflow.tasks.steps.stream import stream_shard
from hloflow.tasks.steps.validate.validator import InOrder, Validator

_THREADS = 6


def convert(source: Path, dest: str, **options: Any) -> Summary:
    job, dest = Job.prepare(str(source), Options(**options)), files.destination(dest)
    plan = make_plan(read_model(job), job, dest)
    with claim(dest, plan) as workspace, ThreadPoolExecutor(_THREADS) as pool:
        own = shares(plan.quantising) if plan.quantising else []
        records = list(pool.map(lambda share: quantise_share(share, workspace.confirm), own))
        quantised = merge_records(records) if records else None
        shards = list(pool.map(lambda s: stream_shard(s, job.options, workspace), plan.shards))
        built = [compile_program(work, job, workspace) for work in plan.compile_jobs]
        draft = assemble(plan, workspace, quantised, shards, built)
        if plan.validates:
            draft = Validator.of(plan, workspace, InOrder()).check(draft, dest)
        return publish(job, workspace, draft, job.fingerprint(dest), Timeline(), [], {})
