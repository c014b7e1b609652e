"""hloflow beside one hand-written script and two published converters, on the same checkpoint.

    python -m benchmarks.end_to_end [MODEL ...] [--rounds 3] [--converters FOLDER] [--plot FILE]

The script makes `forward` alone, for cpu, and tpu:v5e if it can. It is killed if it passes two
thirds of the machine's memory. If it fails, as it does for a model larger than one chip, it gets
another try for the CPU alone. Every run starts with its source in the page cache.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.checkpoint_files import checkpoint_bytes, write_checkpoint
from benchmarks.converters import PACKAGES, convert_with, install
from benchmarks.measuring import (
    SHORT,
    TARGETS,
    Measured,
    discard,
    hloflow,
    measure,
    warm,
)
from hloflow.spec.sizes import GIB, format_size
from hloflow.tasks.base.process.memory import total_bytes
from tests.tokenizer import save_tokenizer


def convert(source: Path, *flags: str) -> tuple[Measured, Measured]:
    """A run's first checkpoint, from an empty cache, and its next. No value is ever cached."""
    dest, targets = source.with_name("made"), [f"--target={target}" for target in TARGETS]
    runs = []
    with tempfile.TemporaryDirectory(dir=source.parent) as os.environ["HLOFLOW_CACHE_DIR"]:
        for name in ("first", "next"):
            warm(source)
            runs.append(hloflow("convert", source, dest, *targets, *flags))
            print(f"  {name:8} {runs[-1]}  {runs[-1].json['seconds']}", flush=True)
            discard(dest)
    return runs[0], runs[1]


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


def print_ratios(ours: tuple[Measured, Measured], theirs: Measured, name: str) -> None:
    first, later = (run.seconds / theirs.seconds for run in ours)
    memory = ours[0].peak_bytes / theirs.peak_bytes
    print(f"  / {name}: time {first:.2f}, the next {later:.2f}; memory {memory:.2f}", flush=True)


def one_round(source: Path, converters: dict[str, Path]) -> tuple[Measured, Measured]:
    print(" forward only")
    ours, theirs = convert(source, SHORT, "--forward-only"), script(source, TARGETS)
    if theirs.error:
        theirs = script(source, ("cpu",))
    elif not theirs.killed:
        print_ratios(ours, theirs, "the script")
    if converters:
        print(" default options")
        usual = convert(source)
        for name, python in converters.items():
            run = convert_with(name, python, source)
            print(f"  {name:8} {run}  {run.error or 'killed at its cap' * run.killed}")
            if not (run.error or run.killed):
                print_ratios(usual, run, name)
    return ours[0], theirs


def compare(
    folder: Path, model: str, rounds: int, converters: dict[str, Path]
) -> tuple[Measured, Measured]:
    """hloflow's run and the script's, from the round in which hloflow took the median time."""
    save_tokenizer(source := write_checkpoint(folder / model, model))
    print(f"{model}: {format_size(checkpoint_bytes(model))}")
    runs = [one_round(source, converters) for _ in range(rounds)]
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
    parser.add_argument("--converters", type=Path, help="a folder for their environments")
    parser.add_argument("--folder", help="on the disk to use")
    parser.add_argument("--plot", help="a picture file for memory against size")
    given = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    converters = {n: install(n, given.converters) for n in PACKAGES if given.converters}
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        results = {
            model: compare(Path(folder), model, given.rounds, converters) for model in given.models
        }
    if given.plot:
        plot(results, given.plot)


if __name__ == "__main__":
    main()
