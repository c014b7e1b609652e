"""A tiny module's conversion beside an empty Prefect flow on Dask, and a rerun beside `verify`.

python -m benchmarks.fixed_costs [--rounds 3]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            HLOFLOW_CACHE_DIR=f"{folder}/cache",
            PREFECT_HOME=f"{folder}/prefect",
            PREFECT_SERVER_ANALYTICS_ENABLED="false",
            PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS="300",
            DO_NOT_TRACK="1",
        )
        run(Path(folder), rounds)


if __name__ == "__main__":
    main()
