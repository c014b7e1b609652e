"""A Hugging Face hub on loopback, which serves one folder as one model."""

from __future__ import annotations

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

NAME = "acme/tiny"
COMMIT = "c0ffee" + "0" * 34
URL = f"hf://{NAME}@{COMMIT}"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.commit = COMMIT
        """What `main` and `v1` point to."""
        self.refusals: list[int] = []
        """The statuses that the next requests get. A 429 says to wait 100 seconds."""
        self.requests: list[str] = []
        self.waits: list[float] = []
        """The seconds for which this process meant to wait between requests."""
        self.link: str | None = None
        """If set, files are served by `cdn`, from links that are signed with this."""
        self.cdn: ThreadingHTTPServer
        self.token: str | None = None
        """If set, the model is gated, and this opens it."""
        self.faults: list[str] = []
        """What goes wrong with the next downloads: `503`, `cut` or `no ranges`."""
        self.sent: dict[str, int] = {}
        """The bytes served of each file."""


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def log_message(self, *_: object) -> None:
        pass

    def reply(self, status: int, body: bytes = b"", cut: bool = False, **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content_Length": str(len(body)), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def do_GET(self) -> None:
        path, hub = self.path.partition("?")[0].removeprefix("/api/models"), self.server
        hub.requests.append(f"{self.command} {path}")
        if hub.refusals:
            status = hub.refusals.pop(0)
            return self.reply(status, **({"Retry_After": "100"} if status == 429 else {}))
        if not path.startswith(f"/{NAME}/"):
            return self.reply(404, X_Error_Code="RepoNotFound")
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(403, X_Error_Code="GatedRepo")
        verb, revision, *name = path.removeprefix(f"/{NAME}/").split("/", 2)
        if revision not in ("main", "v1", COMMIT, hub.commit):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if verb == "revision":
            return self.reply(200, json.dumps({"id": NAME, "sha": hub.commit}).encode())
        if verb == "tree":
            found = (file for file in hub.folder.rglob("*") if file.is_file())
            sizes = {str(file.relative_to(hub.folder)): file.stat().st_size for file in found}
            tree = [{"type": "file", "path": p, "size": n, "oid": COMMIT} for p, n in sizes.items()]
            return self.reply(200, json.dumps(tree).encode())
        if hub.link:
            link = f"http://127.0.0.2:{hub.cdn.server_port}/{name[0]}?{hub.link}"
            return self.reply(302, Location=link, X_Repo_Commit=hub.commit)
        return self.send_file(hub, name[0])

    do_HEAD = do_GET

    def send_file(self, hub: Hub, name: str) -> None:
        fault = hub.faults.pop(0) if hub.faults and self.command == "GET" else None
        if fault == "503":
            return self.reply(503)
        body, status = (hub.folder / name).read_bytes(), 200
        tag = hashlib.sha256(body).hexdigest()
        if self.headers["Range"] and fault != "no ranges":
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            body, status = body[int(first) : int(last or len(body)) + 1], 206
        if self.command == "GET":
            hub.sent[name] = hub.sent.get(name, 0) + len(body)
        return self.reply(status, body, fault == "cut", ETag=tag, X_Repo_Commit=hub.commit)


class _CdnHandler(_Handler):
    def do_GET(self) -> None:
        hub, (name, _, signature) = self.server.hub, self.path[1:].partition("?")
        if signature != hub.link or self.headers["Authorization"]:
            return self.reply(403)
        return self.send_file(hub, name)


@contextmanager
def serving(folder: Path, cache: Path) -> Iterator[Hub]:
    """Serve `folder` as `NAME`, with the environment naming this hub and an empty cache."""
    with (
        Hub(folder) as hub,
        ThreadingHTTPServer(("127.0.0.2", 0), _CdnHandler) as hub.cdn,
        pytest.MonkeyPatch.context() as patch,
    ):
        hub.cdn.hub = hub
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        patch.setenv("HF_HUB_CACHE", str(cache))
        patch.setenv("HF_TOKEN", "hf_for_tests")
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        patch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=hub.waits.append))
        for server in (hub, hub.cdn):
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            hub.cdn.shutdown()
