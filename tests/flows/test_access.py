"""Who gets into the services that a job starts."""

import dask
import distributed
import httpx
import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from hloflow.flows.cluster import start as clusters
from hloflow.spec.options import Options
from tests.stack import Api, listening, turns_away_strangers

pytestmark = pytest.mark.xdist_group("flows")


@pytest.fixture
def api(server):
    return Api(server["PREFECT_API_URL"], tuple(server["PREFECT_API_AUTH_STRING"].split(":")))


def test_every_port_of_a_local_job_turns_away_a_client_with_no_credential(client, server):
    ports = [
        httpx.URL(server["PREFECT_API_URL"]).port,
        client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.port),
        client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.http_server.port),
        *client.run(lambda dask_worker: dask_worker.port, nanny=True).values(),
        *listening(map(psutil.Process, client.run(lambda: psutil.Process().pid).values())),
    ]
    assert len(set(ports)) == 9
    assert [port for port in ports if not turns_away_strangers(port)] == []


def test_password_is_on_no_command_line(api, server):
    assert api.post("/flows/count") >= 0
    lines = [each.cmdline() for each in psutil.Process().children() if each.status() != "zombie"]
    assert server["PREFECT_API_AUTH_STRING"].partition(":")[2] not in str(lines)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "rebound.test", "Origin": "http://rebound.test"},
        {"Host": "rebound.test"},
    ],
)
def test_other_web_page_is_refused_even_with_the_password(headers, api):
    for method in ("POST", "OPTIONS"):
        refused = api.http.request(method, "/flows/count", headers=headers)
        assert refused.status_code == 403 and "access-control-allow-origin" not in refused.headers


def test_own_page_is_answered_through_a_forwarded_port(api):
    forwarded = {"Host": "localhost:9999", "Origin": "http://localhost:9999"}
    assert api.http.post("/flows/count", headers=forwarded).is_success


def test_websocket_needs_the_password_and_our_own_origin(server):
    url = f"{server['PREFECT_API_URL'].replace('http', 'ws')}/events/in"
    with connect(url, subprotocols=["prefect"], proxy=None) as stranger:
        stranger.send('{"type": "auth", "token": null}')
        with pytest.raises(ConnectionClosed):
            stranger.recv()
    with pytest.raises(InvalidStatus, match="403"):
        connect(url, subprotocols=["prefect"], origin="http://other.test", proxy=None)


@pytest.mark.slow
def test_dashboard_opens_only_by_its_link():
    pytest.importorskip("bokeh")
    from hloflow.flows.dashboard import link

    with (
        clusters.scheduler(Options(workers=1), dashboard=True) as address,
        distributed.Client(*clusters.how_to_connect(address).values()) as client,
        httpx.Client(trust_env=False, follow_redirects=True, timeout=120) as browser,
    ):
        bare = client.dashboard_link
        assert browser.get(bare).status_code == browser.get(f"{bare}?key=é").status_code == 403
        assert "Bokeh" in browser.get(link(client)).raise_for_status().text
        assert browser.get(bare).is_success
        assert browser.get(bare, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403


@pytest.mark.parametrize("given", ["tls://head:8786", "tcp://head:8786", "head:8786"])
def test_scheduler_is_reached_over_tls_where_dask_is_set_to_require_it(given):
    with (
        dask.config.set({"distributed.comm.require-encryption": True}),
        clusters.scheduler(Options(scheduler=given)) as address,
    ):
        assert address == "tls://head:8786"
