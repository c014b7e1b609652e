"""The runtime's own time for each token, beside the bare calls of the same executables.

    python -m benchmarks.token_overhead [--folder PATH]

The model is a LLaMA with 32 tiny layers, so its decode step has the 34 stages of an 8B's. To time
our Python alone, each executable is replaced by one that returns the results of its last real call.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.generators import PROMPT, median_gap
from benchmarks.measuring import SHORT, hloflow
from hloflow.runtime import load, xla
from hloflow.runtime.generate import session
from tests.checkpoints import tiny_checkpoint

TOKENS = 100


class Replayed:
    """Stands in for one of XLA's executables, and for the results of its call."""

    def __init__(self, executable) -> None:
        self.executable, self.parts, self.replaying = executable, None, False

    def __getattr__(self, name):
        return getattr(self.executable, name)

    def execute_sharded(self, arguments):
        if not self.replaying:
            made = self.executable.execute_sharded(arguments)
            self.parts = made.disassemble_into_single_device_arrays()
        return self

    def disassemble_into_single_device_arrays(self):
        return self.parts


def token_seconds(loaded) -> float:
    return median_gap([time.perf_counter() for _ in session.greedy(loaded, PROMPT, TOKENS)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="Keep the bundle here, for the next run.")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch:
        folder = given.folder or Path(scratch)
        if not (folder / "bundle").exists():
            source = tiny_checkpoint(folder / "source", layers=32, dtype="bfloat16")
            hloflow("convert", source, folder / "bundle", SHORT, "--no-validate")
        loaded, stand_ins, start = load(folder / "bundle"), [], xla.Loaded.__init__

        def replayable(self, executable, *rest) -> None:
            if not isinstance(executable, Replayed):
                stand_ins.append(executable := Replayed(executable))
            start(self, executable, *rest)

        xla.Loaded.__init__ = replayable
        rounds = []
        for _ in range(given.rounds + 1):  # The first only warms up.
            rounds.append([])
            for replaying in (False, True):
                for each in stand_ins:
                    each.replaying = replaying
                rounds[-1].append(token_seconds(loaded))
    whole, own = map(statistics.median, zip(*rounds[1:], strict=True))
    stages = len(loaded.manifest.functions["decode"].stages)
    print(f"a token of {stages} stages: {1000 * whole:.2f} ms")
    print(f"the runtime's own time: {1000 * own:.2f} ms")
    print(f"own time / XLA's calls: {own / (whole - own):.2f}")


if __name__ == "__main__":
    main()
