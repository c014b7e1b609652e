"""The steps, declared as Prefect tasks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import distributed
from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext

from hloflow.flows.cluster.workers import RETRY_SECONDS, WORTH_RETRYING, Call
from hloflow.tasks import compile as compiling
from hloflow.tasks import stream
from hloflow.tasks.export import exporter
from hloflow.tasks.job import Job
from hloflow.tasks.model import Model
from hloflow.tasks.plan import planner
from hloflow.tasks.publish import freshness, provenance
from hloflow.tasks.read import readers as reading
from hloflow.tasks.transform.pipeline import transform
from hloflow.tasks.validate import devices, published, validator


def _worth_retrying(task: object, task_run: object, state: Any) -> bool:
    return isinstance(state.data, WORTH_RETRYING)


def _step(name: str, function: Callable[..., Any]) -> Task[[Call], Any]:
    """Every step looks for its own finished work first, so running one again is safe."""

    def run(call: Call) -> Any:
        if TaskRunContext.get():
            where = distributed.get_worker().address
            get_run_logger().info("%s %s, on the worker %s", name, call.label, where)
        with call.on_worker():
            return function(*call.arguments)

    return task(
        name=name,
        description=function.__doc__,
        task_run_name=f"{name} {{call.label}}",
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_SECONDS),
        retry_delay_seconds=list(RETRY_SECONDS),
        retry_condition_fn=_worth_retrying,
    )(run)


def _read(job: Job) -> Model:
    return transform(reading.read(job), job.options)


read = _step("read", _read)
make_plan = _step("plan", planner.make_plan)
compare_with_dest = _step("compare", freshness.done_by_content)
stream_shard = _step("stream", stream.stream_shard)
compile_program = _step("compile", compiling.compile_program)
describe_sources = _step("digest", provenance.describe_sources)
take_reference = _step("reference", validator.take_reference)
validate_draft = _step("validate", validator.validate)
validate_on_device = _step("validate on device", devices.validate_on_device)
validate_published = _step("validate bundle", published.validate_published)
exporters = {name: _step(f"export to {name}", exporter.export) for name in exporter.FORMATS}
