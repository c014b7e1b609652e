"""A Prefect server with a password, Dask over TLS, two workers, S3 and `serve`: all processes."""

import json
import re
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly
from tests.stack import Api, Stack, free_port, tls_settings

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flows")]

PASSWORD = "correct-horse-battery"
OPTIONS = {"seq_len": 8, "shard_size": 1}
JOBS = """
[[job]]
source = "{url}/runs/*/checkpoint-*"
dest = "{url}/out/{{name}}"
seq_len = 8
shard_size = 1

[[schedule]]
cron = "* * * * *"
timezone = "Asia/Tokyo"
"""


@pytest.fixture(scope="module")
def service(s3_server, command, tmp_path_factory):
    folder, s3 = tmp_path_factory.mktemp("service"), s3_server
    s3.new_bucket()
    s3.client.put_bucket_versioning(Bucket=s3.bucket, VersioningConfiguration={"Status": "Enabled"})
    port, dask_port = free_port(), free_port()
    api, address = (
        Api(f"http://127.0.0.1:{port}/api", ("me", PASSWORD)),
        f"tls://127.0.0.1:{dask_port}",
    )
    with Stack(folder, **s3.environment, **tls_settings(folder)) as stack:
        stack.start(
            *("prefect", "prefect", "server", "start", "--port", port, "--no-ui"),
            PREFECT_SERVER_API_AUTH_STRING=f"me:{PASSWORD}",
            PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS="10",
        )
        local = ("--host", "127.0.0.1", "--protocol", "tls", "--dashboard-address", "127.0.0.1:0")
        stack.start("scheduler", "dask", "scheduler", "--port", dask_port, *local)
        for name in ("a", "b"):
            stack.start(name, "dask", "worker", address, "--nthreads", 2, "--no-dashboard", *local)
        old = s3.upload(tiny_checkpoint(folder / "old", layers=2), "runs/a/checkpoint-1")
        new = s3.upload(tiny_checkpoint(folder / "new", layers=2, seed=1), "runs/a/checkpoint-2")
        with pytest.MonkeyPatch.context() as patch:
            for name, value in s3.environment.items():
                patch.setenv(name, value)
            convert_directly(old, f"{s3.url}/out/checkpoint-1", **OPTIONS)
        (folder / "nightly.toml").write_text(JOBS.format(url=s3.url))
        stack.until(lambda: api.get("/health"))
        stack.environment |= {
            "PREFECT_API_URL": api.url,
            "PREFECT_API_AUTH_STRING": f"me:{PASSWORD}",
        }
        stack.start("serve", *command, "serve", "nightly.toml", "--scheduler", address)
        stack.until(lambda: "Serving at" in stack.log("serve"))
        yield SimpleNamespace(stack=stack, api=api, s3=s3, address=address, new=new)


def writes(s3, bundle):
    """How often each weights file was written."""
    listed = s3.client.list_object_versions(Bucket=s3.bucket, Prefix=f"{bundle}/weights/model-")
    return Counter(version["Key"] for version in listed.get("Versions", []))


def test_schedule_converts_the_new_checkpoint_and_a_killed_worker_costs_only_its_tasks(service):
    stack, api, s3 = service.stack, service.api, service.s3
    deployment = api.deployment("batch/nightly")
    assert deployment["schedules"][0]["schedule"]["timezone"] == "Asia/Tokyo"
    stack.until(lambda: len(writes(s3, "out/checkpoint-2")) >= 5, pause=0.1)
    family = psutil.Process(stack.services["a"].pid).children()
    next(process for process in family if "spawn_main" in str(process.cmdline())).kill()
    at_the_kill = len(writes(s3, "out/checkpoint-2"))

    ours = {"deployments": {"id": {"any_": [deployment["id"]]}}}
    (run,) = api.post(
        "/flow_runs/filter", flow_runs={"state": {"type": {"any_": ["RUNNING"]}}}, **ours
    )
    api.post(f"/deployments/{deployment['id']}/pause_deployment")
    overlapping = api.start("batch/nightly")
    assert stack.until(lambda: api.ended(overlapping))["type"] == "CANCELLED"
    assert stack.until(lambda: api.ended(run["id"]))["type"] == "COMPLETED", api.logs(run["id"])
    assert run["auto_scheduled"]

    (jobs,) = [each["data"] for each in api.of_run("artifacts", run["id"]) if each["key"] == "jobs"]
    assert re.findall(r"\| (\w+) \| \S+(\d) \|", jobs) == [("converted", "2"), ("skipped", "1")]
    written = writes(s3, "out/checkpoint-2")
    # The worker had two threads.
    assert at_the_kill < len(written) and written.total() <= len(written) + 2
    assert set(writes(s3, "out/checkpoint-1").values()) == {1}
    assert json.loads(s3.contents("out/checkpoint-2")["manifest.json"])["validation"]["cases"]


def test_cancelling_stops_the_work_and_retrying_resumes_it(service):
    stack, api, s3 = service.stack, service.api, service.s3
    options = {**OPTIONS, "scheduler": service.address}
    run = api.start("convert/nightly", source=service.new, dest=f"{s3.url}/again", options=options)
    stack.until(lambda: writes(s3, "again"), pause=0.1)
    api.post(f"/flow_runs/{run}/set_state", state={"type": "CANCELLING"}, force=True)
    assert stack.until(lambda: api.ended(run))["type"] == "CANCELLED"
    stopped = s3.contents("again").keys()
    time.sleep(3)
    assert s3.contents("again").keys() == stopped and "manifest.json" not in stopped

    retry = {"type": "SCHEDULED", "name": "AwaitingRetry"}
    api.post(f"/flow_runs/{run}/set_state", state=retry, force=True)
    assert stack.until(lambda: api.ended(run))["type"] == "COMPLETED", api.logs(run)
    written = writes(s3, "again")
    assert written.total() <= len(written) + 4

    assert api.get(f"/flow_runs/{run}")["name"].startswith("convert a/checkpoint-2 to ")
    stack.until(lambda: "on the worker tls://" in api.logs(run))
    tasks, shown = api.of_run("task_runs", run), api.of_run("artifacts", run)
    assert "read a/checkpoint-2" in {task["name"] for task in tasks}
    assert {"plan", "validation", "dask-dashboard"} <= {each["key"] for each in shown}
    assert any(each["type"] == "progress" and each["data"] == 100 for each in shown)
    stored = [api.get(f"/flow_runs/{run}"), tasks, shown, api.logs(run), s3.contents("again")]
    everything = str(stored) + "".join(map(stack.log, stack.services))
    assert PASSWORD not in everything and s3.environment["AWS_SECRET_ACCESS_KEY"] not in everything


def test_failed_validation_emits_an_event_that_fires_an_automation(service, example, tmp_path):
    stack, api = service.stack, service.api
    trigger = {"type": "event", "expect": ["hloflow.validation.failed"], "posture": "Reactive"}
    action = {
        "type": "run-deployment",
        "source": "selected",
        "deployment_id": api.deployment("validate/nightly")["id"],
        "parameters": {"bundle": f"{service.s3.url}/out/*-1"},
    }
    api.post("/automations/", name="check the last good one", trigger=trigger, actions=[action])
    np.savez(tmp_path / "in.npz", arg0=np.ones((2, 16), "float32"))
    np.savez(tmp_path / "out.npz", out0=np.full((2, 16), 9, "float32"))
    files = {"inputs": str(tmp_path / "in.npz"), "expected": str(tmp_path / "out.npz")}
    options = {"scheduler": service.address, **files}
    run = api.start(
        "convert/nightly", source=str(example), dest=str(tmp_path / "b"), options=options
    )
    assert "validation failed" in stack.until(lambda: api.ended(run))["message"]
    (table,) = [
        each["data"] for each in api.of_run("artifacts", run) if each["key"] == "validation"
    ]
    assert "FAILED" in table
    theirs = {"deployments": {"id": {"any_": [action["deployment_id"]]}}}
    (fired,) = stack.until(lambda: api.post("/flow_runs/filter", **theirs))
    assert stack.until(lambda: api.ended(fired["id"]))["type"] == "COMPLETED", api.logs(fired["id"])


def test_server_refuses_a_location_with_credentials_and_so_never_stores_it(service):
    path = f"/deployments/{service.api.deployment('convert/nightly')['id']}/create_flow_run"
    parameters = {"source": "s3://key:hunter2@bucket/model", "dest": "out"}
    assert service.api.request("POST", path, {"parameters": parameters}).is_client_error
    assert "hunter2" not in str(service.api.post("/flow_runs/filter"))


@pytest.mark.parametrize("wrong", ["password", "key"])
def test_wrong_password_or_tls_key_is_one_clear_error(wrong, service, command, example, tmp_path):
    settings = tls_settings(tmp_path) if wrong == "key" else {"PREFECT_API_AUTH_STRING": "me:guess"}
    words = [*command, "convert", example, tmp_path / "b", "--scheduler", service.address]
    refused = service.stack.run(*words, check=False, **settings)
    assert refused.returncode == 2 and "Traceback" not in refused.stderr, refused.stderr
    assert ("TLS" if wrong == "key" else "PREFECT_API_AUTH_STRING") in refused.stderr
