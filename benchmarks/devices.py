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
from benchmarks.measuring import SHORT, hloflow
from hloflow.runtime import load, xla
from hloflow.runtime.targets.target import TARGETS, Target
from hloflow.spec.options import Options
from hloflow.spec.sizes import format_size
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.process.memory import cores
from hloflow.tasks.sources.transform.pipeline import read_model
from hloflow.tasks.steps.plan.planner import make_plan

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 25
COMPILE_ROUNDS = 5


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
    hloflow("plan", source, SHORT)
    for name, target in TARGETS.items():
        if not target.installed:
            print(f"  {name:10} skipped: its compiler isn't installed")
            continue
        planned = hloflow("plan", source, SHORT, "--target", name, "--compile")
        print(f"  {name:10} {planned.seconds:5.1f} s  {_fullest(planned.json)}", flush=True)


def fit(folder: Path) -> None:
    print("Llama-2-70B, from its config")
    source = _config(folder, "llama-2-70b")
    hloflow("plan", source, SHORT)
    for name in ("tpu:v5e", "cuda:h100"):
        planned = hloflow("plan", source, SHORT, "--target", name, "--devices", "auto")
        layout, hosts = planned.json["layout"], planned.json["fits"][0]["hosts"]
        print(
            f"  {name:10} {planned.seconds:5.1f} s  {layout['devices']} devices in groups of "
            f"{layout['tensor_parallel']} on {hosts} host(s); fullest: {_fullest(planned.json)}"
        )
        words = ["plan", str(source), SHORT, "--target", name, "--devices", "1", "--json"]
        refused = subprocess.run(
            [sys.executable, "-m", "hloflow.cli", *words], capture_output=True, text=True
        )
        print(f"    on one: exit {refused.returncode}: {json.loads(refused.stdout)['error']}")
        sys.stdout.flush()


def _programs(folder: Path, target: Target, layers: int, stages: int | None) -> list[bytes]:
    options = Options(target=[target.name], stages=stages, seq_len=128)
    job = Job.prepare(str(_config(folder, "llama-2-7b", layers)), options)
    return [work.program for work in make_plan(read_model(job, weightless=True), job).compile_jobs]


def _compile_seconds(programs: list[bytes], target: Target) -> float:
    """Side by side, as `convert` compiles them."""
    start = time.perf_counter()
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(lambda program: xla.build_ahead(program, target), programs))
    return time.perf_counter() - start


def depth(folder: Path) -> None:
    nothing = b"func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> { return %x : tensor<8xf32> }"
    cases = {"32 layers": (32, None), "80 layers": (80, None), "32, whole": (32, 1)}
    for target in (TARGETS["tpu:v5e"], TARGETS["cuda:h100"]):
        print(f"Compiling Llama-2-7B's shapes for {target.name}: the median of {COMPILE_ROUNDS}")
        if not target.installed:
            print("  skipped: its compiler isn't installed")
            continue
        xla.build_ahead(nothing, target)  # Loading the compiler counts for no side.
        programs = {title: _programs(folder, target, *case) for title, case in cases.items()}
        rounds = [  # Alternating, so that all see the same machine.
            [_compile_seconds(each, target) for each in programs.values()]
            for _ in range(COMPILE_ROUNDS)
        ]
        times = list(zip(*rounds, strict=True))
        staged, deep, whole = medians = list(map(statistics.median, times))
        for title, median, each in zip(cases, medians, times, strict=True):
            spread = f"{min(each):.1f} to {max(each):.1f}"
            print(f"  {title}, {len(programs[title])} program(s): {median:5.1f} s ({spread})")
        same = "the same" if set(programs["32 layers"]) == set(programs["80 layers"]) else "other"
        print(f"  80 / 32 layers: {deep / staged:.2f}x, of {same} programs")
        print(f"  staged / whole: {staged / whole:.2f}x", flush=True)


def staging(folder: Path) -> None:
    print(f"{SMALL_MODEL}, one forward pass of 128 tokens on the CPU: the median of {ROUNDS}")
    ids = np.random.default_rng(0).integers(0, 49152, (1, 128))
    bundles = {}
    for title, flags in (("staged", ()), ("one stage", ("--stages", 1))):
        hloflow("convert", SMALL_MODEL, folder / title, SHORT, "--no-validate", *flags)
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
