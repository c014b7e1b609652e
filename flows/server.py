"""One temporary Prefect server on loopback, for a run that has none configured.

Prefect's own would be started again by every Dask worker, let anyone in, write to the user's
database, and outlive a killed driver. This one has a password and a folder of its own, and ends
when its parent does.
"""

from __future__ import annotations

import atexit
import functools
import gc
import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx

from hloflow.flows.server_process import (
    PASSWORD_VARIABLE,
    ServerProcess,
    for_own_pages,
    new_password,
    origin_of,
)
from hloflow.spec.errors import InputError

_START_SECONDS = 300

_starting = threading.Lock()


@dataclass(frozen=True)
class Server:
    url: str
    process: ServerProcess | None = None
    """None for a server that the user runs."""
    password: str | None = field(default=None, repr=False)
    password_file: str | None = None
    """Where the user finds a password that we made, if they have a use for it."""

    def wait(self) -> None:
        """Return once it answers."""
        deadline = time.monotonic() + _START_SECONDS
        while self.process and not self.process.gave_up and time.monotonic() < deadline:
            try:
                # It is plain HTTP, so no certificates need loading.
                plain = httpx.get(f"{self.url}/health", timeout=2, trust_env=False, verify=False)
                plain.raise_for_status()
                return
            except httpx.HTTPError:
                time.sleep(0.1)
        if self.process:
            raise InputError("the temporary Prefect server didn't start", "-v shows its log.")
        from prefect.client.orchestration import get_client

        with get_client(sync_client=True) as client:
            if error := client.api_healthcheck():
                raise InputError(
                    f"can't use the Prefect server at {self.url}: {error}",
                    "Start it, or unset PREFECT_API_URL to use a temporary one.",
                )
            try:  # Its health is told to anyone.
                client.read_flows(limit=1)
            except httpx.HTTPStatusError as refusal:
                raise InputError(
                    f"the Prefect server at {self.url} answers HTTP {refusal.response.status_code}",
                    "Check the URL, and set PREFECT_API_AUTH_STRING or PREFECT_API_KEY.",
                ) from None

    @contextmanager
    def in_use(self, *, watched: bool = False) -> Iterator[None]:
        """Point Prefect at a server of ours. One that isn't `watched` is sent no logs."""
        from prefect import settings

        changes: dict[Any, Any] = {
            settings.PREFECT_API_URL: self.url,
            settings.PREFECT_API_AUTH_STRING: self.password,
            **({} if watched else {settings.PREFECT_LOGGING_TO_API_ENABLED: False}),
        }
        try:
            with settings.temporary_settings(changes):
                yield
        except Exception:
            if self.process and self.process.gave_up:
                raise InputError(
                    "the Prefect server that hloflow started keeps dying; -v shows its log",
                    "If memory is short, free some. Then run the same command again: finished "
                    "work is kept.",
                ) from None
            raise


def configured_server() -> Server | None:
    from prefect import settings

    url = settings.get_current_settings().api.url
    return Server(url) if url else None


@contextmanager
def prefect_server() -> Iterator[Server]:
    """The configured server, or else a temporary one, which may still be starting."""
    if configured := configured_server():
        yield configured
        return
    with temporary_server() as server, server.in_use():
        yield server


def lasting_server() -> Server:
    """A temporary server that is ready, and that all the flows of a Python program share."""
    with _starting:
        if (process := _until_exit().process) and process.gave_up:
            _until_exit.cache_clear()
        server = _until_exit()
    server.wait()
    return server


@functools.cache
def _until_exit() -> Server:
    running = ExitStack()
    atexit.register(running.close)
    return running.enter_context(temporary_server())


@contextmanager
def temporary_server() -> Iterator[Server]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
    password = new_password()
    with (
        tempfile.TemporaryDirectory(prefix="hloflow-prefect-", ignore_cleanup_errors=True) as home,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        environment = {
            **inherited,
            PASSWORD_VARIABLE: password,
            "PREFECT_HOME": home,
            "PREFECT_UI_ENABLED": "false",
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
            "PREFECT_API_DATABASE_MIGRATE_ON_START": "false",
            "DO_NOT_TRACK": "1",
        }
        process = ServerProcess(__name__, listener, environment, home)
        try:
            yield Server(f"{origin_of(listener)}/api", process, password)
        finally:
            process.stop()


def _exit_with_parent(home: str) -> None:
    """A parent that is killed can't delete the folder that it made for us."""
    os.read(0, 1)
    with suppress(Exception):
        from hloflow.storage.fs.ownership import Owned

        Owned(home, bool).clear()  # It was new and empty, and nobody else can write there.
    os._exit(0)


def _serve(descriptor: int) -> None:
    home = os.environ["PREFECT_HOME"]
    threading.Thread(target=_exit_with_parent, args=[home], daemon=True).start()
    gc.disable()  # Collecting during these imports frees nothing, and takes a fifth of the time.
    import sqlalchemy
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.server.database.orm_models import Base

    # An empty database needs only today's tables; replaying every migration takes ten seconds.
    database = sqlalchemy.create_engine(f"sqlite:///{home}/prefect.db")
    with database.begin() as connection:
        connection.exec_driver_sql("PRAGMA synchronous = OFF")
        for table in Base.metadata.tables.values():
            connection.execute(sqlalchemy.schema.CreateTable(table, if_not_exists=True))
            for index in (index for index in table.indexes if index.unique):
                connection.execute(sqlalchemy.schema.CreateIndex(index, if_not_exists=True))
    database.dispose()
    app = for_own_pages(create_app(ephemeral=True, final=True))
    config = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1)
    gc.freeze()
    gc.enable()
    uvicorn.Server(config).run(sockets=[socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
