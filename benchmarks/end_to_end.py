"""hloflow beside one hand-written script, doing the same job for cpu and tpu:v5e.

    python -m benchmarks.end_to_end [smollm2-135m tinyllama-1.1b llama-2-7b] [--plot FILE]

Both make `forward` alone, from an empty cache and a source in the page cache. The script is killed
if it passes two thirds of the machine's memory.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.checkpoint_files import checkpoint_bytes, write_checkpoint
from benchmarks.measuring import Measured, cp_and_sync, discard, hloflow, measure, warm
from hloflow.spec.sizes import GIB, format_size
from hloflow.tasks.memory import total_bytes

TARGETS = ("cpu", "tpu:v5e")


def floor(source: Path) -> tuple[float, float]:
    """Seconds for `cp` + `sync`, and for a plain streamed f32 pass over 128 tokens."""
    copying = cp_and_sync(source, source.with_name("copy"))
    ids = np.random.default_rng(0).integers(0, 32000, (1, 128))
    np.savez(inputs := source.with_name("inputs.npz"), input_ids=ids)
    warm(source)
    plain = measure(sys.executable, "-m", "benchmarks.plain_forward", source, inputs)
    return copying, plain.json["forward_seconds"]


def compare(folder: Path, model: str) -> tuple[Measured, Measured]:
    source, dest = write_checkpoint(folder / model, model), folder / "made"
    print(f"{model}: {format_size(checkpoint_bytes(model))}")
    copying, forward = floor(source)
    print(f"  floor    {copying + forward:6.1f} s: cp + sync {copying:.1f}, one pass {forward:.1f}")

    warm(source)
    os.environ["HLOFLOW_CACHE_DIR"] = f"{folder}/cache-{model}"
    flags = [f"--target={target}" for target in TARGETS]
    ours = hloflow("convert", source, dest, *flags, "--forward-only")
    discard(dest)
    print(f"  hloflow  {ours}  {ours.seconds / (copying + forward):.2f}x the floor")
    print(f"  steps    {ours.json['seconds']}", flush=True)

    warm(source)
    words = sys.executable, "-m", "benchmarks.one_script", source, dest, *TARGETS
    theirs = measure(*words, cap_bytes=total_bytes() * 2 / 3)
    if theirs.killed:
        print(f"  script   {theirs}  killed in its step: {theirs.stdout.splitlines()[-1]}")
    else:
        time, memory = ours.seconds / theirs.seconds, ours.peak_bytes / theirs.peak_bytes
        print(f"  script   {theirs}  hloflow takes {time:.2f}x its time, {memory:.2f}x its memory")
    for path in filter(Path.exists, (dest, source)):
        discard(path)
    return ours, theirs


def plot(results: dict[str, tuple[Measured, Measured]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes, sizes = figure.subplots(), [checkpoint_bytes(model) / GIB for model in results]
    for label, runs in zip(("hloflow", "one script"), zip(*results.values()), strict=True):  # noqa: B905
        peaks = [run.peak_bytes / GIB for run in runs]
        axes.plot(sizes, peaks, marker="o", label=label)
        for size, peak, run in zip(sizes, peaks, runs, strict=True):
            if run.killed:
                axes.annotate("killed at its cap   ", (size, peak), ha="right", va="center")
    axes.set(xlabel="checkpoint (GiB)", ylabel="peak anonymous memory (GiB)", xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = ["smollm2-135m", "tinyllama-1.1b", "llama-2-7b"]
    parser.add_argument("models", nargs="*", default=default)
    parser.add_argument("--folder", help="on the disk to use")
    parser.add_argument("--plot", help="a picture file for memory against size")
    given = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        results = {model: compare(Path(folder), model) for model in given.models}
    if given.plot:
        plot(results, given.plot)


if __name__ == "__main__":
    main()
