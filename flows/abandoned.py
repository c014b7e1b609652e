"""Ending the runs whose process is gone. Prefect leaves them Running, with their deployment's slot.

A run that `serve` starts ends with `serve`, and records its host. So a run of this host is gone if
no process here belongs to it. A run of another host is gone once its heartbeats have stopped.
"""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

import psutil
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, GlobalConcurrencyLimitUpdate, LogCreate
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Cancelled, Crashed

from hloflow.tasks.operations import markdown

SERVICE_VARIABLE = "HLOFLOW_SERVICE_PID"
HEARTBEAT_SECONDS = 30

_SILENCE = timedelta(minutes=5)
_GRACE_SECONDS = 20
_UNDER_WAY = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}
_ENDED_EARLY = {"type": {"any_": ["CANCELLED", "CRASHED"]}}
_VERDICT = (
    "Stopped: the run's process ended before the run did. What it had published stays, and the "
    "next run continues from its finished work."
)


def tie_to_service(run: FlowRun) -> None:
    """In the process that `serve` started for a run: record the host, and end when `serve` does."""
    if not (service := os.environ.pop(SERVICE_VARIABLE, None)):
        return

    def end_with_service() -> None:
        while os.getppid() == int(service):
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)  # Its server may be gone too, and the client would keep trying.
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=end_with_service, daemon=True).start()
    with get_client(sync_client=True) as client:
        client.update_flow_run(run.id, infrastructure_pid=f"{socket.gethostname()}:{os.getpid()}")


def end_abandoned(deployments: Sequence[UUID], before: datetime, *, own_server: bool) -> bool:
    """End the runs that were under way `before` and are gone, and say whether there were any.

    Every run on our `own_server` is of this host.
    """
    ours = DeploymentFilter.model_validate({"id": {"any_": deployments}})
    with get_client(sync_client=True) as client:
        runs = client.read_flow_runs(deployment_filter=ours, flow_run_filter=_runs(_UNDER_WAY))
        gone = [run for run in runs if _is_gone(client, run, before, own_server)]
        for run in gone:
            if client.read_flow_run(run.id).state_id == run.state_id:  # It may have just ended.
                _end(client, run)
        parents = client.read_flow_runs(
            deployment_filter=ours,
            flow_run_filter=_runs(_ENDED_EARLY, start_time={"is_null_": False}),
            sort=FlowRunSort.START_TIME_DESC,
            limit=20,
        )
        if parents:
            children = _runs(_UNDER_WAY, parent_flow_run_id={"any_": [p.id for p in parents]})
            for child in client.read_flow_runs(flow_run_filter=children):
                _end(client, child)
    return bool(gone)


def recount_slots(deployments: Sequence[UUID]) -> None:
    """Prefect's count is wrong if a run was deleted, or if its lease was lost with the server."""
    with get_client(sync_client=True) as client:
        for deployment in deployments:
            if limit := client.read_deployment(deployment).global_concurrency_limit:
                its = _runs(_UNDER_WAY, deployment_id={"any_": [deployment]})
                taken = min(len(client.read_flow_runs(flow_run_filter=its)), limit.limit)
                if taken != limit.active_slots:
                    update = GlobalConcurrencyLimitUpdate(active_slots=taken)
                    client.update_global_concurrency_limit(limit.name, update)


def _runs(state: dict[str, Any], **more: Any) -> FlowRunFilter:
    return FlowRunFilter.model_validate({"state": state, **more})


def _is_gone(client: SyncPrefectClient, run: FlowRun, before: datetime, own_server: bool) -> bool:
    now, changed = datetime.now(UTC), run.state.timestamp if run.state else before
    host, _, pid = (run.infrastructure_pid or "").rpartition(":")
    in_sight = host == socket.gethostname() and not _is_another_users(pid) if host else own_server
    if in_sight and changed < before:
        return not _has_process(run)
    if now - changed < _SILENCE or _has_process(run):
        return False
    heard = {
        "occurred": {"since": (now - _SILENCE).isoformat(), "until": (now + _SILENCE).isoformat()},
        "resource": {"id": [f"prefect.flow-run.{run.id}"]},
    }
    found = client.request("POST", "/events/filter", json={"filter": heard, "limit": 1})
    return not found.json()["events"]


def _is_another_users(pid: str) -> bool:
    try:
        psutil.Process(int(pid)).environ()
    except (psutil.Error, ValueError) as error:
        return isinstance(error, psutil.AccessDenied)
    return False


def _has_process(run: FlowRun) -> bool:
    environments = (each.info["environ"] or {} for each in psutil.process_iter(["environ"]))
    return any(each.get("PREFECT__FLOW_RUN_ID") == str(run.id) for each in environments)


def _end(client: SyncPrefectClient, run: FlowRun) -> None:
    """With its tasks, and with a result if it had no time to give one."""
    ended = Cancelled if run.state and run.state.is_cancelling() else Crashed
    its = FlowRunFilter.model_validate({"id": {"any_": [run.id]}})
    tasks = TaskRunFilter.model_validate({"state": _UNDER_WAY})
    for task in client.read_task_runs(flow_run_filter=its, task_run_filter=tasks):
        client.set_task_run_state(task.id, ended(message=_VERDICT), force=True)
    shown = client.read_artifacts(flow_run_filter=its)
    if not any(each.key == "result" for each in shown):
        words = markdown.text(_VERDICT)
        client.create_artifact(
            ArtifactCreate(
                key="result", type="markdown", data=words, description=words, flow_run_id=run.id
            )
        )
        line = {"name": "prefect.flow_runs", "level": 40, "message": _VERDICT}
        when = {"timestamp": datetime.now(UTC), "flow_run_id": run.id}
        client.create_logs([LogCreate.model_validate(line | when)])
    client.set_flow_run_state(run.id, ended(message=_VERDICT), force=True)
