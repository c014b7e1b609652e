"""A tiny module's conversion beside an empty Prefect flow on Dask, and a rerun beside `verify`.

python -m benchmarks.fixed_costs [--rounds 3] [--against PYTHON]

With --against, it times only the tiny module, here and in another installation by turns.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.checkpoint_files import write_checkpoint
from benchmarks.measuring import hloflow, measure, warm

EXAMPLE = Path(__file__).parents[1] / "examples" / "mlp.mlir"

# The one task is there because the cluster starts only when something is submitted.
EMPTY_FLOW = """
from prefect import flow, task
from prefect_dask import DaskTaskRunner

@task
def nothing():
    pass

@flow(task_runner=DaskTaskRunner(cluster_kwargs={"host": "127.0.0.1", "dashboard_address": None}))
def empty():
    nothing.submit().result()

if __name__ == "__main__":
    empty()
"""


def run(folder: Path, rounds: int) -> None:
    (folder / "empty.py").write_text(EMPTY_FLOW)
    measure(sys.executable, folder / "empty.py")  # Makes Prefect's database, which users have.
    job = write_checkpoint(folder / "1.1b", "tinyllama-1.1b"), folder / "done", "--no-validate"
    hloflow("convert", *job)
    runs = defaultdict(list)
    for number in range(rounds):
        os.environ["HLOFLOW_CACHE_DIR"] = f"{folder}/cache-{number}"
        runs["empty flow"].append(measure(sys.executable, folder / "empty.py"))
        runs["tiny module"].append(hloflow("convert", EXAMPLE, folder / f"tiny-{number}"))
        warm(job[1] / "weights")
        runs["verify 1.1B"].append(hloflow("verify", job[1]))
        runs["rerun 1.1B"].append(hloflow("convert", *job))
    seconds = {name: statistics.median(run.seconds for run in runs[name]) for name in runs}
    for ours, baseline in (("tiny module", "empty flow"), ("rerun 1.1B", "verify 1.1B")):
        ratio = seconds[ours] / seconds[baseline]
        print(f"{ours} {seconds[ours]:.1f} s, {baseline} {seconds[baseline]:.1f} s: {ratio:.2f}x")


def compare(folder: Path, rounds: int, other: str) -> None:
    """Each run has an empty cache. The first round only warms the page cache."""
    pythons = {"here": sys.executable, "there": other}
    runs = defaultdict(list)
    for number in range(rounds + 1):
        for name in sorted(pythons, reverse=number % 2 == 1):
            os.environ["HLOFLOW_CACHE_DIR"] = f"{folder}/cache-{name}-{number}"
            os.sync()
            words = "-P", "-m", "hloflow.cli", "convert", EXAMPLE, folder / f"{name}-{number}"
            runs[name].append(measure(pythons[name], *words))
            print(f"{f'round {number}' if number else 'warm-up':8} {name:5} {runs[name][-1]}")
    here, there = (statistics.median(run.seconds for run in runs[name][1:]) for name in pythons)
    print(f"tiny module {here:.1f} s, with {other} {there:.1f} s: {here / there:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="PYTHON", help="of another installation of hloflow")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            HLOFLOW_CACHE_DIR=f"{folder}/cache",
            PREFECT_HOME=f"{folder}/prefect",
            PREFECT_SERVER_ANALYTICS_ENABLED="false",
            PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS="300",
            DO_NOT_TRACK="1",
        )
        if arguments.against:
            compare(Path(folder), arguments.rounds, arguments.against)
        else:
            run(Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
