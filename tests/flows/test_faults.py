"""Real kills, a full disk and an outage, against the real command."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from benchmarks.checkpoint_files import write_checkpoint
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.process.memory import PeakMemory, anonymous_bytes
from tests.flows.shards import LAYERS, SHARD_BYTES, module, named, receipts
from tests.pipeline import convert_directly, plan_for, tree
from tests.tasks.steps.validate.findings import findings, read

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flows")]


def writer_of(running, dest):
    for process in running.family():
        with contextlib.suppress(psutil.Error):
            if any(file.path.startswith(f"{dest}/weights") for file in process.open_files()):
                return process
    return None


@pytest.mark.parametrize("workers", [1, 2])
def test_killed_worker_does_not_fail_the_job(workers, job, start, server, tmp_path):
    source, flags, _, calm = job
    running = start(source, tmp_path / "b", *flags, "--workers", workers, **server)
    running.until((tmp_path / "b").exists)
    running.until(lambda: writer_of(running, tmp_path / "b")).kill()
    assert running.wait() == 0, running.err
    assert tree(tmp_path / "b", "programs", "weights") == calm


MOMENTS = {
    "read": lambda running, dest: "read:" in running.err,
    "stream": lambda running, dest: len(receipts(dest)) >= 3,
    "compile": lambda running, dest: (dest / "executables").exists(),
    "validate": lambda running, dest: (dest / "programs").exists(),
    "publish": lambda running, dest: (dest / "reports").exists(),
}


@pytest.mark.parametrize("step", MOMENTS)
def test_everything_killed_leaves_no_wrong_bundle_and_the_rerun_does_only_the_rest(
    step, job, start, server, tmp_path
):
    (source, flags, options, calm), dest = job, tmp_path / "b"
    running = start(source, dest, *flags, **server)
    running.until(lambda: MOMENTS[step](running, dest))
    running.kill_everything()
    finished = len(receipts(dest))
    if (dest / "manifest.json").exists():
        Bundle.open(dest).verify()
        finished = LAYERS
    assert (
        convert_directly(source, dest, **options).bytes_streamed
        == (LAYERS - finished) * SHARD_BYTES
    )
    assert tree(dest, "programs", "weights") == calm
    assert tree(dest).keys() == {"manifest.json", *Bundle.open(dest).manifest.files}


STOPS = {
    "ctrl-c": (os.killpg, signal.SIGINT, 130),
    "terminated": (os.kill, signal.SIGTERM, 143),
    "group terminated": (os.killpg, signal.SIGTERM, 143),
    "terminal closed": (os.killpg, signal.SIGHUP, 129),
    "driver killed": (os.kill, signal.SIGKILL, -9),
}


@pytest.mark.parametrize("how", STOPS)
def test_no_process_or_temporary_folder_outlives_the_command(how, job, start, tmp_path):
    (source, flags, _, _), (send, number, code) = job, STOPS[how]
    (temporary := tmp_path / "tmp").mkdir()
    running = start(source, tmp_path / "b", *flags, TMPDIR=str(temporary))
    running.until(lambda: receipts(tmp_path / "b"))
    send(running.process.pid, number)
    assert running.wait() == code, running.err
    assert len(running.seen) >= 3 and not running.survivors()
    assert not (tmp_path / "b" / "manifest.json").exists()
    assert not list(temporary.glob("hloflow-prefect-*"))
    if number != signal.SIGKILL:
        assert "Traceback" not in running.err, running.err
        assert not list(temporary.glob("hloflow*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("starting", "workers"), [("server_process", 2), ("spawn_main", 2), ("process.child", 1)]
)
def test_signal_while_a_process_starts_is_quiet_and_leaves_nothing(
    starting, workers, number, job, start, tmp_path
):
    (temporary := tmp_path / "tmp").mkdir()
    running = start(job[0], tmp_path / "b", *job[1], "--workers", workers, TMPDIR=str(temporary))
    running.until(lambda: [p for p in named(running, starting) if p.cpu_times().user > 0.1])
    os.killpg(running.process.pid, number)
    assert running.wait() == 128 + number and "Traceback" not in running.err, running.err
    assert not running.survivors() and not list(temporary.glob("hloflow*"))


def test_killed_prefect_server_does_not_fail_or_hang_the_job(job, start, tmp_path):
    source, flags, _, calm = job
    running = start(source, tmp_path / "b", *flags)
    running.until(lambda: receipts(tmp_path / "b"))
    (server,) = named(running, "hloflow.flows.server")
    server.kill()
    assert running.wait() == 0 and "Traceback" not in running.err, running.err
    assert tree(tmp_path / "b", "programs", "weights") == calm and not running.survivors()


def test_prefect_server_that_keeps_dying_is_one_clear_error(job, start, tmp_path):
    source, flags, _, _ = job
    running = start(source, tmp_path / "b", *flags)
    running.until(lambda: receipts(tmp_path / "b"))
    for _ in range(3):
        (server,) = running.until(lambda: named(running, "hloflow.flows.server"))
        server.kill()
        running.until(lambda: server not in named(running, "hloflow.flows.server"))  # noqa: B023
    assert running.wait() == 2 and "keeps dying" in running.err, running.err
    assert "Traceback" not in running.err and not running.survivors()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=230m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_disk_that_fills_up_loses_no_finished_shard(small_disk, job, start, server):
    (source, flags, options, calm), dest = job, small_disk / "b"
    with (small_disk / "other").open("wb") as other:
        running = start(source, dest, *flags, "--workers", 1, **server)
        running.until(lambda: receipts(dest))
        os.posix_fallocate(other.fileno(), 0, 64 << 20)
    assert running.wait() == 4 and "the disk is full" in running.err, running.err
    assert "Traceback" not in running.err and not (dest / "manifest.json").exists()
    finished = len(receipts(dest))
    (small_disk / "other").unlink()
    assert (
        finished
        and convert_directly(source, dest, **options).bytes_streamed
        == (LAYERS - finished) * SHARD_BYTES
    )
    assert tree(dest, "programs", "weights") == calm


def test_s3_server_that_goes_away_and_comes_back_loses_nothing(job, s3, start, server):
    source, flags, _, calm = job
    before = s3.received
    running = start(source, f"{s3.url}/b", *flags, **server)
    running.until(lambda: s3.received - before > 3 * SHARD_BYTES)
    s3.up = False
    time.sleep(8)
    s3.up = True
    assert running.wait() == 0, running.err
    assert calm.items() <= s3.contents("b").items()


def test_tensor_larger_than_a_workers_limit_streams(start, server, tmp_path):
    (tmp_path / "m.mlir").write_text(module(1, 16384, 12288))
    save_file({"w0": np.ones((16384, 12288), "float32")}, tmp_path / "w")
    flags = ["--checkpoint", tmp_path / "w", "--memory-limit", "600MB", "--workers", 1, "--json"]
    refused = start(tmp_path / "m.mlir", tmp_path / "b", *flags, **server)
    assert refused.wait() == 4 and "--no-validate" in refused.err
    running = start(tmp_path / "m.mlir", tmp_path / "b", *flags, "--no-validate", **server)
    with PeakMemory(running.process.pid) as memory:
        assert running.wait() == 0, running.err
    assert memory.peak_bytes < json.loads(running.out)["bytes_streamed"] == 768 << 20


@pytest.mark.parametrize("store", ["safetensors", "zarr"])
def test_each_steps_memory_is_under_its_projection_and_over_half_of_it(store, start, tmp_path):
    source, children = write_checkpoint(tmp_path / "source", "llama-2-7b", layers=1), Counter()
    flags, cache = ["--store", store, "--workers", 2], str(tmp_path / "cache")
    running = start(source, tmp_path / "b", *flags, HLOFLOW_CACHE_DIR=cache)
    with PeakMemory(running.process.pid, interval=0.02) as memory:
        while running.process.poll() is None:
            for child in named(running, "c.serve"):
                with contextlib.suppress(OSError):
                    torch = "libtorch" in Path(f"/proc/{child.pid}/maps").read_text()
                    children |= Counter(
                        {"reference" if torch else "validate": anonymous_bytes(child.pid)}
                    )
            time.sleep(0.05)
    assert running.wait() == 0, running.err
    projection = plan_for(source, store=store).projection
    shares = {step: peak / projection.task_bytes[step] for step, peak in children.items()}
    assert len(shares) == 2 and all(0.5 < share < 1 for share in shares.values()), shares
    assert memory.peak_bytes < projection.total_bytes(2)


def checks(dest):
    """By name, when each finished task of the validation was recorded."""
    found = dest.glob(".hloflow/scratch/**/[a-z]*-receipt.json")
    return {path.name.removesuffix("-receipt.json"): path.stat().st_mtime_ns for path in found}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A checkpoint of many spans, and the comparisons of an undisturbed run."""
    folder = tmp_path_factory.mktemp("deep")
    source = write_checkpoint(folder / "source", "smollm2-135m", layers=16)
    convert_directly(source, folder / "calm", seq_len=32)
    return source, findings(read(folder / "calm", "validation"))


def is_checking(dest):
    return sum(name.startswith("stages") for name in checks(dest)) >= 1


def test_worker_killed_in_validation_loses_no_finished_check(deep, start, server, tmp_path):
    (source, calm), dest = deep, tmp_path / "b"
    running = start(source, dest, "--seq-len", 32, "--workers", 3, **server)
    running.until(lambda: is_checking(dest))
    finished = checks(dest)
    for worker in named(running, "spawn_main"):
        worker.kill()
    last = running.until(lambda: (now := checks(dest)).keys() >= {*finished, "chain-0-1"} and now)
    assert running.wait() == 0, running.err
    assert finished.items() <= last.items() and findings(read(dest, "validation")) == calm


def test_driver_killed_in_validation_loses_no_finished_check(deep, start, server, tmp_path):
    (source, calm), dest = deep, tmp_path / "b"
    running = start(source, dest, "--seq-len", 32, "--workers", 3, **server)
    running.until(lambda: is_checking(dest))
    running.kill_everything()
    finished = checks(dest)
    again = start(source, dest, "--seq-len", 32, "--workers", 4, **server)
    assert again.wait() == 0, again.err
    parts = read(dest, "run")["validation_tasks"]
    assert {name for name in parts if parts[name]["resumed"]} == finished.keys() < parts.keys()
    assert findings(read(dest, "validation")) == calm
