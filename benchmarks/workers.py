"""How a proof divides among workers: what is read, who does it, and what a cluster would gain.

    python -m benchmarks.workers [buckets] [check] [project]

`buckets` converts 240 MB from and to an S3 server, on six workers. `check` holds the simulation to
real runs, with each worker on a core of its own. `project` measures each part of a proof on two
layers of 70B, and replays the task graphs of 70B and 405B with those costs.
"""

import argparse
import functools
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
from hloflow.tasks.steps.plan.estimate import estimate, simulate, spans_of, writing_seconds
from hloflow.tasks.steps.plan.wavefront import Part, Wavefront
from tests.pipeline import plan_for
from tests.s3 import S3Server


def convert(source, dest, workers, *, pinned=False):
    """The summary, the CPU seconds of each worker with its children, and when DEST was begun."""
    words = ["-m", "hloflow.cli", "convert", source, dest, "--workers", workers, SHORT, "--json"]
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
    parts = json.loads(Path(bundle, "reports", "run.json").read_text())["proof"]
    return {
        Part(name.split()[0], int(name.split()[1])): parts[name]["cpu_seconds"] for name in parts
    }


def buckets(folder):
    source = write_checkpoint(folder / "source", "smollm2-135m", layers=26)
    size = sum(file.stat().st_size for file in source.iterdir())
    with S3Server() as server:
        os.environ.update(server.environment)
        server.new_bucket()
        url, before = server.upload(source, "source"), server.sent
        _, spent, _ = convert(url, f"{server.url}/bundle", 6)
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
        summary, _, begun = convert(source, dest, workers, pinned=True)
        costs, real = costs_in(dest), (dest / "manifest.json").stat().st_mtime - begun
        proof = simulate(spans_of(plan, workers), workers, costs.__getitem__)
        played = proof + writing_seconds(plan) / workers
        guess = estimate(plan, 1).by_workers[workers]
        print(
            f"{workers} worker(s): {real:.0f} s, simulated {played:.0f} s ({played / real:.2f}x); "
            f"whole job {summary['total_seconds']:.0f} s, by plan's rates {guess:.0f} s"
        )
        discard(dest)
    discard(source)


def project(folder):
    source, dest = write_checkpoint(folder / "source", "llama-3.1-70b", layers=2), folder / "bundle"
    measured = spans_of(plan_for(source, seq_len=128), 3)
    print("measured on", [span.name for span in measured])
    convert(source, dest, 3)
    costs = costs_in(dest)
    discard(dest)
    discard(source)
    for model in ("llama-3.1-70b", "llama-3.1-405b"):
        plan = plan_for(write_checkpoint(folder / model, model, config_only=True), seq_len=128)
        replay(model, plan, measured, costs)


def replay(model, plan, measured, costs):
    """Each span costs what its like did, by the byte. The second layer had nothing to compile."""
    spans = spans_of(plan, 8)
    assert spans == spans_of(plan, 1) and measured[2].name == "model.layers.1"
    outside = {span.name: n for n, span in enumerate(measured) if n not in (1, 2)}

    def seconds(part, merged=False):
        like = outside.get(spans[part.span].name, 2)
        kinds = ("truth", "native") if merged and part.kind == "truth" else (part.kind,)
        scale = spans[part.span].nbytes / measured[like].nbytes
        return scale * sum(costs.get(Part(kind, like), 0) for kind in kinds)

    wavefront = Wavefront(spans, 8)
    parts = [part for lane in wavefront.waiting.values() for visit in lane for part in visit.parts]

    @functools.cache
    def path_to(part):
        return seconds(part) + max(map(path_to, wavefront.needs(part)), default=0)

    for part in sorted(parts, key=lambda part: part.span):
        path_to(part)
    work, longest = sum(map(seconds, parts)), max(map(path_to, parts))
    times = {n: simulate(spans, n, functools.partial(seconds, merged=n < 3)) for n in (1, 8, 64)}
    print(f"{model}: {work / 60:.0f} CPU-min, of which the critical path is {longest / work:.0%}")
    for workers, taken in times.items():
        print(f"  {workers} one-core workers: {taken / 60:.1f} min, {times[1] / taken:.1f}x")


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
