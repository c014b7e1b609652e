"""The process of a Prefect server that we start: how it is kept running, and whom it answers."""

from __future__ import annotations

import gc
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from hloflow.tasks.base.process.child import VERBOSE_VARIABLE
from hloflow.tasks.base.process.memory import uncollected

_STOP_SECONDS = 10
_LIVES = 3
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_GONE = b"HTTP/1.1 410 Gone\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


class ServerProcess:
    """Runs this module to serve on our socket, and runs it again if it is killed.

    The socket stays open meanwhile, so requests wait, and no other user can take the port.
    """

    def __init__(
        self, listener: socket.socket, environment: Mapping[str, str], folder: str | None
    ) -> None:
        """Only a temporary server has a `folder` of its own."""
        proxied = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
        os.environ["no_proxy"] = ",".join(filter(None, [proxied, "127.0.0.1"]))
        self.gave_up = False
        self._listener, self._environment, self._folder = listener, environment, folder
        self._stopping, self._changing = False, threading.Lock()
        self._process = self._start()
        threading.Thread(target=self._keep_running, daemon=True).start()

    def close(self) -> None:
        with self._changing:
            self._stopping = True
        if not self._folder:  # It has a history to keep, and ends by itself when its stdin closes.
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=_STOP_SECONDS)
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # This wakes `_turn_away`.

    def _start(self) -> subprocess.Popen[bytes]:
        output = 2 if os.environ.get(VERBOSE_VARIABLE) else subprocess.DEVNULL
        return subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                __name__,
                str(self._listener.fileno()),
                self._folder or "",
            ],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[self._listener.fileno()],
            env=self._environment,
            cwd=self._folder,
            start_new_session=True,  # After Ctrl-C there are states to report, schedules to pause.
        )

    def _keep_running(self) -> None:
        with suppress(OSError):  # It can't be started again, as for want of memory.
            for _ in range(_LIVES - 1):
                self._process.wait()
                with self._changing:
                    if self._stopping:
                        return
                    self._process = self._start()
            self._process.wait()
        self.gave_up = not self._stopping
        self._turn_away()

    def _turn_away(self) -> None:
        """Answer with an error that isn't retried.

        Prefect's clients retry a closed port for minutes.
        """
        with suppress(OSError):
            self._listener.setblocking(True)
            while not self._stopping:
                connection, _ = self._listener.accept()
                with connection, suppress(OSError):
                    connection.settimeout(1)
                    connection.recv(1 << 16)
                    connection.sendall(_GONE)
                    while connection.recv(1 << 16):  # Unread bytes would reset the connection.
                        pass


def _for_own_pages(app: Any, origins: Collection[str]) -> Any:
    """Refuse what a browser sends for any page but the server's own, or one of these origins.

    CORS alone only hides answers, and covers neither websockets nor a name rebound to loopback.
    """
    from starlette.datastructures import Headers
    from starlette.responses import PlainTextResponse
    from starlette.websockets import WebSocketClose

    names = {*_LOOPBACK, *(urlsplit(origin).hostname for origin in origins)} - {None}

    def is_ours(headers: Headers) -> bool:
        own = f"http://{headers.get('host')}"
        return urlsplit(own).hostname in names and headers.get("origin", own) in (own, *origins)

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or is_ours(Headers(scope=scope)):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            why = "To allow this address, list it in PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS."
            await PlainTextResponse(why, HTTPStatus.FORBIDDEN)(scope, receive, send)

    return guarded


def _serve(descriptor: int, folder: str) -> None:
    def exit_with_parent() -> None:
        os.read(0, 1)
        if server and not folder:
            server.should_exit = True
            return
        with suppress(Exception):  # A parent that is killed can't delete the folder that it made.
            from hloflow.storage.fs.ownership import Owned

            if folder:
                Owned(folder, bool).clear()  # It was new, and nobody else can write there.
        os._exit(0)

    server = None
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with uncollected():
        import uvicorn
        from prefect.server.api.server import create_app
        from prefect.settings import get_current_settings

        if folder:
            _create_tables(folder)
            _put_first_what_runs_use()
        origins = get_current_settings().server.api.cors_allowed_origins.split(",")
        app = _for_own_pages(create_app(ephemeral=bool(folder), final=not folder), origins)
    gc.freeze()
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=3))
    server.run(sockets=[socket.socket(fileno=descriptor)])


def _put_first_what_runs_use() -> None:
    """FastAPI builds a router's routes when a request first gets that far down the list."""
    from prefect.server.api import admin, csrf_token, events, flow_runs, flows, server

    first = [module.router for module in (csrf_token, admin, flows, flow_runs, events)]
    routers: Any = (*first, *(router for router in server.API_ROUTERS if router not in first))
    server.API_ROUTERS = routers


def _create_tables(folder: str) -> None:
    """An empty database needs only today's tables; replaying every migration takes ten seconds."""
    import sqlalchemy
    from prefect.server.database import provide_database_interface

    database = sqlalchemy.create_engine(f"sqlite:///{folder}/prefect.db")
    with database.begin() as connection:
        connection.exec_driver_sql("PRAGMA synchronous = OFF")
        for table in provide_database_interface().Base.metadata.tables.values():
            connection.execute(sqlalchemy.schema.CreateTable(table, if_not_exists=True))
            for index in (index for index in table.indexes if index.unique):
                connection.execute(sqlalchemy.schema.CreateIndex(index, if_not_exists=True))
    database.dispose()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2])
