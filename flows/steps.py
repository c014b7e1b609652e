"""The steps, declared as Prefect tasks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE

from hloflow.flows.dispatch import Call
from hloflow.spec.errors import TransientStorageError
from hloflow.tasks import compile as compiling
from hloflow.tasks import plan, stream, validate
from hloflow.tasks import read as reading
from hloflow.tasks.child import ChildKilledError
from hloflow.tasks.publish import freshness, provenance


def _worth_retrying(task: object, task_run: object, state: Any) -> bool:
    return isinstance(state.data, TransientStorageError | ChildKilledError)


def _step(name: str, function: Callable[..., Any]) -> Task[[Call], Any]:
    """Every step looks for its own finished work first, so running one again is safe."""

    def run(call: Call) -> Any:
        with call.on_worker():
            return function(*call.arguments)

    return task(
        name=name,
        description=function.__doc__,
        task_run_name=f"{name} {{call.label}}",
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=3,
        retry_delay_seconds=[1, 4, 16],
        retry_condition_fn=_worth_retrying,
    )(run)


read = _step("read", reading.read)
make_plan = _step("plan", plan.make_plan)
compare_with_dest = _step("compare", freshness.done_by_content)
stream_shard = _step("stream", stream.stream_shard)
compile_program = _step("compile", compiling.compile_program)
describe_sources = _step("digest", provenance.describe_sources)
take_reference = _step("reference", validate.take_reference)
validate_draft = _step("validate", validate.validate)
