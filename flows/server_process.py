"""The process of a Prefect server that we start: how it is kept running, and whom it answers."""

from __future__ import annotations

import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from hloflow.tasks.process.child import VERBOSE_VARIABLE

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

PASSWORD_VARIABLE = "PREFECT_SERVER_API_AUTH_STRING"

_LIVES = 3
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_GONE = b"HTTP/1.1 410 Gone\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


def new_password() -> str:
    """In Prefect's form, which has a user's name in front."""
    return f"hloflow:{secrets.token_urlsafe(24)}"


def origin_of(listener: socket.socket) -> str:
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


class ServerProcess:
    """Runs a module that serves on our socket, and runs it again if it is killed.

    The socket stays open meanwhile, so requests wait, and no other user can take the port.
    """

    def __init__(
        self,
        module: str,
        listener: socket.socket,
        environment: Mapping[str, str],
        folder: str | None = None,
    ) -> None:
        proxied = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
        os.environ["no_proxy"] = ",".join(filter(None, [proxied, "127.0.0.1"]))
        self.gave_up = False
        self._module, self._listener = module, listener
        self._environment, self._folder = environment, folder
        self._stopping, self._changing = False, threading.Lock()
        self._process = self._start()
        threading.Thread(target=self._keep_running, daemon=True).start()

    def stop(self, patience: float = 0) -> None:
        """Give it this many seconds to end by itself, which it does when its stdin closes."""
        with self._changing:
            self._stopping = True
        if patience:
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=patience)
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # This wakes `_turn_away`.

    def _start(self) -> subprocess.Popen[bytes]:
        output = 2 if os.environ.get(VERBOSE_VARIABLE) else subprocess.DEVNULL
        return subprocess.Popen(
            [sys.executable, "-P", "-m", self._module, str(self._listener.fileno())],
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
        """Prefect's clients would try a closed port for minutes. This answer they take as final."""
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


def for_own_pages(app: ASGIApp, origins: Collection[str] = ()) -> ASGIApp:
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

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or is_ours(Headers(scope=scope)):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            why = "To allow this address, list it in PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS."
            await PlainTextResponse(why, HTTPStatus.FORBIDDEN)(scope, receive, send)

    return guarded
