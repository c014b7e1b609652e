"""Servers as separate processes, on loopback or in network namespaces of the test's own."""

import contextlib
import os
import shutil
import socket
import ssl
import subprocess
import sys
import time
import uuid
from pathlib import Path

import httpx
import psutil
import pytest

BIN = Path(sys.executable).parent
PATIENCE = 900


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def tool(name, *folders):
    path = os.pathsep.join(map(str, [BIN, os.environ["PATH"], *folders]))
    return shutil.which(name, path=path) or pytest.skip(f"needs {name} on PATH")


class Stack(contextlib.ExitStack):
    """Ends all that it started, with their descendants."""

    def __init__(self, folder, **environment):
        super().__init__()
        self.folder, self.services = folder, {}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
        self.environment = inherited | {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PREFECT_HOME": str(folder / "prefect"),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
            "DASK_TEMPORARY_DIRECTORY": str(folder),
            **environment,
        }

    def start(self, name, *words, **environment):
        with (self.folder / f"{name}.log").open("w") as log:
            self.services[name] = process = subprocess.Popen(
                list(map(str, words)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.environment | environment,
                cwd=self.folder,
            )
        self.callback(end, process)
        return process

    def run(self, *words, check=True, **environment):
        done = subprocess.run(
            list(map(str, words)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=self.environment | environment,
            cwd=self.folder,
            timeout=PATIENCE,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def until(self, condition, pause=0.5):
        deadline = time.monotonic() + PATIENCE
        while True:
            with contextlib.suppress(httpx.TransportError):
                if found := condition():
                    return found
            for name, process in self.services.items():
                assert process.poll() is None, f"{name} ended:\n{self.log(name)[-4000:]}"
            assert time.monotonic() < deadline, f"timed out; the logs are in {self.folder}"
            time.sleep(pause)

    def namespace(self):
        """A host with only a loopback device: its name, and the words that run a command on it."""
        name, ip = f"hloflow-{uuid.uuid4().hex[:8]}", tool("ip", "/usr/sbin")
        if subprocess.run([ip, "netns", "add", name], capture_output=True).returncode:
            pytest.skip("making network namespaces needs root")
        self.callback(subprocess.run, [ip, "netns", "delete", name])
        self.run(ip, "-n", name, "link", "set", "lo", "up")
        return name, [ip, "netns", "exec", name]


def end(process):
    family = []
    with contextlib.suppress(psutil.Error):
        family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    process.wait()


def tls_settings(folder):
    """Dask's settings for mutual TLS, with a new key."""
    key, certificate = str(folder / "key.pem"), str(folder / "cert.pem")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=tests"
    words = [tool("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(words, check=True, capture_output=True)
    settings = {"REQUIRE_ENCRYPTION": "True", "TLS__CA_FILE": certificate}
    for role in ("CLIENT", "SCHEDULER", "WORKER"):
        settings |= {f"TLS__{role}__CERT": certificate, f"TLS__{role}__KEY": key}
    return {f"DASK_DISTRIBUTED__COMM__{name}": value for name, value in settings.items()}


def listening(processes):
    """The ports that these processes listen on."""
    ports = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            ports |= {c.laddr.port for c in process.net_connections() if c.status == "LISTEN"}
    return ports


def turns_away_strangers(port):
    """Whether a port of ours refuses a client with no credential, be it TLS or HTTP."""
    with contextlib.suppress(httpx.TransportError):
        asked = httpx.post(f"http://127.0.0.1:{port}/api/flows/count", trust_env=False, timeout=120)
        return asked.status_code in (401, 403)
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection(("127.0.0.1", port), timeout=120) as plain:
        try:
            with anonymous.wrap_socket(plain) as secure:
                return not secure.recv(1)  # Dask greets whoever it has let in.
        except ssl.SSLError as error:
            return error.reason == "TLSV13_ALERT_CERTIFICATE_REQUIRED"
        except ConnectionError:
            return True


class Api:
    """Prefect's REST API, as its UI uses it."""

    def __init__(self, url, auth=None):
        self.url = url
        self.http = httpx.Client(base_url=url, auth=auth, timeout=120, trust_env=False)

    def request(self, method, path, body=None):
        """SQLite answers 503 while it is locked, and Prefect's own client tries again too."""
        for _ in range(60):
            if (response := self.http.request(method, path, json=body)).status_code != 503:
                break
            time.sleep(1)
        return response

    def get(self, path):
        return self.request("GET", path).raise_for_status().json()

    def post(self, path, **body):
        return self.request("POST", path, body).raise_for_status().json()

    def deployment(self, name):
        return self.get(f"/deployments/name/{name}")

    def start(self, name, **parameters):
        path = f"/deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.post(path, parameters=parameters)["id"]

    def ended(self, run):
        state = self.get(f"/flow_runs/{run}")["state"]
        return state if state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") else None

    def of_run(self, kind, run):
        return self.post(f"/{kind}/filter", flow_runs={"id": {"any_": [run]}})

    def logs(self, run):
        found = self.post("/logs/filter", logs={"flow_run_id": {"any_": [run]}})
        return "\n".join(entry["message"] for entry in found)
