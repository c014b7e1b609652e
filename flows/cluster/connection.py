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
from hloflow.flows.cluster.workers import Workers
from hloflow.spec.errors import InputError
from hloflow.spec.options import Options
from hloflow.spec.timeline import News
from hloflow.tasks.process import progress
from hloflow.tasks.process.memory import local_workers

_WAIT_FOR_WORKERS_SECONDS = 120
_WAIT_FOR_QUEUED_WORKERS_SECONDS = 3600

_connected: ContextVar[Workers | None] = ContextVar("workers", default=None)


@contextmanager
def connect(options: Options) -> Iterator[Workers]:
    """Workers for the current flow run. Their progress goes to the current listener."""
    more_jobs = _connected.get() is not None or not options.local_cluster
    with _connection(options) as shared:
        topic, listener = f"hloflow-{uuid.uuid4().hex}", progress.current_listener()
        shared.client.subscribe_topic(topic, lambda event: listener(News(*event[1])))
        if artifacts.watched() and (link := dashboard.link(shared.client)):
            artifacts.dashboard(link)
        limit = min(shared.memory_limit, options.memory_limit or shared.memory_limit)
        yield replace(shared, topic=topic, memory_limit=limit, more_jobs=more_jobs)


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
        client, tracked = _with_a_worker(runner, address, options), True
        if not options.local_cluster:
            preflight.require_our_versions(client)
            tracked = preflight.all_reach_prefect(client, api_url)
        if not tracked:
            get_run_logger().warning(
                "Workers can't reach this server, so their tasks aren't shown."
            )
        limit = local_workers(options)[1] if options.local_cluster else options.memory_limit
        client.register_plugin(start.Resources(limit))
        workers = Workers(
            client, "", limit or _largest_limit(client), options.local_cluster, tracked
        )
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


def _with_a_worker(runner: Any, address: str, options: Options) -> Any:
    try:
        patience = _WAIT_FOR_WORKERS_SECONDS
        with progress.aside("start", "waiting for a worker"):
            runner.client.wait_for_workers(
                1, timeout=_WAIT_FOR_QUEUED_WORKERS_SECONDS if options.cluster_class else patience
            )
    except Exception as error:  # Dask raises five kinds for an address or TLS settings at fault.
        raise InputError(
            f"can't use the Dask scheduler at {address}: {error}",
            "Start it and its workers, or leave --scheduler out to use a local cluster.",
            "For TLS, the address starts with tls:// and distributed.comm.tls names your keys.",
        ) from None
    return runner.client


def _largest_limit(client: Any) -> int:
    """Asked of the workers: what they advertise may still be an earlier job's --memory-limit."""
    while not (limits := client.run(start.own_memory, on_error="ignore").values()):
        time.sleep(0.05)  # The only worker is restarting.
    return int(max(limits))
