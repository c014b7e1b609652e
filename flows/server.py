"""The Prefect server of a run: the configured one, or one of ours on loopback.

Prefect's own temporary server would be started again by every Dask worker, let anyone in, write to
the user's database, and outlive a killed driver. Ours has a password, and ends with its parent.
"""

from __future__ import annotations

import atexit
import functools
import os
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import certifi
import httpx

from hloflow.flows.server_process import ServerProcess
from hloflow.spec.errors import InputError
from hloflow.storage.fs.secret_file import secret_file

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
    certificate: str | None = None
    """A file of one certificate. Prefect's clients load all of certifi's even for plain HTTP."""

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
            try:  # The health endpoint needs no password.
                client.read_flows(limit=1)
            except httpx.HTTPStatusError as refusal:
                raise InputError(
                    f"the Prefect server at {self.url} answers HTTP {refusal.response.status_code}",
                    "Check the URL, and set PREFECT_API_AUTH_STRING or PREFECT_API_KEY.",
                ) from None

    @contextmanager
    def in_use(self, *, watched: bool = False, local: bool = False) -> Iterator[None]:
        """Point Prefect at a server of ours. One that isn't `watched` is sent no logs.

        Workers that are `local` see our temporary files.
        """
        from prefect import settings

        changes: dict[Any, Any] = {
            settings.PREFECT_API_URL: self.url,
            settings.PREFECT_API_AUTH_STRING: self.password,
            **({} if watched else {settings.PREFECT_LOGGING_TO_API_ENABLED: False}),
            **({settings.PREFECT_API_SSL_CERT_FILE: self.certificate} if local else {}),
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
def prefect_server(ui_port: int | None = None, *, local: bool = False) -> Iterator[Server]:
    """The configured server, or else ours, which may still be starting."""
    with ExitStack() as running:
        # Only Prefect knows all the places for a setting, and ours can start while it is imported.
        likely = ui_port is None and "PREFECT_API_URL" not in os.environ
        server = running.enter_context(_temporary()) if likely else None
        if configured := configured_server():
            running.close()
            yield configured
            return
        if not server:
            server = running.enter_context(_temporary() if ui_port is None else _with_ui(ui_port))
        with server.in_use(watched=ui_port is not None, local=local):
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
    return running.enter_context(_temporary())


@contextmanager
def _temporary() -> Iterator[Server]:
    """It has a folder of its own, and none of the user's settings."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
    with tempfile.TemporaryDirectory(prefix="hloflow-prefect-", ignore_cleanup_errors=True) as home:
        environment = {
            **inherited,
            "PREFECT_HOME": home,
            "PREFECT_UI_ENABLED": "false",
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
            "PREFECT_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
            "PREFECT_API_DATABASE_MIGRATE_ON_START": "false",
            "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",  # It has no automations.
            "DO_NOT_TRACK": "1",
        }
        with _started(0, environment, None, home) as server:
            first, end, _ = certifi.contents().partition("-----END CERTIFICATE-----\n")
            with open(f"{home}/certificate.pem", "w") as file:
                file.write(first + end)
            yield replace(server, certificate=file.name)


@contextmanager
def _with_ui(port: int) -> Iterator[Server]:
    """It has a scheduler too, keeps its history in `PREFECT_HOME`, and takes Prefect's settings."""
    from prefect.settings import get_current_settings

    usual = {
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "20",
    }
    secret, home = get_current_settings().server.api.auth_string, str(get_current_settings().home)
    chosen = secret.get_secret_value() if secret else None
    with _started(port, {**usual, **os.environ}, chosen) as server:
        os.environ["PREFECT_API_AUTH_STRING"] = server.password or ""  # For the runs' processes.
        if chosen:
            yield server
            return
        with secret_file(
            home, urlsplit(server.url).port or 0, "password", server.password or ""
        ) as path:
            yield replace(server, password_file=path)


@contextmanager
def _started(
    port: int, environment: Mapping[str, str], password: str | None, folder: str | None = None
) -> Iterator[Server]:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(
            f"can't listen on 127.0.0.1:{port}: {os.strerror(error.errno or 0)}",
            "Choose another --port, or set PREFECT_API_URL to use a server that is running.",
        ) from None
    origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    password = password or f"hloflow:{secrets.token_urlsafe(24)}"  # Prefect wants a user's name.
    environment = {
        # Prefect's default lets any web page that the user has open read its answers.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": origin,
        **environment,
        "PREFECT_SERVER_API_AUTH_STRING": password,
    }
    with listener, closing(ServerProcess(listener, environment, folder)) as process:
        yield Server(f"{origin}/api", process, password)
