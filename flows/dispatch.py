"""Running Prefect tasks on the workers: resources, progress, and stopping them all together."""

from __future__ import annotations

import asyncio
import threading
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import distributed
from prefect import Task, get_client, settings
from prefect_dask import DaskTaskRunner

from hloflow.flows import cluster
from hloflow.spec.errors import DoesNotFitError, InputError
from hloflow.spec.options import Options
from hloflow.tasks import child, progress
from hloflow.tasks.memory import local_workers
from hloflow.tasks.plan.projection import WORKER_BYTES, idle_child_bytes

_WAIT_FOR_WORKERS_SECONDS = 120
_MOST_JOBS_AT_ONCE = 32

_connected: ContextVar[Workers | None] = ContextVar("workers", default=None)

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
    ) -> Any:
        if self.halted.is_set():
            raise StoppedError
        call = Call(self.run, label, arguments, idle_child_bytes(self.memory_limit))
        future = self.client.submit(
            task,
            parameters={"call": call},
            return_type="state",
            key=f"{task.name}-{uuid.uuid4().hex}",
            resources={cluster.MEMORY: memory, **({cluster.PROCESSES: 1} if in_child else {})},
            priority=priority,
        )
        self.futures[future.key] = future
        return future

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
                results[future.key] = future.result().result()
                future.release()  # Or Dask would run it again if its worker died.
        except BaseException as error:
            # DEST is cleaned up next, so nothing may still be writing to it.
            with suppress(Exception):
                self.client.cancel(list(futures))
                self.client.run(_stop, self.run)
            if isinstance(error, distributed.KilledWorker):
                raise DoesNotFitError(
                    f"workers kept dying in {error.task.rpartition('-')[0]}, probably out of memory",
                    "Lower --workers and run the same command again; finished work is kept.",
                ) from None
            raise
        return [[results[future.key] for future in group] for group in groups]

    def call(self, task: Task[[Call], Any], label: str, *arguments: Any, memory: int = 0) -> Any:
        return self.gather([self.submit(task, label, *arguments, memory=memory)])[0][0]


@contextmanager
def connect(options: Options) -> Iterator[Workers]:
    """Workers for the current flow run. Their progress goes to the current listener."""
    with _connection(options) as shared:
        run, listener = f"hloflow-{uuid.uuid4().hex}", progress.current_listener()
        shared.client.subscribe_topic(run, lambda event: listener(progress.Progress(*event[1])))
        limit = min(shared.memory_limit, options.memory_limit or shared.memory_limit)
        yield replace(shared, run=run, memory_limit=limit)


@contextmanager
def _connection(options: Options) -> Iterator[Workers]:
    """Nested calls share one."""
    if shared := _connected.get():
        yield shared
        return
    with get_client(sync_client=True) as api:
        # Told of no server, as under Prefect's ephemeral one, each worker would start its own.
        shared_server = settings.temporary_settings({settings.PREFECT_API_URL: str(api.api_url)})
    with (
        shared_server,
        cluster.scheduler(options) as address,
        DaskTaskRunner(address=address) as runner,
    ):
        try:
            client = runner.client
            client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS_SECONDS)
        except (OSError, ValueError) as error:
            raise InputError(
                f"can't use the Dask scheduler at {address}: {error}",
                "Start it and its workers, or leave --scheduler out to use a local cluster.",
            ) from None
        limit = options.memory_limit if options.scheduler else local_workers(options)[1]
        client.register_plugin(cluster.Resources(limit))
        workers = Workers(client, "", limit or _largest_limit(client))
        token = _connected.set(workers)
        try:
            yield workers
        finally:
            _connected.reset(token)


def _largest_limit(client: Any) -> int:
    while True:
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        if limits := [
            w["resources"][cluster.MEMORY] for w in workers if cluster.MEMORY in w["resources"]
        ]:
            return int(max(limits)) + WORKER_BYTES
        time.sleep(0.05)
