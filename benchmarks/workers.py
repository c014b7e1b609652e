"""How validation divides among workers: what is read, who does it, and what a cluster would gain.

    python -m benchmarks.workers [buckets] [check] [project]

`buckets` converts 240 MB from and to an S3 server, on six workers. `check` holds the simulation to
real runs, with each worker on a core of its own. `project` measures each task on three layers
of 70B, and replays the task graphs of 70B and 405B with those costs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.checkpoint_files import write_checkpoint
from benchmarks.measuring import SHORT, discard, warm
from hloflow.tasks.steps.plan.estimate import estimate, simulate, writing_seconds
from hloflow.tasks.steps.plan.graph import task_graph
from tests.pipeline import plan_for
from tests.s3 import S3Server


def convert(source, dest, workers, *flags, pinned=False):
    """The summary, the CPU seconds of each worker with its children, and when DEST was begun."""
    words = ["-m", "hloflow.cli", "convert", source, dest, "--workers", workers, *flags, "--json"]
    with tempfile.TemporaryFile() as out:
        driver = psutil.Popen(
            [sys.executable, *map(str, words)], stdout=out, stderr=subprocess.DEVNULL
        )
        begun = None
        spent, cores = defaultdict(dict), sorted(os.sched_getaffinity(0))
        while driver.poll() is None:
            with suppress(psutil.Error):
                for worker in (p for p in driver.children(True) if is_worker(p)):
                    family = [worker, *worker.children()]
                    spent[worker.pid].update({p.pid: sum(p.cpu_times()[:2]) for p in family})
                    core = {cores[list(spent).index(worker.pid) % len(cores)]}
                    for thread in (t for p in family for t in p.threads()) if pinned else ():
                        with suppress(OSError):
                            os.sched_setaffinity(thread.id, core)
            begun = begun or (os.path.exists(dest) and time.time())
            time.sleep(0.2)
        assert not driver.returncode, f"{words} failed"
        out.seek(0)
        return json.load(out), [sum(own.values()) for own in spent.values()], begun


def is_worker(process):
    return "spawn_main" in " ".join(process.cmdline())


def costs_in(bundle):
    tasks = json.loads(Path(bundle, "reports", "run.json").read_text())["validation_tasks"]
    return defaultdict(float, {name: each["cpu_seconds"] for name, each in tasks.items()})


def buckets(folder):
    source = write_checkpoint(folder / "source", "smollm2-135m", layers=26)
    size = sum(file.stat().st_size for file in source.iterdir())
    with S3Server() as server:
        os.environ.update(server.environment)
        server.new_bucket()
        url, before = server.upload(source, "source"), server.sent
        _, spent, _ = convert(url, f"{server.url}/bundle", 6, SHORT)
        print(
            f"{size / 1e6:.0f} MB: read from the buckets {(server.sent - before) / size:.2f} times"
        )
    shares = ", ".join(f"{each / sum(spent):.0%}" for each in sorted(spent, reverse=True))
    print(f"the workers' shares of {sum(spent):.0f} CPU-s: {shares}")
    discard(source)


def check(folder):
    """From the end of planning to the published bundle."""
    source, dest = write_checkpoint(folder / "source", "tinyllama-1.1b"), folder / "bundle"
    plan = plan_for(source, seq_len=128)
    for workers in (1, 2):
        warm(source)
        summary, _, begun = convert(source, dest, workers, SHORT, pinned=True)
        costs, real = costs_in(dest), (dest / "manifest.json").stat().st_mtime - begun
        validated = simulate(task_graph(plan.coverage()), workers, lambda t, c=costs: c[str(t)])
        played = validated + writing_seconds(plan) / workers
        guess = estimate(plan, 1).by_workers[workers]
        print(
            f"{workers} worker(s): {real:.0f} s, simulated {played:.0f} s ({played / real:.2f}x); "
            f"whole job {summary['total_seconds']:.0f} s, by plan's rates {guess:.0f} s"
        )
        discard(dest)
    discard(source)


def project(folder):
    source, dest = write_checkpoint(folder / "source", "llama-3.1-70b", layers=3), folder / "bundle"
    for flags, options in (([SHORT], {"seq_len": 128}), ([], {})):
        print(" ".join(flags) or "the default context")
        measured = plan_for(source, **options).coverage()
        convert(source, dest, 1, *flags)
        costs = costs_in(dest)
        discard(dest)
        for model in ("llama-3.1-70b", "llama-3.1-405b"):
            config = write_checkpoint(folder / model, model, config_only=True)
            replay(model, plan_for(config, **options).coverage(), measured, costs)
    discard(source)


def replay(model, coverage, measured, costs):
    """Each span costs what its like did, by the byte. The last layer had nothing to compile."""

    def seconds(task):
        if task.kind not in ("reference", "stages", "chain"):
            return costs[str(task)]
        span, spans = (
            coverage.routes[task.route].spans[task.span],
            measured.routes[task.route].spans,
        )
        is_head = span is coverage.routes[task.route].spans[-1]
        like = len(spans) - 1 if is_head else min(task.span, len(spans) - 2)
        return costs[str(task._replace(span=like))] * span.nbytes / spans[like].nbytes

    graph = task_graph(coverage)
    work, longest = sum(map(seconds, graph)), simulate(graph, len(graph), seconds)
    print(f"{model}: {work / 60:.0f} CPU-min, of which the critical path is {longest / work:.0%}")
    for workers in (1, 8, 64):
        print(f"  {workers} one-core workers: {simulate(graph, workers, seconds) / 60:.1f} min")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["buckets", "check", "project"])
    parser.add_argument("--folder", help="on the disk to use")
    given = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    for part in given.parts:
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            os.environ["HLOFLOW_CACHE_DIR"] = f"{folder}/cache"
            {"buckets": buckets, "check": check, "project": project}[part](Path(folder))


if __name__ == "__main__":
    main()
