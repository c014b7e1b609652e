"""From options to workers that are known to be able to do the job."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from prefect import get_client, get_run_logger, settings
from prefect_dask import DaskTaskRunner

from hloflow.flows import artifacts, dashboard
from hloflow.flows.cluster import preflight, start
from hloflow.flows.cluster.step import StoppedError
from hloflow.flows.cluster.watch import Watch
from hloflow.flows.cluster.workers import Workers
from hloflow.spec.errors import InputError
from hloflow.spec.options import Options
from hloflow.spec.timeline import News
from hloflow.tasks.base.process import progress
from hloflow.tasks.base.process.memory import local_workers

_connected: ContextVar[Workers | None] = ContextVar("workers", default=None)


@contextmanager
def connect(options: Options) -> Iterator[Workers]:
    """Workers for the current flow run. Their progress goes to the current listener."""
    nested = _connected.get() is not None
    more_jobs = nested or not options.local_cluster
    with _connection(options) as shared:
        try:
            with shared.watch.explaining():
                topic, listener = f"hloflow-{uuid.uuid4().hex}", progress.current_listener()
                shared.client.subscribe_topic(topic, lambda event: listener(News(*event[1])))
                if artifacts.watched() and (link := dashboard.link(shared.client)):
                    artifacts.dashboard(link)
                limit = min(shared.memory_limit, options.memory_limit or shared.memory_limit)
                yield replace(shared, topic=topic, memory_limit=limit, more_jobs=more_jobs)
        except Exception:
            if nested and shared.halted.is_set():  # Its tasks were cancelled with the batch.
                raise StoppedError from None
            raise


@contextmanager
def _connection(options: Options) -> Iterator[Workers]:
    """Nested calls share one."""
    if shared := _connected.get():
        yield shared
        return
    with (
        _named_server() as api_url,
        start.scheduler(options, dashboard=artifacts.watched()) as address,
        DaskTaskRunner(**start.how_to_connect(address)) as runner,
    ):
        client = _client(runner, address)
        watch = Watch(client, options, get_run_logger())
        with watch.explaining():
            workers = _ready(client, watch, options, api_url)
        token = _connected.set(workers)
        try:
            yield workers
        finally:
            _connected.reset(token)


@contextmanager
def _named_server() -> Iterator[str]:
    """Told of no server, as under Prefect's ephemeral one, each worker would start its own."""
    if api_url := settings.get_current_settings().api.url:
        yield api_url  # Changing a setting takes Prefect a tenth of a second.
        return
    with get_client(sync_client=True) as api:
        api_url = str(api.api_url)
    with settings.temporary_settings({settings.PREFECT_API_URL: api_url}):
        yield api_url


def _ready(client: Any, watch: Watch, options: Options, api_url: str) -> Workers:
    if options.local_cluster:
        with progress.aside("start", "waiting for a worker"):
            watch.wait_for_a_worker()
        limit = local_workers(options)[1]
        watch.during(lambda: client.register_plugin(start.Resources(limit)))
        return Workers(client, watch, "", limit, local=True, tracked=True)
    # An adaptive cluster starts a worker only for a task, and keeps one while it holds the result.
    waking = client.submit(bytes, 1, key=f"wake-{uuid.uuid4().hex}")
    watch.wait_for_a_worker()
    watch.during(lambda: preflight.require_our_versions(client))
    if not (tracked := watch.during(lambda: preflight.all_reach_prefect(client, api_url))):
        get_run_logger().warning("Workers can't reach this server, so their tasks aren't shown.")
    watch.during(lambda: client.register_plugin(start.Resources(options.memory_limit)))
    limit = options.memory_limit or watch.during(lambda: _largest_limit(client))
    return Workers(client, watch, "", limit, local=False, tracked=tracked, held=waking)


def _client(runner: Any, address: str) -> Any:
    try:
        return runner.client
    except Exception as error:  # Dask raises five kinds for an address or TLS settings at fault.
        raise InputError(
            f"can't use the Dask scheduler at {address}: {error}",
            "Start it and its workers, or leave --scheduler out to use a local cluster.",
            "For TLS, the address starts with tls:// and distributed.comm.tls names your keys.",
        ) from None


def _largest_limit(client: Any) -> int:
    """Asked of the workers: what they advertise may still be an earlier job's --memory-limit."""
    while not (limits := client.run(start.own_memory, on_error="ignore").values()):
        time.sleep(0.05)  # The only worker is restarting.
    return int(max(limits))
