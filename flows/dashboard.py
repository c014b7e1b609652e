"""Authentication for the HTTP port of Dask's scheduler and workers, which TLS doesn't cover.

This module is a Dask preload: `dask scheduler --preload hloflow.flows.dashboard`.
"""

from __future__ import annotations

import hmac
import secrets
from typing import Any
from urllib.parse import urlsplit

import distributed
from tornado import httputil, routing, web


class _Lock(routing.Router):
    """Admits a browser that has opened the link with the key, and gets it back as a cookie."""

    def __init__(self, server: Any) -> None:
        self.key = secrets.token_urlsafe(24)
        self.cookie = f"hloflow-dashboard-{server.port}"  # A host's ports share their cookies.
        self._pages: routing.Router = server.request_callback
        self._door = web.Application([(".*", _Door, {"lock": self})])

    def opens(self, key: str) -> bool:
        return hmac.compare_digest(key.encode(), self.key.encode())

    def find_handler(
        self, request: httputil.HTTPServerRequest, **more: Any
    ) -> httputil.HTTPMessageDelegate | None:
        cookie, origin = request.cookies.get(self.cookie), request.headers.get("Origin")
        own_page = origin is None or urlsplit(origin).netloc == request.host
        admitted = own_page and cookie and self.opens(cookie.value)
        return (self._pages if admitted else self._door).find_handler(request, **more)


class _Door(web.RequestHandler):
    def initialize(self, lock: _Lock) -> None:
        self._lock = lock

    def prepare(self) -> None:
        if self._lock.opens(self.get_query_argument("key", "")):
            self.set_cookie(self._lock.cookie, self._lock.key, httponly=True, samesite="Lax")
            self.redirect("status")
        else:
            self.set_status(403)
            self.finish("Open the link in the run's dask-dashboard artifact.")


def dask_setup(node: Any) -> None:
    """Lock a scheduler's or a worker's pages. Only the scheduler's key is ever shown."""
    server = getattr(node, "http_server", None)  # A worker's nanny has none.
    if server and not isinstance(server.request_callback, _Lock):
        server.request_callback = _Lock(server)


class _LockedWorkers(distributed.WorkerPlugin):  # type: ignore[misc]
    name = "hloflow-locked"

    def setup(self, worker: Any) -> None:
        dask_setup(worker)


def lock(cluster: Any) -> None:
    """Lock a cluster that started without the preload, and the workers that join it later."""
    with distributed.Client(cluster, set_as_default=False) as client:
        client.run_on_scheduler(lambda dask_scheduler: dask_setup(dask_scheduler))
        client.register_plugin(_LockedWorkers())


def link(client: Any) -> str | None:
    """None where the scheduler serves no dashboard, as without the package bokeh."""

    def query(dask_scheduler: Any) -> str | None:
        """Sent by value, since the scheduler may not have hloflow."""
        served = getattr(getattr(dask_scheduler, "http_application", None), "applications", ())
        kinds = (kind for each in served for kind in type(each).__mro__)
        if not any(kind.__module__.startswith("bokeh") for kind in kinds):
            return None
        key = getattr(dask_scheduler.http_server.request_callback, "key", None)
        return f"?key={key}" if key else ""

    found = client.run_on_scheduler(query)
    return None if found is None else f"{client.dashboard_link}{found}"
