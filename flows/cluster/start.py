"""The Dask cluster: the user's, or a local one on loopback that is sized to the machine."""

from __future__ import annotations

import asyncio
import atexit
import gc
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

import dask
import distributed

from hloflow.flows import dashboard as pages
from hloflow.flows.cluster import cluster_class
from hloflow.flows.cluster.keys import temporary_keys
from hloflow.runtime.targets.target import Target
from hloflow.spec import credentials
from hloflow.spec.errors import InputError
from hloflow.spec.options import Options
from hloflow.tasks.base.process.child import VERBOSE_VARIABLE, import_modules, preload
from hloflow.tasks.base.process.memory import local_workers, total_bytes
from hloflow.tasks.base.process.shutdown import leave_tidily_on_signals, signals_held
from hloflow.tasks.steps.plan.projection import WORKER_BYTES
from hloflow.tasks.steps.validate.devices import devices_here

MEMORY = "hloflow-memory"
"""A Dask resource: the bytes that a worker has for its tasks."""

PROCESSES = "hloflow-processes"
"""A Dask resource: how many child processes a worker may keep busy. Each uses every core."""

_running: ContextVar[Any] = ContextVar("cluster", default=None)

_warming: list[asyncio.Future[None]] = []
"""In a local worker: the imports that it began as it started."""

_MOST_STARTS = 5
"""On a busy machine a new worker's connection may close at once, and Dask doesn't replace it."""

_STEPS = "hloflow.flows.steps"
_ALONE = "hloflow.only-worker"
"""In Dask's configuration, which local workers inherit."""
_LOG_LEVEL = "DASK_LOGGING__DISTRIBUTED"
_DASHBOARD_ROUTES = ["distributed.http.statics", "distributed.http.scheduler.info"]

_LOCAL_CONFIG = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.scheduler.worker-ttl": "2 minutes",  # It restarts a stopped one before we give up.
    # At their defaults these timers take a tenth of two cores.
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


class Resources(distributed.WorkerPlugin):  # type: ignore[misc]
    """Gives each worker our resources, also one that joins or restarts during a run."""

    name = "hloflow-resources"

    def __init__(self, memory_limit: int | None) -> None:
        self._memory_limit = memory_limit

    def setup(self, worker: Any) -> None:
        worker.loop.add_callback(self._advertise, worker)

    async def _advertise(self, worker: Any) -> None:
        # No task comes before this is done: Prefect's imports deadlock if two threads share them.
        await asyncio.to_thread(__import__, _STEPS)
        await asyncio.gather(*_warming)  # A task would start a second child meanwhile.
        while worker.status.name in ("init", "starting"):
            await asyncio.sleep(0.02)
        limit = self._memory_limit or own_memory(worker)
        amounts = {MEMORY: limit - WORKER_BYTES, PROCESSES: max(worker.state.nthreads // 2, 1)}
        await worker.set_resources(**amounts)
        # The scheduler looks again at tasks that no worker could take only when one resumes.
        if worker.status is distributed.Status.running:
            worker.status = distributed.Status.paused
            worker.status = distributed.Status.running


def own_memory(dask_worker: Any) -> int:
    return int(dask_worker.memory_manager.memory_limit or total_bytes())


async def advertise_devices(targets: Sequence[Target], dask_worker: Any) -> dict[str, int]:
    """Runs in a worker: each target that it has devices of becomes a resource of that name."""
    for target in targets:
        known = dask_worker.state.total_resources
        if target.name not in known and (count := await asyncio.to_thread(devices_here, target)):
            await dask_worker.set_resources(**{target.name: count})
    return {t.name: int(dask_worker.state.total_resources.get(t.name, 0)) for t in targets}


@contextmanager
def scheduler(options: Options, *, dashboard: bool = False) -> Iterator[str]:
    """A scheduler's address. Nested calls share one cluster."""
    cluster_class.cluster_arguments(options)
    if options.scheduler and credentials.in_url(options.scheduler):
        raise InputError(f"{options.scheduler} holds credentials", "Dask authenticates with TLS.")
    if options.scheduler or _running.get():
        yield _as_configured(options.scheduler or _running.get().scheduler_address)
        return
    name = options.cluster_class
    with (
        _main_not_rerun(),
        cluster_class.started(name, options) if name else _local(options, dashboard) as cluster,
    ):
        token = _running.set(cluster)
        try:
            yield cluster.scheduler_address
        finally:
            _running.reset(token)


def _as_configured(address: str) -> str:
    """Where Dask is set to require encryption, a plain address means the same port over TLS."""
    if dask.config.get("distributed.comm.require-encryption"):
        return re.sub(r"^(tcp://|(?!\w+://))", "tls://", address, count=1)
    return address


def how_to_connect(address: str) -> dict[str, Any]:
    """A cluster that we started may have keys or a forwarded port that its address doesn't tell."""
    ours = _running.get()
    return {"cluster": ours} if ours and ours.scheduler_address == address else {"address": address}


class _Nanny(distributed.Nanny):  # type: ignore[misc]
    """Starts a quiet worker, unless the user chose otherwise.

    Dask sets a worker's variables in this process at each start or restart, and leaves them set.
    Later processes would inherit the level, and dask-jobqueue waits for a line of a worker's log.
    """

    def __init__(self, *given: Any, **named: Any) -> None:
        super().__init__(*given, **named)
        if not os.environ.get(VERBOSE_VARIABLE) and _LOG_LEVEL not in os.environ:
            self.pre_spawn_env[_LOG_LEVEL] = "critical"

    async def instantiate(self) -> Any:
        try:
            return await super().instantiate()
        finally:
            if _LOG_LEVEL in self.pre_spawn_env:
                os.environ.pop(_LOG_LEVEL, None)


@contextmanager
def _local(options: Options, dashboard: bool) -> Iterator[Any]:
    verbose = bool(os.environ.get(VERBOSE_VARIABLE))
    dashboard = dashboard and find_spec("bokeh") is not None
    routes = {"distributed.scheduler.http.routes": _DASHBOARD_ROUTES} if dashboard else {}
    # Dask's own would limit each worker, and so its children, to one thread for linear algebra.
    given = {name: os.environ[name] for name in ("PYTHONHASHSEED",) if name in os.environ}
    workers = local_workers(options)[0]
    with (
        dask.config.set({**_LOCAL_CONFIG, **routes, "distributed.nanny.pre-spawn-environ": given}),
        dask.config.set({_ALONE: workers == 1}),
        tempfile.TemporaryDirectory(prefix="hloflow-dask-") as folder,
        ExitStack() as running,
    ):
        for _ in range(_MOST_STARTS):
            running.close()
            with signals_held():
                cluster = distributed.LocalCluster(
                    n_workers=workers,
                    worker_class=_Nanny,
                    threads_per_worker=2,  # One can stream while the other waits for a child.
                    memory_limit=0,  # Dask would count mapped files; the plan does the accounting.
                    host="127.0.0.1",
                    dashboard_address="127.0.0.1:0",
                    security=temporary_keys(),
                    scheduler_kwargs={"dashboard": dashboard, "preload": [pages.__name__]},
                    local_directory=folder,
                    preload=[pages.__name__, __name__],
                    silence_logs=logging.INFO if verbose else logging.CRITICAL,
                )
                running.enter_context(cluster)
            if len(cluster.scheduler.workers) == workers:
                break
        yield cluster


def dask_setup(worker: Any) -> None:
    """Runs in each local worker as it starts."""
    leave_tidily_on_signals()
    # Otherwise Python's exit would scan all the objects that Prefect imported.
    atexit.register(gc.freeze)
    if dask.config.get(_ALONE, False):  # Of several workers, some may only stream.
        _warming.append(worker.loop.run_in_executor(None, preload, ["hloflow.runtime.xla"]))
    worker.loop.run_in_executor(None, import_modules, [_STEPS])


@contextmanager
def _main_not_rerun() -> Iterator[None]:
    """Keep spawned workers from running the user's script, which may lack a `__main__` guard."""
    main = sys.modules["__main__"]
    spec, main.__spec__ = main.__spec__, ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec
