import os
import sys
from importlib import metadata

import distributed
import psutil
import pytest
from prefect import get_client

from hloflow.flows import Options, convert
from hloflow.flows.cluster import connection, preflight
from hloflow.flows.cluster.start import MEMORY, how_to_connect, scheduler
from hloflow.spec.errors import DoesNotFitError, InputError
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.process.memory import total_bytes
from tests.pipeline import tree
from tests.stack import listening, turns_away_strangers
from tests.tasks.steps.validate.findings import findings, read

pytestmark = pytest.mark.xdist_group("flows")


def test_worker_with_another_version_is_named_with_both(client, monkeypatch):
    preflight.require_our_versions(client)
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda n: "0.0.1" if n == "jaxlib" else real(n))
    said = rf"worker tls://.* jaxlib {real('jaxlib')} \(here 0.0.1\)"
    with pytest.raises(InputError, match=said):
        preflight.require_our_versions(client)


def test_worker_that_sees_other_files_is_named_and_nothing_is_left(client, tmp_path, monkeypatch):
    preflight.require_reach(client, [str(tmp_path)], str(tmp_path / "b"))
    # Relative paths stand in for another machine's disk, since the workers are in another folder.
    monkeypatch.chdir(tmp_path)
    os.mkdir("only-here")
    with pytest.raises(InputError, match="can't see only-here"):
        preflight.require_reach(client, ["only-here"], None)
    with pytest.raises(InputError, match="doesn't share only-here"):
        preflight.require_reach(client, [], "only-here")
    assert [path.name for path in tmp_path.rglob("*")] == ["only-here"]


def test_require_device_refuses_before_any_weight_is_written(cluster, example, tmp_path):
    options = Options(scheduler=cluster, target=["cuda:b200"], require_device=True)
    with pytest.raises(DoesNotFitError, match="no worker has a device of cuda:b200"):
        convert(str(example), str(tmp_path / "b"), options)
    assert not (tmp_path / "b").exists()


@pytest.mark.slow
def test_validation_for_a_target_goes_to_the_worker_that_advertises_it(
    client, cluster, example, tmp_path
):
    """The worker claims a device that it lacks, so the task fails there."""
    pytest.importorskip("libtpu")

    async def claim(dask_worker, count):
        await dask_worker.set_resources(**{"tpu:v5e": count})

    chosen = next(iter(client.nthreads()))
    client.run(claim, count=1, workers=[chosen])
    try:
        with pytest.raises(InputError, match="this machine has no tpu:v5e device"):
            convert(str(example), str(tmp_path / "b"), Options(scheduler=cluster, target="tpu:v5e"))
    finally:
        client.run(claim, count=0, workers=[chosen])
    ran = client.run(lambda dask_worker: [str(entry[0]) for entry in dask_worker.state.log])
    assert [name for name in ran if "validate on device" in str(ran[name])] == [chosen]
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"cluster_class": "subprocess.Popen"}, "isn't a Dask cluster class"),
        ({"cluster_class": "dask_nothing.Cluster"}, "can't import"),
        ({"cluster_class": "a.B", "cluster_arg": "cores"}, "NAME=VALUE"),
        ({"cluster_class": "a.B", "scheduler": "tcp://127.0.0.1:1"}, "Pass one"),
        ({"cluster_arg": "cores=1"}, "needs --cluster-class"),
        ({"cluster_class": "distributed.LocalCluster", "cluster_arg": "a=${UNSET_}"}, "isn't set"),
    ],
)
def test_bad_cluster_choice_is_one_clear_error(options, said):
    with pytest.raises(InputError, match=said), scheduler(Options(**options)):
        pass


def test_secrets_given_to_the_flow_are_refused_and_not_stored(server, example, tmp_path):
    secret = {"cluster_class": "a.B", "cluster_arg": ['env={"HF_TOKEN": "hunter2"}']}
    for source, options in (("s3://key:hunter2@bucket/m", {}), (str(example), secret)):
        with pytest.raises(InputError, match="holds") as refusal:
            convert(source, str(tmp_path / "b"), options)
        assert "hunter2" not in str(refusal.value)
    with get_client(sync_client=True) as api:
        stored = str(api.read_flow_runs())
    assert "hunter2" not in stored and "env=***" in stored and "s3://***@bucket/m" in stored


@pytest.mark.slow
def test_cluster_class_starts_a_cluster_for_the_run(start, server, example, tmp_path, monkeypatch):
    """dask-jobqueue's stand-in for a queue: its jobs are shell scripts on this machine."""
    pytest.importorskip("dask_jobqueue")
    monkeypatch.chdir(tmp_path)
    arguments = (
        *("cores=2", "processes=1", "memory=${JOB_MEMORY}", f"python={sys.executable}"),
        'scheduler_options={"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}',
        f"local_directory={tmp_path}",
    )
    flags = [word for argument in arguments for word in ("--cluster-arg", argument)]
    flags += ["--cluster-class", "dask_jobqueue.local.LocalCluster", "--no-validate"]
    running = start(example, tmp_path / "b", *flags, **server, JOB_MEMORY="4GiB")
    running.until((tmp_path / "b").exists)
    assert list(tmp_path.glob(".dask-jobqueue.*.key.*"))
    ports = listening([psutil.Process(running.process.pid), *running.family()])
    assert len(ports) >= 5 and [port for port in ports if not turns_away_strangers(port)] == []
    assert running.wait() == 0, running.err
    Bundle.open(tmp_path / "b").verify()
    assert not list(tmp_path.glob(".dask-jobqueue*"))


def test_job_is_not_held_to_the_memory_limit_that_an_earlier_one_left(client):
    async def leave(dask_worker, amount):
        before = dask_worker.state.total_resources.get(MEMORY, amount)
        await dask_worker.set_resources(**{MEMORY: amount})
        return before

    before = max(client.run(leave, amount=1).values())
    try:
        assert connection._largest_limit(client) == total_bytes()
    finally:
        client.run(leave, amount=before)


def test_local_cluster_leaves_later_processes_their_logs(cluster):
    assert "DASK_LOGGING__DISTRIBUTED" not in os.environ


@pytest.mark.slow
def test_restarted_worker_and_another_cluster_leave_later_processes_their_logs():
    with (
        scheduler(Options(workers=1)) as address,
        distributed.Client(*how_to_connect(address).values(), set_as_default=False) as client,
    ):
        client.restart(timeout=120)
        levels = client.run(os.getenv, "DASK_LOGGING__DISTRIBUTED")
        assert list(levels.values()) == ["critical"]
        with distributed.LocalCluster(1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
            pass
    assert "DASK_LOGGING__DISTRIBUTED" not in os.environ


@pytest.mark.slow
def test_three_workers_find_what_one_process_does(
    llama, llama_bundle, shared_cluster, cluster, client, hloflow, tmp_path, spans_of
):
    spans_of(1)
    shared_cluster.scale(3)
    try:
        client.wait_for_workers(3, timeout=120)
        with distributed.get_task_stream(client) as ran:
            done = hloflow(
                "convert", llama, tmp_path / "b", "--seq-len", 16, "--scheduler", cluster
            )
    finally:
        shared_cluster.scale(2)
    assert done.code == 0, done.err
    assert tree(tmp_path / "b", "programs", "weights") == tree(llama_bundle, "programs", "weights")
    assert findings(read(tmp_path / "b", "validation")) == findings(
        read(llama_bundle, "validation")
    )
    assert len({each["worker"] for each in ran.data if each["key"].startswith("validate")}) > 1
