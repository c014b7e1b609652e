"""`serve` is stopped in the middle of a batch, and started again."""

import contextlib
import os
import re
import signal
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest
from prefect import get_client
from prefect.states import Running

from hloflow.flows import abandoned
from hloflow.storage.bundle.ledger import failure_folder
from hloflow.storage.bundle.reader import Bundle
from tests.stack import PATIENCE, Api, Stack

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flows")]

# The factory waits for as long as the file `hold` exists.
FACTORY = """
import pathlib, time
import numpy as np

def make():
    here = pathlib.Path(__file__).parent
    (here / "reading").touch()
    while (here / "hold").exists():
        time.sleep(0.1)
    return (lambda x: x * 2), (np.ones((2, 4), "float32"),)
"""
JOBS = '[[job]]\nsource = "model.py:make"\ndest = "out/model"\nworkers = 1\n'
UNDER_WAY = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}


def serving(stack, command, name):
    process = stack.start(name, *command, "serve", "jobs.toml", "--port", 0)
    ui = stack.until(lambda: re.search(r"Serving at (\S+)", stack.log(name)))[1]
    kept = Path(stack.until(lambda: re.search(r"password in (.+)", stack.log(name)))[1])
    return process, Api(f"{ui}/api", tuple(kept.read_text().strip().split(":")))


@pytest.mark.parametrize("how", ["terminated", "killed", "rebooted"])
def test_schedule_runs_after_serve_is_restarted_in_the_middle_of_a_batch(how, command, tmp_path):
    (tmp_path / "model.py").write_text(FACTORY)
    (tmp_path / "jobs.toml").write_text(JOBS)
    (tmp_path / "hold").touch()
    with Stack(tmp_path) as stack:
        first, api = serving(stack, command, "first")
        old = api.start("batch/jobs")
        stack.until(lambda: (tmp_path / "reading").exists() or api.ended(old))
        assert not api.ended(old), api.logs(old)
        family = psutil.Process(first.pid).children(recursive=True)
        first.send_signal(signal.SIGTERM if how == "terminated" else signal.SIGKILL)
        for process in family if how == "rebooted" else ():
            with contextlib.suppress(psutil.Error):
                process.kill()
        assert first.wait(PATIENCE) == (0 if how == "terminated" else -signal.SIGKILL)
        del stack.services["first"]
        alive = psutil.wait_procs(family, timeout=60)[1]
        assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]

        (tmp_path / "hold").unlink()
        (tmp_path / "jobs.toml").write_text(f'{JOBS}[[schedule]]\ncron = "* * * * *"')
        _, api = serving(stack, command, "second")
        assert api.ended(old)["type"] == ("CANCELLED" if how == "terminated" else "CRASHED")
        left = api.post("/flow_runs/filter", flow_runs=UNDER_WAY)
        assert all(run["auto_scheduled"] for run in left)
        (result,) = [each for each in api.of_run("artifacts", old) if each["key"] == "result"]
        assert result["description"].startswith("Stopped")
        assert api.logs(old).splitlines()[-1].startswith("Stopped"), api.logs(old)
        assert not os.path.exists(failure_folder(f"{tmp_path}/out/model") + ".json")

        def scheduled():
            runs = api.post("/flow_runs/filter", sort="EXPECTED_START_TIME_ASC")
            return next((run["id"] for run in runs if run["auto_scheduled"]), None)

        new = stack.until(scheduled)
        assert stack.until(lambda: api.ended(new))["type"] == "COMPLETED", api.logs(new)
        Bundle.open(tmp_path / "out/model").verify()


def test_run_of_another_host_is_ended_only_when_its_heartbeats_have_stopped(server, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(minutes=6)

    with get_client(sync_client=True) as api:
        deployment = api.create_deployment(api.create_flow_from_name("batch"), "elsewhere")
        runs = [api.create_flow_run_from_deployment(deployment, state=Running()) for _ in "ab"]
        for run in runs:
            api.update_flow_run(run.id, infrastructure_pid="another-host:1")
        assert not abandoned.end_abandoned([deployment], datetime.now(UTC), own_server=False)

        event = {
            "id": str(runs[0].id),
            "occurred": (datetime.now(UTC) + timedelta(minutes=5)).isoformat(),
            "event": "prefect.flow-run.heartbeat",
            "resource": {"prefect.resource.id": f"prefect.flow-run.{runs[0].id}"},
        }
        api.request("POST", "/events", json=[event])
        monkeypatch.setattr(abandoned, "datetime", Later)
        deadline = time.monotonic() + 120
        while abandoned._is_gone(api, api.read_flow_run(runs[0].id), datetime.now(UTC), False):
            assert time.monotonic() < deadline  # The server stores events in batches.
            time.sleep(0.5)
        assert abandoned.end_abandoned([deployment], datetime.now(UTC), own_server=False)
        assert [api.read_flow_run(run.id).state.name for run in runs] == ["Running", "Crashed"]
