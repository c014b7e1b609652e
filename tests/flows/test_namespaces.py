"""Hosts on a network of their own: the store, the driver with the scheduler, and workers."""

import json
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from benchmarks.checkpoint_files import write_checkpoint
from tests.flows.shards import LAYERS, SHARD_BYTES, WIDTH, module
from tests.pipeline import convert_directly, tree
from tests.stack import Stack, end
from tests.tasks.steps.validate.findings import findings, read

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flows")]

STORE, HEAD, *WORKERS = (f"10.231.0.{number}" for number in range(1, 7))
ADDRESS = f"tcp://{HEAD}:8786"
KEYS = {
    "AWS_ENDPOINT_URL": f"http://{STORE}:9000",
    "AWS_ACCESS_KEY_ID": "tests",
    "AWS_SECRET_ACCESS_KEY": "not-a-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "no_proxy": "*",
}
UPLOAD = (
    "import s3fs; s = s3fs.S3FileSystem(); s.mkdirs('models', True); s.mkdirs('bundles', True); "
    "s.put('in', 'models/in', True)"
)
DOWNLOAD = "import s3fs; s3fs.S3FileSystem().get('bundles/out', 'out', True)"
# Each worker's files are in a /tmp that only it has.
ALONE = 'mount -t tmpfs tmpfs "$0" && cd "$0" && HOME="$0" TMPDIR="$0" exec "$@"'


def network(stack):
    """For each address, the words that run a command on its host."""
    switch, _ = stack.namespace()
    stack.run(*f"ip -n {switch} link add br0 up type bridge".split())
    hosts = {}
    for number, address in enumerate((STORE, HEAD, *WORKERS)):
        name, hosts[address] = stack.namespace()
        for words in (
            f"-n {switch} link add v{number} up master br0 type veth peer name eth0 netns {name}",
            f"-n {name} address add {address}/24 dev eth0",
            f"-n {name} link set eth0 up",
        ):
            stack.run("ip", *words.split())
    return hosts


def bytes_through(stack, host):
    counters = [f"/sys/class/net/eth0/statistics/{way}_bytes" for way in ("rx", "tx")]
    return sum(map(int, stack.run(*host, "cat", *counters).stdout.split()))


def start_worker(stack, hosts, worker, hidden):
    alone = ("unshare", "--mount", "sh", "-c", ALONE, hidden)
    stack.start(worker, *hosts[worker], *alone, "dask", "worker", ADDRESS, "--nthreads", 2)


def start_cluster(stack, workers, hidden):
    """With the folder `in` uploaded. No worker sees the folder `hidden`."""
    hosts = network(stack)
    stack.start("s3", *hosts[STORE], sys.executable, "-m", "moto.server", "-H", STORE, "-p", 9000)
    stack.start("scheduler", *hosts[HEAD], "dask", "scheduler", "--host", HEAD, "--no-dashboard")
    for worker in workers:
        start_worker(stack, hosts, worker, hidden)
    stack.until(lambda: "Running on" in stack.log("s3"))
    stack.run(*hosts[STORE], sys.executable, "-c", UPLOAD)
    stack.until(lambda: all("Registered to" in stack.log(worker) for worker in workers))
    return hosts


def test_s3_to_s3_with_no_shared_folder_sends_under_1_percent_through_the_head(
    command, tmp_path, tmp_path_factory
):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/m.mlir").write_text(module(LAYERS, WIDTH, WIDTH))
    rng, everyones = np.random.default_rng(0), tmp_path_factory.getbasetemp()
    weights = {f"w{n}": rng.standard_normal((WIDTH, WIDTH), "float32") / 45 for n in range(LAYERS)}
    save_file(weights, tmp_path / "in/w.safetensors")
    with Stack(tmp_path, **KEYS) as stack:
        hosts = start_cluster(stack, WORKERS[:2], everyones)
        convert = [*hosts[HEAD], *command, "convert", "--scheduler", ADDRESS, "--json"]
        before = bytes_through(stack, hosts[HEAD])
        flags = ["--checkpoint", "s3://models/in/w.safetensors", "--shard-size", SHARD_BYTES]
        done = stack.run(*convert, "s3://models/in/m.mlir", "s3://models/out", *flags)
        through_head, summary = bytes_through(stack, hosts[HEAD]) - before, json.loads(done.stdout)
        assert summary["validation"]["status"] == "passed"
        assert summary["bytes_streamed"] == LAYERS * SHARD_BYTES
        assert all(bytes_through(stack, hosts[worker]) > SHARD_BYTES for worker in WORKERS[:2])
        print(f"{through_head} bytes through the head, for {summary['bytes_streamed']} of weights")
        assert through_head < summary["bytes_streamed"] / 100

        refused = stack.run(*convert, tmp_path / "in/m.mlir", "s3://models/other", check=False)
        assert refused.returncode == 2 and "can't see" in refused.stderr


def test_job_between_two_buckets_loses_a_worker_gains_another_and_gives_the_same_bundle(
    command, tmp_path, tmp_path_factory
):
    source = write_checkpoint(tmp_path / "in", "smollm2-135m", layers=8)
    convert_directly(source, tmp_path / "calm", seq_len=32)
    *first, late = WORKERS
    hidden = tmp_path_factory.getbasetemp()
    with Stack(tmp_path, **KEYS) as stack:
        hosts = start_cluster(stack, first, hidden)
        words = "convert", "s3://models/in", "s3://bundles/out", "--seq-len", 32, "--json"
        job = stack.start("job", *hosts[HEAD], *command, *words, "--scheduler", ADDRESS)
        stack.until(lambda: "-receipt.json" in stack.log("s3"))
        # The one that has read the source has the most to lose.
        lost = max(first, key=lambda worker: len(children_with_torch(stack.services[worker])))
        end(stack.services.pop(lost))
        before = bytes_through(stack, hosts[late])
        start_worker(stack, hosts, late, hidden)
        assert job.wait(900) == 0, stack.log("job")
        assert bytes_through(stack, hosts[late]) - before > 5_000_000, "it read no weights"
        stack.run(*hosts[STORE], sys.executable, "-c", DOWNLOAD)
    made, calm = tmp_path / "out", tmp_path / "calm"
    assert tree(made, "programs", "weights") == tree(calm, "programs", "weights")
    assert findings(read(made, "validation")) == findings(read(calm, "validation"))
    assert read(made, "validation")["status"] == "passed"


def children_with_torch(process):
    family = psutil.Process(process.pid).children(recursive=True)
    return [each for each in family if "libtorch" in Path(f"/proc/{each.pid}/maps").read_text()]
