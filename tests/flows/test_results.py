"""A run has one result, which is true, starts with the verdict, and is its last log line."""

import shutil

import pytest
from prefect import get_client, settings
from prefect.client.schemas.filters import FlowRunFilter, LogFilter
from prefect.client.schemas.sorting import FlowRunSort, LogSort
from prefect.flow_engine import run_flow
from prefect.logging.handlers import APILogWorker
from prefect.states import Scheduled

from hloflow.flows import Options, batch, conversion, convert, validate
from hloflow.flows.cluster.workers import Workers
from hloflow.spec.errors import InputError, IntegrityError
from hloflow.storage.bundle.ledger import failure_folder
from hloflow.storage.fs import files
from hloflow.tasks.operations import markdown
from tests.pipeline import convert_directly

pytestmark = pytest.mark.xdist_group("flows")


@pytest.fixture
def api(server):
    watched = settings.temporary_settings({settings.PREFECT_LOGGING_TO_API_ENABLED: True})
    with watched, get_client(sync_client=True) as client:
        yield client


def last_runs(api, count=1):
    return api.read_flow_runs(sort=FlowRunSort.START_TIME_DESC, limit=count)


def result_of(api, run):
    APILogWorker.drain_all()
    its = {"any_": [run.id]}
    shown = api.read_artifacts(flow_run_filter=FlowRunFilter(id=its))
    (result,) = [each for each in shown if each.key == "result"]
    (last,) = api.read_logs(LogFilter(flow_run_id=its), limit=1, sort=LogSort.TIMESTAMP_DESC)
    assert markdown.text(last.message).startswith(result.description)
    return last.message


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.slow
def test_run_stopped_after_publishing_says_so_and_its_retry_has_one_result(
    api, cluster, example, tmp_path, monkeypatch
):
    release, dest = conversion.release, str(tmp_path / "b")
    monkeypatch.setattr(conversion, "release", lambda *given: interrupt(release(*given)))
    asked = {"source": str(example), "dest": dest}
    with pytest.raises(KeyboardInterrupt):
        convert(**asked, options=Options(scheduler=cluster, promote="prod"))
    (run,) = last_runs(api)
    assert result_of(api, run).startswith(f"Stopped: {dest} is published; prod points to it")

    api.set_flow_run_state(run.id, Scheduled(name="AwaitingRetry"), force=True)
    run_flow(convert, flow_run=api.read_flow_run(run.id), parameters=asked)
    assert result_of(api, run).startswith(f"Done: {dest} is up to date")


@pytest.mark.slow
def test_stopped_batch_blames_no_job(api, cluster, example, tmp_path, monkeypatch):
    submit = Workers.submit

    def halting(workers, *given):
        pending = submit(workers, *given)
        workers.halt()  # As the batch does when it is cancelled.
        return pending

    monkeypatch.setattr(Workers, "submit", halting)
    (tmp_path / "jobs.toml").write_text(f"[[job]]\nsource = '{example}'\ndest = 'b'")
    batch(str(tmp_path / "jobs.toml"), Options(scheduler=cluster), return_state=True)
    child, parent = last_runs(api, 2)
    assert child.state.is_cancelled()
    assert result_of(api, child) == f"Stopped: nothing was published at {tmp_path}/b"
    assert result_of(api, parent).startswith("Stopped")
    assert not files.stat(failure_folder(f"{tmp_path}/b") + ".json")


@pytest.mark.slow
def test_validation_of_a_glob_names_the_damaged_bundles(api, cluster, example, tmp_path):
    convert_directly(example, tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    next((tmp_path / "a" / "programs").iterdir()).write_bytes(b"damaged")
    with pytest.raises(IntegrityError):
        validate(str(tmp_path / "*"), scheduler=cluster)
    said = result_of(api, *last_runs(api))
    assert said.startswith(f"Failed: 1 of 2 bundles didn't pass: {tmp_path}/a;")


def test_run_that_is_refused_at_once_has_a_result_and_enter_is_no_part_of_a_path(api, tmp_path):
    with pytest.raises(InputError):
        convert(f"{tmp_path}/absent.mlir\n", f"{tmp_path}/b\r\n")
    said = result_of(api, *last_runs(api))
    assert said.startswith("Failed: ") and said.endswith(f"nothing was published at {tmp_path}/b")
    with pytest.raises(InputError, match="line break"):
        files.destination("out/a\nb")
