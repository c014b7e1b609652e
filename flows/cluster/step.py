"""A step's function as a Prefect task, with what it needs of a worker."""

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

import distributed
import prefect
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext

from hloflow.spec.errors import TransientStorageError
from hloflow.spec.timeline import News
from hloflow.tasks.base.process import child, progress

P = ParamSpec("P")
R = TypeVar("R")

_WORTH_RETRYING = (TransientStorageError, child.ChildKilledError)
_RETRY_SECONDS = (1.0, 4.0, 16.0)

# In each worker, by run.
_active: Counter[str] = Counter()
_stopped: set[str] = set()


class StoppedError(Exception):
    """Another task of the run failed, or the user interrupted it."""


@dataclass(frozen=True)
class Step(Generic[P, R]):
    """Every step looks for its own finished work first, so running one again is safe."""

    name: str
    """Its memory is reserved under the first word of this."""
    function: Callable[P, R]
    label: Callable[..., str]
    """From the function's arguments: what one run of it is about."""
    in_child: bool = True
    """Whether it keeps a child process busy, and so every core."""
    priority: int = 0
    lane: Callable[..., int] | None = None
    """From them too: its worker. 0 has imported the source's framework, and -1 XLA."""
    keeps_child: Callable[..., bool] | None = None
    """Whether its child is needed next, whatever it holds, or no more by this job."""
    target: Callable[..., str] | None = None
    """The device that it runs on."""

    @functools.cached_property
    def task(self) -> prefect.Task[["Work"], R]:
        return prefect.task(
            name=self.name,
            description=self.function.__doc__,
            task_run_name=f"{self.name} {{work.label}}",
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(_RETRY_SECONDS),
            retry_delay_seconds=list(_RETRY_SECONDS),
            retry_condition_fn=lambda task, run, state: isinstance(state.data, _WORTH_RETRYING),
        )(perform)


class Work:
    """One call of a step, closed to Prefect, which would walk through every tensor of a plan."""

    def __init__(
        self, topic: str, run: str, label: str, call: Callable[[], Any], idle_bytes: int | None
    ) -> None:
        self.topic, self.run, self.label = topic, run, label
        self.call, self.idle_bytes = call, idle_bytes


def perform(work: Work) -> Any:
    worker = distributed.get_worker()
    if context := TaskRunContext.get():
        about = context.task.name, work.label, worker.address
        prefect.get_run_logger().info("%s %s, on the worker %s", *about)

    def forward(news: News) -> None:
        if work.run in _stopped:
            raise StoppedError
        if news.step:
            worker.log_event(work.topic, tuple(news))

    _active[work.run] += 1
    try:
        with progress.listening(forward):
            progress.pulse()
            return work.call()
    finally:
        child.stop_idle(work.idle_bytes) if work.idle_bytes else child.pin()
        _active[work.run] -= 1


def perform_untracked(work: Work, anchor: None) -> Any:
    """With the task's retries, on a worker that can't reach the Prefect server."""
    for delay in _RETRY_SECONDS:
        try:
            return perform(work)
        except _WORTH_RETRYING:
            time.sleep(delay)
    return perform(work)


async def stop(run: str) -> None:
    """Runs in each worker, and returns once none of the run's tasks is left there."""
    _stopped.add(run)
    while _active[run]:
        await asyncio.sleep(0.02)
