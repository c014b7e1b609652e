"""A Prefect server with its UI and scheduler, on loopback, for `serve` when none is configured.

It keeps its history in `PREFECT_HOME`, honours Prefect's settings, and ends when its parent does.
"""

from __future__ import annotations

import os
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from prefect.settings import get_current_settings

from hloflow.flows.server import Server
from hloflow.flows.server_process import (
    PASSWORD_VARIABLE,
    ServerProcess,
    for_own_pages,
    new_password,
    origin_of,
)
from hloflow.spec.errors import InputError
from hloflow.storage.fs import files
from hloflow.storage.fs.ownership import Owned

_STOP_SECONDS = 10


@contextmanager
def ui_server(port: int) -> Iterator[Server]:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(
            f"can't listen on 127.0.0.1:{port}: {os.strerror(error.errno or 0)}",
            "Choose another --port, or set PREFECT_API_URL to use a server that is running.",
        ) from None
    origin, chosen = origin_of(listener), get_current_settings().server.api.auth_string
    usual = {
        # Prefect's default lets any web page that the user has open read its answers.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": origin,
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "20",
    }
    with listener, ExitStack() as running:
        path = None
        if not (password := chosen and chosen.get_secret_value()):
            password = new_password()
            path = running.enter_context(_written_down(password, listener.getsockname()[1]))
        environment = {**usual, **os.environ, PASSWORD_VARIABLE: password}
        process = ServerProcess(__name__, listener, environment)
        running.callback(process.stop, _STOP_SECONDS)
        yield Server(f"{origin}/api", process, password, path)


@contextmanager
def _written_down(password: str, port: int) -> Iterator[str]:
    """A file that only the user can read, since what a service prints often goes to a log."""
    home = str(get_current_settings().home)
    name = f"hloflow-{socket.gethostname()}-{port}.password"  # Login nodes share their homes.
    with files.explained("write the password in", home):
        os.makedirs(home, 0o700, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=home)
        with open(descriptor, "w") as file:
            print(password, file=file)
        os.replace(draft, f"{home}/{name}")
    try:
        yield f"{home}/{name}"
    finally:
        Owned.listed(home, [name]).remove(name)


def _serve(descriptor: int) -> None:
    import uvicorn
    from prefect.server.api.server import create_app

    origins = get_current_settings().server.api.cors_allowed_origins.split(",")
    app = for_own_pages(create_app(final=True), origins)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=3))

    def exit_with_parent() -> None:
        os.read(0, 1)
        server.should_exit = True

    threading.Thread(target=exit_with_parent, daemon=True).start()
    server.run(sockets=[socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
