"""What the temporary server does to start sooner."""

import ssl
import tempfile

import psutil
import pytest
from prefect import get_client, settings

from hloflow.flows.server import prefect_server

pytestmark = pytest.mark.xdist_group("flows")


def test_server_that_is_configured_outside_the_environment_leaves_none_of_ours(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before, url = set(psutil.Process().children()), "http://127.0.0.1:1/api"
    with settings.temporary_settings({settings.PREFECT_API_URL: url}), prefect_server() as server:
        assert (server.url, server.process) == (url, None)
        assert set(psutil.Process().children()) <= before and not list(tmp_path.iterdir())


def test_local_job_loads_one_certificate_and_its_server_has_every_route():
    unset = settings.temporary_settings(restore_defaults=[settings.PREFECT_API_URL])
    with unset, prefect_server(local=True) as server:
        server.wait()
        file = settings.get_current_settings().api.ssl_cert_file
        assert ssl.create_default_context(cafile=file).cert_store_stats()["x509"] == 1
        with get_client(sync_client=True) as api:
            assert api.read_flow_runs() == api.read_deployments() == api.read_work_pools() == []
