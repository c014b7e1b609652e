"""A remote folder over HTTP on loopback, for a library that can't be handed our files.

tensorstore has clients of its own for S3 and GCS, which ignore the storage settings and ask
metadata addresses for credentials, and none for Azure. Through this it uses our storage layer.
"""

from __future__ import annotations

import os
import re
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from hloflow.spec import digests
from hloflow.spec.errors import HloflowError
from hloflow.storage.fs import files

_HOST = "127.0.0.1"


class _Relay(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder: str) -> None:
        super().__init__((_HOST, 0), _Handler)
        self.folder = folder
        self.secret = secrets.token_hex(16)
        """Starts every path, since the machine's other users can reach loopback too."""
        self.failure: HloflowError | None = None


class _Handler(BaseHTTPRequestHandler):
    server: _Relay

    def log_message(self, format: str, *args: object) -> None:
        pass

    def do_GET(self) -> None:
        secret, _, path = unquote(self.path).removeprefix("/").partition("/")
        known = secrets.compare_digest(secret.encode(), self.server.secret.encode())
        with suppress(OSError):  # The library may no longer want it.
            if not known or ".." in path.split("/") or self.server.failure:
                self.send_error(403)
                return
            try:
                self._send(files.join(self.server.folder, path))
            except HloflowError as error:  # The connection closes, and a second try is refused.
                self.server.failure = error

    do_HEAD = do_GET

    def _send(self, url: str) -> None:
        if (file := files.stat(url)) is None:
            self.send_error(404)
            return
        span = range(file.size)
        if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or ""):
            first, last = asked.groups()
            span = span[int(first) : int(last or file.size) + 1] if first else span[-int(last) :]
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {span.start}-{span.stop - 1}/{file.size}")
        self.send_header("Content-Length", str(len(span)))
        self.send_header("ETag", f'"{digests.digest_of(file.version)}"')
        self.end_headers()
        if self.command == "GET":
            for chunk in files.read_chunks(url, span.start, len(span)):
                self.wfile.write(chunk)


@contextmanager
def relayed(folder: str) -> Iterator[str]:
    """The folder's address for the block's time. If storage failed, that is the block's error."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if exempt != "*" and _HOST not in exempt.split(","):
        os.environ["no_proxy"] = f"{exempt},{_HOST}".lstrip(",")
    with _Relay(folder) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://{_HOST}:{relay.server_port}/{relay.secret}"
        except Exception:
            if relay.failure:
                raise relay.failure from None
            raise
        finally:
            relay.shutdown()
