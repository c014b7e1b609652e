"""What a job costs in a batch of tiny modules, what a task costs, and how long a 405B plan takes.

python -m benchmarks.service [batch tasks plan] [--jobs 200]
"""

from __future__ import annotations

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import save_file

from benchmarks.checkpoint_files import write_checkpoint
from benchmarks.measuring import SHORT, hloflow
from hloflow.spec.sizes import format_size

EXAMPLE = Path(__file__).parents[1] / "examples" / "mlp.mlir"
SHARDS = (20, 320)


def batch(folder: Path, jobs: int) -> None:
    """The modules differ in a weight and share their programs, as a run's checkpoints do."""
    (folder / "in").mkdir()
    for number in range(jobs):
        text = EXAMPLE.read_text().replace("-0.667687297", f"{number / jobs:.6f}")
        (folder / "in" / f"m{number:03}.mlir").write_text(text)
    (folder / "jobs.toml").write_text('[[job]]\nsource = "in/*.mlir"\ndest = "out/{stem}"')
    for label in ("first run", "second run"):
        measured = hloflow("batch", folder / "jobs.toml")
        tally = dict(Counter(job["status"] for job in measured.json["jobs"]))
        print(f"batch, {label}: {measured}  {measured.seconds / jobs:.3f} s a job  {tally}")


def plan(folder: Path) -> None:
    source = write_checkpoint(folder / "405b", "llama-3.1-405b", config_only=True)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    measured = hloflow("plan", source, SHORT, "--memory-limit", "1TB", "--no-validate")
    spent = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before.ru_utime
    planned = measured.json
    print(
        f"405B plan: {measured}  {spent:.1f} CPU-s; {len(planned['weights'])} weights, "
        f"{format_size(planned['disk_bytes'])}, {len(planned['shards'])} shards, "
        f"{len(planned['compile_jobs'])} compiles"
    )


def tasks(folder: Path) -> None:
    """CPU time a task in each process, from two jobs that differ only in their number of shards."""
    environment = os.environ | {
        "PREFECT_HOME": str(folder / "prefect"),
        "PREFECT_API_URL": "http://127.0.0.1:4291/api",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "DASK_TEMPORARY_DIRECTORY": str(folder),
    }
    local, address = "--host 127.0.0.1 --no-dashboard", "tcp://127.0.0.1:4292"
    commands = {
        "Prefect server": "prefect server start --port 4291 --no-ui",
        "scheduler": f"dask scheduler --port 4292 {local} --dashboard-address 127.0.0.1:0",
        "worker": f"dask worker {address} {local} --nthreads 2 --no-nanny",
    }
    quiet = subprocess.DEVNULL
    started = {
        name: psutil.Popen(
            [sys.executable, "-m", *words.split()], env=environment, stdout=quiet, stderr=quiet
        )
        for name, words in commands.items()
    }
    try:
        while not any(
            each.laddr.port == 4291 for each in started["Prefect server"].net_connections()
        ):
            time.sleep(1)
        costs = []
        for run, shards in enumerate((SHARDS[0], *SHARDS)):  # The first warms everything up.
            words = [*_many_shards(folder, shards), folder / f"b{run}", "--scheduler", address]
            before = _cpu_seconds(started)
            command = [sys.executable, "-m", "hloflow.cli", "convert", *map(str, words)]
            subprocess.run(command, env=environment, check=True, capture_output=True)
            time.sleep(8)  # The server records task runs after the fact.
            costs.append({name: now - before[name] for name, now in _cpu_seconds(started).items()})
    finally:
        for process in started.values():
            for member in (*process.children(recursive=True), process):
                member.kill()
            process.wait()
    for name in costs[0]:
        each = (costs[2][name] - costs[1][name]) / (SHARDS[1] - SHARDS[0])
        print(f"a task, {name}: {1000 * each:.1f} CPU-ms")


def _cpu_seconds(started: dict[str, psutil.Popen]) -> dict[str, float]:
    driver = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = {name: sum(process.cpu_times()[:2]) for name, process in started.items()}
    return {"driver": driver.ru_utime + driver.ru_stime, **seconds}


def _many_shards(folder: Path, count: int) -> list[object]:
    kind = "tensor<64xf32>"
    weights = "".join(f', %w{n}: {kind} loc("w{n}")' for n in range(count))
    body = "".join(f"%x{n + 1} = stablehlo.add %x{n}, %w{n} : {kind}\n" for n in range(count))
    module, checkpoint = folder / f"{count}.mlir", folder / f"{count}.safetensors"
    head = f'func.func @main(%x0: {kind} loc("x"){weights}) -> {kind}'
    module.write_text(f"{head} {{\n{body}return %x{count} : {kind}\n}}")
    save_file({f"w{n}": np.full(64, n, "float32") for n in range(count)}, checkpoint)
    only_streaming = ["--target", "none", "--no-validate", "--shard-size", 1]
    return ["--checkpoint", checkpoint, *only_streaming, module]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["batch", "tasks", "plan"])
    parser.add_argument("--jobs", type=int, default=200)
    given = parser.parse_args()
    parts = {"batch": lambda folder: batch(folder, given.jobs), "tasks": tasks, "plan": plan}
    for name in given.parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["HLOFLOW_CACHE_DIR"] = f"{folder}/cache"
            parts[name](Path(folder))
            sys.stdout.flush()


if __name__ == "__main__":
    main()
