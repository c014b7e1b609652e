"""One temporary Prefect server on loopback, for a run that has none configured.

Prefect's own would be started again by every Dask worker, write to the user's database, and
outlive a killed driver. This one has a folder of its own and ends when its parent does.
"""

from __future__ import annotations

import gc
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from hloflow.spec.errors import InputError
from hloflow.tasks.child import VERBOSE_VARIABLE

_START_SECONDS = 300


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes] | None = None
    """None for a server that the user runs."""

    def wait(self) -> None:
        """Return once it answers."""
        deadline = time.monotonic() + _START_SECONDS
        while self.process and self.process.poll() is None and time.monotonic() < deadline:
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
def prefect_server() -> Iterator[Server]:
    """The configured server, or else a temporary one, which may still be starting."""
    from prefect import settings

    if configured := settings.get_current_settings().api.url:
        yield Server(configured)
        return
    with temporary_server() as server:
        changes: dict[Any, Any] = {
            settings.PREFECT_API_URL: server.url,
            settings.PREFECT_LOGGING_TO_API_ENABLED: False,  # Nobody could read them there.
        }
        with settings.temporary_settings(changes):
            yield server


@contextmanager
def temporary_server() -> Iterator[Server]:
    home = tempfile.mkdtemp(prefix="hloflow-prefect-")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
    environment = {
        **inherited,
        "PREFECT_HOME": home,
        "PREFECT_UI_ENABLED": "false",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        "PREFECT_API_DATABASE_MIGRATE_ON_START": "false",
        "DO_NOT_TRACK": "1",
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"{origin_of(listener)}/api"
        process = start_process(__name__, listener, environment, home)
    try:
        yield Server(url, process)
    finally:
        process.kill()
        process.communicate()
        shutil.rmtree(home, ignore_errors=True)


def origin_of(listener: socket.socket) -> str:
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def start_process(
    module: str, listener: socket.socket, environment: Mapping[str, str], folder: str | None = None
) -> subprocess.Popen[bytes]:
    """Run a module that serves on our socket, which no other process can take while it starts."""
    proxied = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
    os.environ["no_proxy"] = ",".join(filter(None, [proxied, "127.0.0.1"]))
    output = 2 if os.environ.get(VERBOSE_VARIABLE) else subprocess.DEVNULL
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(listener.fileno())],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        pass_fds=[listener.fileno()],
        env=environment,
        cwd=folder,
        start_new_session=True,  # After Ctrl-C there are states to report and schedules to pause.
    )


def _serve(descriptor: int) -> None:
    def exit_with_parent() -> None:
        os.read(0, 1)
        shutil.rmtree(os.environ["PREFECT_HOME"], ignore_errors=True)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    gc.disable()  # Collecting during these imports frees nothing, and takes a fifth of the time.
    import sqlalchemy
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.server.database.orm_models import Base

    # An empty database needs only today's tables; replaying every migration takes ten seconds.
    database = sqlalchemy.create_engine(f"sqlite:///{os.environ['PREFECT_HOME']}/prefect.db")
    with database.begin() as connection:
        connection.exec_driver_sql("PRAGMA synchronous = OFF")
        for table in Base.metadata.tables.values():
            connection.execute(sqlalchemy.schema.CreateTable(table))
            for index in (index for index in table.indexes if index.unique):
                connection.execute(sqlalchemy.schema.CreateIndex(index, if_not_exists=True))
    database.dispose()
    config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error")
    gc.freeze()
    gc.enable()
    uvicorn.Server(config).run(sockets=[socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
