"""A cluster that has no workers, or loses them or its scheduler in the middle of a job."""

import signal
import sys

import distributed
import pytest

from hloflow.storage.bundle.reader import Bundle
from tests.flows.shards import named, receipts
from tests.pipeline import convert_directly
from tests.stack import Stack, free_port

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flows")]

DASK = (sys.executable, "-m", "dask")
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.mark.parametrize(
    ("victim", "number", "said"),
    [
        ("worker", signal.SIGKILL, "gave up after waiting 30 s for a worker at"),
        ("worker", signal.SIGSTOP, "gave up after waiting 30 s for a worker to answer"),
        ("scheduler", signal.SIGKILL, "the connection to the Dask scheduler at"),
    ],
    ids=["worker leaves", "worker is stopped", "scheduler dies"],
)
def test_job_says_what_it_lacks_gives_up_and_keeps_its_work(
    victim, number, said, job, start, server, tmp_path
):
    (source, flags, options, _), dest, port = job, tmp_path / "b", free_port()
    address = f"tcp://127.0.0.1:{port}"
    with Stack(tmp_path) as stack:
        stack.start("scheduler", *DASK, "scheduler", "--port", port, *LOOPBACK)
        stack.start("worker", *DASK, "worker", address, "--nthreads", 2, "--no-nanny", *LOOPBACK)
        stack.until(lambda: "Registered to" in stack.log("worker"))
        patience = {"DASK_DISTRIBUTED__SCHEDULER__NO_WORKERS_TIMEOUT": "30s"}
        running = start(source, dest, *flags, "--scheduler", address, **server, **patience)
        running.until(lambda: receipts(dest))
        stack.services[victim].send_signal(number)
        assert running.wait() == 2 and said in running.err, running.err
    assert "Traceback" not in running.err and receipts(dest)
    assert victim == "scheduler" or "cluster: waiting for a worker" in running.err
    summary = convert_directly(source, dest, **options)
    assert summary.bytes_streamed < summary.weight_bytes


def test_adaptive_cluster_with_no_workers_is_woken(start, server, example, tmp_path):
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with distributed.LocalCluster(0, threads_per_worker=2, **local) as cluster:
        cluster.adapt(minimum=0, maximum=1)
        running = start(example, tmp_path / "b", "--scheduler", cluster.scheduler_address, **server)
        assert running.wait() == 0, running.err
    Bundle.open(tmp_path / "b").verify()


def test_queued_job_that_ends_is_replaced(job, start, server, tmp_path, monkeypatch):
    pytest.importorskip("dask_jobqueue")
    monkeypatch.chdir(tmp_path)
    arguments = (
        *("cores=2", "processes=1", "memory=4GiB", "nanny=false", f"python={sys.executable}"),
        'scheduler_options={"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}',
        f"local_directory={tmp_path}",
    )
    flags = [word for argument in arguments for word in ("--cluster-arg", argument)]
    flags += ["--cluster-class", "dask_jobqueue.local.LocalCluster", "--no-validate", *job[1]]
    soon = {"DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT": "2s"}
    running = start(job[0], tmp_path / "b", *flags, **server, **soon)
    running.until(lambda: receipts(tmp_path / "b"))
    workers = named(running, "dask_worker")
    for process in workers:
        process.kill()
    assert workers and running.wait() == 0, running.err
    Bundle.open(tmp_path / "b").verify()
