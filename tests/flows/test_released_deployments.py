"""Deployments that users' servers still hold from version 0.2.0.

The fixture is what that version's `deployments()` made of a job file with both kinds of schedule.
Never make it again.
"""

import json
import shutil

import pytest
from prefect import get_client
from prefect.flow_engine import run_flow
from prefect.flows import load_flow_from_entrypoint

from hloflow.storage.bundle.reader import Bundle
from tests.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flows")]


def test_each_still_runs_with_its_stored_parameters(cluster, example, tmp_path):
    shutil.copy(example, tmp_path)
    (tmp_path / "jobs.toml").write_text('[[job]]\nsource = "mlp.mlir"\ndest = "bundles/mlp"')
    stored = (ROOT / "tests/fixtures/deployments-0.2.0.json").read_text()
    form = {"source": str(example), "dest": str(tmp_path / "bundles/by-form")}
    results = {}
    with get_client(sync_client=True) as api:
        for each in json.loads(stored.replace("FOLDER", str(tmp_path))):
            name, [asked] = each.pop("flow"), each.pop("schedule_parameters") or [form]
            deployment = api.create_deployment(api.create_flow_from_name(name), **each)
            run = api.create_flow_run_from_deployment(deployment, parameters=asked)
            flow = load_flow_from_entrypoint(api.read_deployment(deployment).entrypoint)
            results[name] = run_flow(flow, flow_run=run, parameters=run.parameters)
            assert api.read_flow_run(run.id).state.is_completed()
            api.delete_deployment(deployment)
    for made in ("by-form", "mlp"):
        assert Bundle.open(tmp_path / "bundles" / made).manifest.validation.status == "passed"
    assert [report.status for report in results["validate"]] == ["passed", "passed"]
