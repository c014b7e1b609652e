"""GCS and Azure through their real SDKs: against emulators, and against scripted faults."""

import asyncio
import base64
import contextlib
import json
import os
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from hloflow.runtime import load
from hloflow.spec.errors import StorageError, TransientStorageError
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.checkpoints.table import open_checkpoint
from hloflow.storage.fs import files, objects
from tests.pipeline import convert_directly, tree
from tests.stack import tool
from tests.storage.checkpoints.orbax_files import HALF_ZEROS, saved

KEY = base64.b64encode(b"not a secret").decode()
SDKS = {"gs": "gcsfs", "az": "adlfs"}


@pytest.fixture(autouse=True)
def no_other_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NO_GCE_CHECK", "true")


def point_at(port, monkeypatch):
    address = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", address)
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING",
        f"AccountName=tests;AccountKey={KEY};BlobEndpoint={address}/tests;",
    )


@pytest.fixture(params=SDKS)
def emulator(request, tmp_path, monkeypatch):
    """The URL of an empty bucket."""
    sdk = pytest.importorskip(SDKS[request.param])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    if request.param == "az":
        words = [tool("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", port]
        words += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    else:
        words = [tool("gcp-storage-emulator"), "start", "--host", "127.0.0.1", "--port", port]
        words += ["--in-memory", "--default-bucket", "bucket"]
    point_at(port, monkeypatch)
    monkeypatch.setenv("AZURITE_ACCOUNTS", f"tests:{KEY}")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, cwd=tmp_path, **quiet) as process:
        try:
            for _ in range(1200):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            if request.param == "az":
                sdk.AzureBlobFileSystem(skip_instance_cache=True).mkdir("bucket")
            yield f"{request.param}://bucket"
        finally:
            process.kill()


@pytest.mark.slow
def test_source_checkpoint_cache_and_dest_in_an_emulator(emulator, example, tmp_path, monkeypatch):
    big = np.random.default_rng(0).bytes(11 << 20)
    monkeypatch.setattr(objects, "PART_BYTES", 5 << 20)
    with files.create(f"{emulator}/big") as writer:
        for start in range(0, len(big), 3 << 20):
            writer.write(memoryview(big)[start : start + (3 << 20)])
    assert files.read_bytes(f"{emulator}/big") == big
    assert files.read_bytes(f"{emulator}/big", 7_000_000, 100) == big[7_000_000:][:100]

    for name, data in tree(saved(tmp_path / "orbax", database=True)).items():
        files.write_bytes(f"{emulator}/orbax/{name}", data)
    np.testing.assert_array_equal(open_checkpoint(f"{emulator}/orbax")["a b.w"].read(), HALF_ZEROS)

    convert_directly(example, tmp_path / "local")
    monkeypatch.setenv("HLOFLOW_CACHE_DIR", f"{emulator}/cache")
    source, dest = f"{emulator}/in/model.mlir", f"{emulator}/out"
    files.write_bytes(source, example.read_bytes())
    convert_directly(source, dest, store="zarr")
    assert convert_directly(source, dest, overwrite=True).validation.status == "passed"
    assert convert_directly(source, dest).up_to_date
    Bundle.open(dest).verify()
    assert files.list_files(dest).keys() == tree(tmp_path / "local").keys()
    x = np.ones((2, 16), "float32")
    np.testing.assert_array_equal(
        *(load(url)(arg0=x)["out0"] for url in (dest, tmp_path / "local"))
    )


class Scripted(BaseHTTPRequestHandler):
    """Answers with `server.script(method)`: a status, headers and a body."""

    def log_message(self, *_):
        pass

    def answer(self):
        if self.headers["Expect"]:  # S3's client sends no body until it hears this.
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, headers, body = self.server.script(self.command)
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


@pytest.fixture
def scripted(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(server.server_port, monkeypatch)
        yield server
        server.shutdown()


def refusal(scheme, status):
    if scheme == "gs":
        error = {"code": status, "message": "Please try again." if status == 503 else "Denied."}
        return status, {}, json.dumps({"error": error}).encode()
    code = "ServerBusy" if status == 503 else "AuthorizationFailure"
    body = f"<Error><Code>{code}</Code><Message>No.</Message></Error>"
    return status, {"x-ms-error-code": code, "Content-Type": "application/xml"}, body.encode()


@pytest.mark.parametrize("size", [10, 6 << 20], ids=["whole", "in parts"])
@pytest.mark.parametrize("scheme", SDKS)
def test_busy_store_is_tried_again_and_a_refusal_is_not(
    scheme, size, scripted, monkeypatch, caplog
):
    pytest.importorskip(SDKS[scheme])

    sleep, asked = asyncio.sleep, []
    monkeypatch.setattr(asyncio, "sleep", lambda _: sleep(0))
    monkeypatch.setattr(objects, "PART_BYTES", 5 << 20)
    for status, kind in ((503, TransientStorageError), (403, StorageError)):
        asked.clear()
        scripted.script = lambda method, status=status: (
            asked.append(method) or refusal(scheme, status)
        )
        # No word in a message, such as this name, decides what kind of failure it is.
        url = f"{scheme}://bucket/throttled-slowdown"
        for request in (files.stat, files.list_files, lambda u: files.write_bytes(u, bytes(size))):
            with pytest.raises(StorageError) as failure:
                request(url)
            assert failure.type is kind
        assert (len(asked) >= 12) == (status == 503)
    assert not any(record.exc_info for record in caplog.records)


@pytest.mark.parametrize("end", ["success", "failed"])
def test_azure_move_keeps_the_source_until_its_copy_has_succeeded(end, scripted):
    pytest.importorskip("adlfs")
    states, deleted_at = ["pending"] * 3 + [end], []

    def script(method):
        if method == "DELETE":
            deleted_at.append(states[0])
            return 202, {}, b""
        if method == "HEAD" and len(states) > 1:
            states.pop(0)
        headers = {
            "x-ms-copy-status": states[0],
            "x-ms-copy-id": "1",
            "x-ms-blob-type": "BlockBlob",
        }
        return 202 if method == "PUT" else 200, headers, b""

    scripted.script = script
    with (
        pytest.raises(StorageError, match="ended as")
        if end == "failed"
        else contextlib.nullcontext()
    ):
        files.move("az://bucket/a", "az://bucket/b")
    assert deleted_at == (["success"] if end == "success" else [])


def test_azure_takes_service_principals_and_workload_identity_but_no_metadata(
    monkeypatch, tmp_path
):
    adlfs = pytest.importorskip("adlfs")
    (tmp_path / "token").write_text("")
    settings = {"TENANT_ID": "t", "CLIENT_ID": "c", "CLIENT_SECRET": "s"}
    settings |= {"STORAGE_ACCOUNT_NAME": "tests", "FEDERATED_TOKEN_FILE": str(tmp_path / "token")}
    for name, value in settings.items():
        monkeypatch.setenv(f"AZURE_{name}", value)
    chain = []

    def info(filesystem, _):  # In place of the request, which would go to Azure.
        chain.extend(type(each).__name__ for each in filesystem.credential.credentials)
        return {"type": "directory"}

    monkeypatch.setattr(adlfs.AzureBlobFileSystem, "_info", None)
    monkeypatch.setattr(adlfs.AzureBlobFileSystem, "info", info)
    monkeypatch.setattr(adlfs.AzureBlobFileSystem, "mirror_sync_methods", False)
    files.stat("az://bucket/a")
    assert {"EnvironmentCredential", "WorkloadIdentityCredential"} <= set(chain)
    assert "ManagedIdentityCredential" not in chain


def test_s3_conflict_of_conditional_writes_is_tried_again(scripted, monkeypatch):
    conflict = 409, {}, b"<Error><Code>ConditionalRequestConflict</Code></Error>"
    answers = [conflict, conflict, (200, {}, b"")]
    scripted.script = lambda method: answers.pop(0) if method == "PUT" else (404, {}, b"")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{scripted.server_port}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "tests")
    monkeypatch.setattr("random.uniform", lambda *_: 0)
    files.write_if_absent("s3://bucket/1.json", b"{}")
    assert not answers
