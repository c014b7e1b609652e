"""A step's function as a Prefect task, with what it needs of a worker."""

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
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
    on_source: bool = False
    """Whether it imports the source's framework, and so is best run where the source was read."""
    keeps_child: Callable[..., bool] | None = None
    """From the arguments: whether its child is needed next, whatever it holds, or no more."""
    target: Callable[..., str] | None = None
    """The device that it runs on."""

    @functools.cached_property
    def task(self) -> prefect.Task[..., "Closed"]:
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
        self, topic: str, run: str, label: str, call: Callable[..., Any], idle_bytes: int | None
    ) -> None:
        self.topic, self.run, self.label = topic, run, label
        self.call, self.idle_bytes = call, idle_bytes


class Closed:
    """A step's result, which Prefect doesn't walk through either."""

    def __init__(self, value: Any) -> None:
        self.value = value


def perform(work: Work, given: Sequence[Closed] = (), near: Closed | None = None) -> Closed:
    """The results in `given` are its last arguments. `near` only draws it to a worker."""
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
            return Closed(work.call(*(each.value for each in given)))
    finally:
        child.stop_idle(work.idle_bytes) if work.idle_bytes else child.pin()
        _active[work.run] -= 1


def share(value: Closed, near: Closed | None) -> Closed:
    """Its result is its argument, which is thus sent once for all the tasks that take it."""
    return value


def perform_untracked(work: Work, given: Sequence[Closed], near: Closed | None) -> Closed:
    """With the task's retries, on a worker that can't reach the Prefect server."""
    for delay in _RETRY_SECONDS:
        try:
            return perform(work, given)
        except _WORTH_RETRYING:
            time.sleep(delay)
    return perform(work, given)


async def stop(run: str) -> None:
    """Runs in each worker, and returns once none of the run's tasks is left there."""
    _stopped.add(run)
    while _active[run]:
        await asyncio.sleep(0.02)
