"""The Dask cluster: the user's, or a local one on loopback that is sized to the machine."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from typing import Any

import dask
import distributed

from hloflow.spec.options import Options
from hloflow.tasks.child import VERBOSE_VARIABLE
from hloflow.tasks.memory import local_workers, total_bytes
from hloflow.tasks.plan.projection import WORKER_BYTES

MEMORY = "hloflow-memory"
"""A Dask resource: the bytes that a worker has for its tasks."""

PROCESSES = "hloflow-processes"
"""A Dask resource: how many child processes a worker may keep busy. Each uses every core."""

_running: ContextVar[str | None] = ContextVar("scheduler", default=None)

_LOCAL_CONFIG = {
    # Dask would limit each worker, and so its children, to one thread for linear algebra.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1h",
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
        while worker.status.name in ("init", "starting"):
            await asyncio.sleep(0.02)
        limit = self._memory_limit or worker.memory_manager.memory_limit or total_bytes()
        amounts = {MEMORY: limit - WORKER_BYTES, PROCESSES: max(worker.state.nthreads // 2, 1)}
        await worker.set_resources(**amounts)


@contextmanager
def scheduler(options: Options) -> Iterator[str]:
    """A scheduler's address. Nested calls share one cluster."""
    if address := options.scheduler or _running.get():
        yield address
        return
    verbose = bool(os.environ.get(VERBOSE_VARIABLE))
    with (
        _main_not_rerun(),
        dask.config.set(_LOCAL_CONFIG),
        tempfile.TemporaryDirectory(prefix="hloflow-dask-") as folder,
        distributed.LocalCluster(
            n_workers=local_workers(options)[0],
            threads_per_worker=2,  # One can stream while the other waits for a child.
            memory_limit=0,  # Dask would count mapped files; the plan does the accounting.
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            local_directory=folder,
            preload=[__name__],
            silence_logs=logging.INFO if verbose else logging.CRITICAL,
        ) as cluster,
    ):
        token = _running.set(cluster.scheduler_address)
        try:
            yield cluster.scheduler_address
        finally:
            _running.reset(token)


def dask_setup(worker: Any) -> None:
    """Runs in each local worker as it starts."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The driver stops us, in order.
    worker.loop.run_in_executor(None, __import__, "hloflow.flows.steps")


@contextmanager
def _main_not_rerun() -> Iterator[None]:
    """Keep spawned workers from running the user's script, which may lack a `__main__` guard."""
    main = sys.modules["__main__"]
    spec, main.__spec__ = main.__spec__, ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec
