"""Running Prefect tasks on the workers: resources, progress, and stopping them all together."""

from __future__ import annotations

import asyncio
import threading
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field
from typing import Any

import distributed
from prefect import State, Task

from hloflow.flows.cluster import preflight, start
from hloflow.flows.declaration import short
from hloflow.runtime.targets.target import Target
from hloflow.spec.errors import DoesNotFitError, TransientStorageError
from hloflow.tasks.plan.projection import idle_child_bytes
from hloflow.tasks.process import child, progress

WORTH_RETRYING = (TransientStorageError, child.ChildKilledError)
RETRY_SECONDS = (1.0, 4.0, 16.0)

_MOST_JOBS_AT_ONCE = 32

# In each worker, by run.
_active: Counter[str] = Counter()
_stopped: set[str] = set()


class StoppedError(Exception):
    """Another task of the run failed, or the user interrupted it."""


class Call:
    """A task's arguments, closed to Prefect, which would walk through every tensor of a plan."""

    def __init__(self, run: str, label: str, arguments: tuple[Any, ...], idle_bytes: int) -> None:
        self.run, self.label, self.arguments, self._idle_bytes = run, label, arguments, idle_bytes

    @contextmanager
    def on_worker(self) -> Iterator[None]:
        worker = distributed.get_worker()

        def forward(news: progress.Progress) -> None:
            if self.run in _stopped:
                raise StoppedError
            if news.step:
                worker.log_event(self.run, astuple(news))

        _active[self.run] += 1
        try:
            with progress.listening(forward):
                progress.pulse()
                yield
        finally:
            child.stop_idle(self._idle_bytes)
            _active[self.run] -= 1


async def _stop(run: str) -> None:
    _stopped.add(run)
    while _active[run]:
        await asyncio.sleep(0.02)


@dataclass
class Workers:
    client: Any
    run: str
    memory_limit: int
    """Of the largest worker."""
    local: bool
    """Whether we started them on this machine."""
    tracked: bool
    """Whether they reach the Prefect server, so that each task is a run there."""
    more_jobs: bool = True
    """Whether other jobs may follow, and find a use for the frameworks that this one imported."""
    # The runs of a batch share these two.
    halted: threading.Event = field(default_factory=threading.Event)
    futures: weakref.WeakValueDictionary[str, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )

    def submit(
        self,
        task: Task[[Call], Any],
        label: str,
        *arguments: Any,
        memory: int = 0,
        in_child: bool = True,
        priority: int = 0,
        devices: Mapping[str, int] | None = None,
        beside: Any = None,
        keep_framework: bool = True,
    ) -> Any:
        """A task `beside` an anchor goes to the anchor's worker, if that has its resources."""
        if self.halted.is_set():
            raise StoppedError
        idle_bytes = idle_child_bytes(self.memory_limit, framework=keep_framework or self.more_jobs)
        call = Call(self.run, short(label), arguments, idle_bytes)
        processes = {start.PROCESSES: 1} if in_child else {}
        how = {
            "key": f"{task.name}-{uuid.uuid4().hex}",
            "resources": {start.MEMORY: memory, **processes, **(devices or {})},
            "priority": priority,
        }
        if self.tracked:
            prefect = {"parameters": {"call": call}, "wait_for": [beside], "return_type": "state"}
            future = self.client.submit(task, **prefect, **how)
        else:
            future = self.client.submit(_untracked, task, call, beside, **how)
        self.futures[future.key] = future
        return future

    def anchor(self, *modules: str) -> Any:
        """A mark on the least busy worker, whose child imports these modules meanwhile.

        Tasks beside it share what that child has imported, which takes seconds to repeat.
        """
        key, resources = f"anchor-{uuid.uuid4().hex}", {start.PROCESSES: 1}
        future = self.client.submit(child.preload, modules, key=key, resources=resources)
        self.futures[key] = future
        return future

    def require_reach(self, sources: Sequence[str], dest: str | None) -> None:
        if not self.local:
            preflight.require_reach(self.client, sources, dest)

    def devices(self, targets: Sequence[Target]) -> dict[str, int]:
        """For each target, the most devices that one worker has."""
        answers = (
            self.client.run(start.advertise_devices, targets, on_error="ignore") if targets else {}
        )
        return {t.name: max((a[t.name] for a in answers.values()), default=0) for t in targets}

    def halt(self) -> None:
        """From another thread, make every run on this connection stop its tasks and raise."""
        self.halted.set()
        self.client.cancel(list(self.futures.values()))

    def jobs_at_once(self) -> int:
        """Enough that workers have tasks while other jobs talk to Prefect or publish."""
        return min(sum(self.client.nthreads().values()) + 1, _MOST_JOBS_AT_ONCE)

    def gather(self, *groups: Sequence[Any]) -> list[list[Any]]:
        """Each group's results. On the first failure the rest are stopped, and it is raised."""
        futures, results = [future for group in groups for future in group], {}
        try:
            for future in distributed.as_completed(futures, loop=self.client.loop):
                made = future.result()
                results[future.key] = made.result() if isinstance(made, State) else made
                future.release()  # Or Dask would run it again if its worker died.
        except BaseException as error:
            # DEST is cleaned up next, so nothing may still be writing to it.
            with suppress(Exception):
                self.client.cancel(list(futures))
                self.client.run(_stop, self.run)
            if isinstance(error, distributed.KilledWorker):
                step = error.task.rpartition("-")[0]
                raise DoesNotFitError(
                    f"workers kept dying in {step}, probably out of memory",
                    "Lower --workers and run the same command again; finished work is kept.",
                ) from None
            raise
        return [[results[future.key] for future in group] for group in groups]

    def call(self, task: Task[[Call], Any], label: str, *arguments: Any, **how: Any) -> Any:
        return self.result(self.submit(task, label, *arguments, **how))

    def result(self, future: Any) -> Any:
        return self.gather([future])[0][0]


def _untracked(task: Task[[Call], Any], call: Call, anchor: None) -> Any:
    """The task's function with its retries, on a worker that can't reach the Prefect server."""
    for delay in RETRY_SECONDS:
        try:
            return task.fn(call)
        except WORTH_RETRYING:
            time.sleep(delay)
    return task.fn(call)
