"""hloflow beside one hand-written script, doing the same job for cpu, and tpu:v5e if it can.

    python -m benchmarks.end_to_end [MODEL ...] [--rounds 3] [--generation] [--plot FILE]

Both make `forward` alone, from an empty cache and a source in the page cache. The script is killed
if it passes two thirds of the machine's memory. If it fails, as it does for a model larger than one
chip, it gets another try for the CPU alone.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.checkpoint_files import checkpoint_bytes, write_checkpoint
from benchmarks.measuring import (
    SHORT,
    TARGETS,
    Measured,
    cp_and_sync,
    discard,
    hloflow,
    measure,
    warm,
)
from hloflow.spec.sizes import GIB, format_size
from hloflow.tasks.base.process.memory import total_bytes


def floor(source: Path) -> tuple[float, float]:
    """Seconds for `cp` + `sync`, and for a plain streamed f32 pass over 128 tokens."""
    copying = cp_and_sync(source, source.with_name("copy"))
    ids = np.random.default_rng(0).integers(0, 32000, (1, 128))
    np.savez(inputs := source.with_name("inputs.npz"), input_ids=ids)
    warm(source)
    plain = measure(sys.executable, "-m", "benchmarks.plain_forward", source, inputs)
    return copying, plain.json["forward_seconds"]


def convert(source: Path, *flags: str) -> Measured:
    warm(source)
    dest, targets = source.with_name("made"), [f"--target={target}" for target in TARGETS]
    with tempfile.TemporaryDirectory(dir=source.parent) as os.environ["HLOFLOW_CACHE_DIR"]:
        run = hloflow("convert", source, dest, SHORT, *targets, *flags)
    discard(dest)
    return run


def script(source: Path, targets: tuple[str, ...]) -> Measured:
    warm(source)
    dest = source.with_name("made")
    words = sys.executable, "-m", "benchmarks.one_script", source, dest, *targets
    run = measure(*words, cap_bytes=total_bytes() * 2 / 3, may_fail=len(targets) > 1)
    if dest.exists():
        discard(dest)
    print(f"  script   {run}  for {' and '.join(targets)}")
    if run.killed or run.error:
        step = run.stdout.strip().rpartition("\n")[2] or "import"
        print(f"           died in its step '{step}': {run.error or 'killed at its cap'}")
    return run


def one_round(source: Path, generation: bool) -> tuple[Measured, Measured]:
    copying, forward = floor(source)
    least = copying + forward
    print(f"  floor    {least:6.1f} s: cp + sync {copying:.1f}, one pass {forward:.1f}")
    ours = convert(source, "--forward-only")
    print(f"  hloflow  {ours}  {ours.seconds / least:.2f}x the floor  {ours.json['seconds']}")
    if generation:
        more = convert(source)
        print(f"  + decode {more}  {more.seconds / least:.2f}x the floor  {more.json['seconds']}")
    theirs = script(source, TARGETS)
    if theirs.error:
        theirs = script(source, ("cpu",))
    elif not theirs.killed:
        time, memory = ours.seconds / theirs.seconds, ours.peak_bytes / theirs.peak_bytes
        print(f"           hloflow takes {time:.2f}x its time, {memory:.2f}x its memory")
    return ours, theirs


def compare(folder: Path, model: str, rounds: int, generation: bool) -> tuple[Measured, Measured]:
    """hloflow's run and the script's, from the round in which hloflow took the median time."""
    source = write_checkpoint(folder / model, model)
    print(f"{model}: {format_size(checkpoint_bytes(model))}")
    runs = [one_round(source, generation) for _ in range(rounds)]
    discard(source)
    return sorted(runs, key=lambda pair: pair[0].seconds)[rounds // 2]


def plot(results: dict[str, tuple[Measured, Measured]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes, sizes = figure.subplots(), [checkpoint_bytes(model) / GIB for model in results]
    for side, (label, colour) in enumerate({"hloflow": "#1f6fd0", "one script": "#d97a00"}.items()):
        runs = [pair[side] for pair in results.values()]
        peaks = [run.peak_bytes / GIB for run in runs]
        axes.plot(sizes, peaks, marker="o", color=colour, label=label)
        for size, peak, run in zip(sizes, peaks, runs, strict=True):
            if run.killed:
                axes.plot(size, peak, marker="x", markersize=12, color="#b3261e")
                beneath = {"xytext": (6, -20), "textcoords": "offset points", "ha": "right"}
                axes.annotate("killed at its cap", (size, peak), **beneath)
    names = [model.rpartition("-")[2].upper() for model in results]
    axes.secondary_xaxis("top").set_xticks(sizes, names, fontsize=8)
    axes.set(xlabel="checkpoint (GiB)", ylabel="peak anonymous memory (GiB)", ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = ["smollm2-135m", "tinyllama-1.1b", "llama-2-7b", "llama-2-13b"]
    parser.add_argument("models", nargs="*", default=default)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--generation", action="store_true", help="also with prefill and decode")
    parser.add_argument("--folder", help="on the disk to use")
    parser.add_argument("--plot", help="a picture file for memory against size")
    given = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        results = {
            model: compare(Path(folder), model, given.rounds, given.generation)
            for model in given.models
        }
    if given.plot:
        plot(results, given.plot)


if __name__ == "__main__":
    main()
