"""Compile real shapes for every target with no device, plan a 70B, and time what staging costs.

    python -m benchmarks.devices [targets] [fit] [depth] [staging]

Only `staging` needs weights: it downloads SmolLM2-135M-Instruct. Each ratio's two sides are
measured in the same run.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.checkpoint_files import write_checkpoint
from benchmarks.measuring import hloflow
from hloflow.runtime import load, xla
from hloflow.runtime.targets import TARGETS
from hloflow.spec.options import Options
from hloflow.spec.sizes import format_size
from hloflow.tasks.job import Job
from hloflow.tasks.memory import cores
from hloflow.tasks.plan import make_plan
from hloflow.tasks.read import read

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 25


def _config(folder: Path, model: str, layers: int | None = None) -> Path:
    return write_checkpoint(folder / f"{model}-{layers}", model, layers=layers, config_only=True)


def _fullest(plan: dict[str, Any]) -> str:
    (fit,) = plan["fits"]
    load = min(fit["loads"], key=lambda load: load["headroom_bytes"] or 0)
    parts = ("weight", "temporary", "headroom")
    return ", ".join(f"{p} {format_size(load[f'{p}_bytes'])}" for p in parts if load[f"{p}_bytes"])


def targets(folder: Path) -> None:
    print("Llama-2-7B, `plan --compile` from start to exit, with its export cached")
    source = _config(folder, "llama-2-7b")
    hloflow("plan", source)
    for name, target in TARGETS.items():
        if not target.installed:
            print(f"  {name:10} skipped: its compiler isn't installed")
            continue
        planned = hloflow("plan", source, "--target", name, "--compile")
        print(f"  {name:10} {planned.seconds:5.1f} s  {_fullest(planned.json)}", flush=True)


def fit(folder: Path) -> None:
    print("Llama-2-70B, from its config")
    source = _config(folder, "llama-2-70b")
    hloflow("plan", source)
    for name in ("tpu:v5e", "cuda:h100"):
        planned = hloflow("plan", source, "--target", name, "--devices", "auto")
        layout, hosts = planned.json["layout"], planned.json["fits"][0]["hosts"]
        print(
            f"  {name:10} {planned.seconds:5.1f} s  {layout['devices']} devices in groups of "
            f"{layout['tensor_parallel']} on {hosts} host(s); fullest: {_fullest(planned.json)}"
        )
        words = ["plan", str(source), "--target", name, "--devices", "1", "--json"]
        refused = subprocess.run(
            [sys.executable, "-m", "hloflow.cli", *words], capture_output=True, text=True
        )
        print(f"    on one: exit {refused.returncode}: {json.loads(refused.stdout)['error']}")
        sys.stdout.flush()


def _compile_seconds(folder: Path, layers: int, stages: int | None) -> tuple[float, float]:
    """Wall and CPU seconds to compile all of a plan's programs, side by side as `convert` does."""
    options = Options(target=["tpu:v5e"], stages=stages)
    job = Job.prepare(str(_config(folder, "llama-2-7b", layers)), options)
    plan = make_plan(read(job, weightless=True), job)
    wall, cpu = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(lambda job: xla.compile_ahead(job.program, job.target), plan.compile_jobs))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    programs = len(plan.compile_jobs)
    print(f"  {layers} layers, {programs} program(s): {wall:6.1f} s, {cpu:6.1f} CPU-s", flush=True)
    return wall, cpu


def depth(folder: Path) -> None:
    print("Compiling Llama-2-7B's shapes for tpu:v5e")
    nothing = b"func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> { return %x : tensor<8xf32> }"
    xla.compile_ahead(nothing, TARGETS["tpu:v5e"])  # Loading libtpu counts for neither side.
    staged, deep = _compile_seconds(folder, 32, None), _compile_seconds(folder, 80, None)
    whole = _compile_seconds(folder, 32, 1)
    for title, ours, baseline in (
        ("80 / 32 layers", deep, staged),
        ("staged / whole", staged, whole),
    ):
        print(f"  {title}: {ours[0] / baseline[0]:.2f}x, in CPU time {ours[1] / baseline[1]:.2f}x")


def staging(folder: Path) -> None:
    print(f"{SMALL_MODEL}, one forward pass of 128 tokens on the CPU: the median of {ROUNDS}")
    ids = np.random.default_rng(0).integers(0, 49152, (1, 128))
    bundles = {}
    for title, flags in (("staged", ()), ("one stage", ("--stages", 1))):
        hloflow("convert", SMALL_MODEL, folder / title, "--no-validate", *flags)
        bundles[title] = load(folder / title)
        bundles[title](input_ids=ids)
    seconds: dict[str, list[float]] = {title: [] for title in bundles}
    for _ in range(ROUNDS):  # Alternating, so that both see the same machine.
        for title, bundle in bundles.items():
            start = time.perf_counter()
            bundle(input_ids=ids)
            seconds[title].append(time.perf_counter() - start)
    staged, whole = map(statistics.median, seconds.values())
    print(f"  staged {1e3 * staged:.0f} ms, one stage {1e3 * whole:.0f} ms: {staged / whole:.2f}x")


def main() -> None:
    sections = {section.__name__: section for section in (targets, fit, depth, staging)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="|".join(sections))
    chosen = parser.parse_args().sections or list(sections)
    if unknown := set(chosen) - set(sections):
        parser.error(f"there is no section {min(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HLOFLOW_CACHE_DIR"] = f"{folder}/cache"
        for name in chosen:
            sections[name](Path(folder))


if __name__ == "__main__":
    main()
