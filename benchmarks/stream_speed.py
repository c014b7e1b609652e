"""The streaming step beside `cp` + `sync` of the same files, and beside what users do instead.

    python -m benchmarks.stream_speed [--model llama-2-7b]

Each side gets a fresh process and the same page cache, and the sides alternate.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.measuring import cp_and_sync, discard, measure, warm
from hloflow.spec.options import Options
from hloflow.spec.sizes import format_size

STORES = ("safetensors", "zarr")
OTHERS = ("safetensors load + save", "zarr-python", "Orbax")


def _stream(store: str, source: Path, dest: Path) -> float:
    """The flow's stream tasks, as many at once as its local cluster runs."""
    from hloflow.tasks.base.job import Job
    from hloflow.tasks.base.process import child
    from hloflow.tasks.base.process.memory import local_workers
    from hloflow.tasks.sources.transform.pipeline import read_model
    from hloflow.tasks.steps.dest.workspace import claim
    from hloflow.tasks.steps.plan.planner import make_plan
    from hloflow.tasks.steps.stream import stream_shard

    job = Job.prepare(str(source), Options(store=store, no_validate=True))
    plan = make_plan(read_model(job), job)
    child.stop_idle()
    with (
        claim(str(dest), plan) as held,
        ThreadPoolExecutor(2 * local_workers(job.options)[0]) as pool,
    ):
        start = time.perf_counter()
        list(pool.map(lambda shard: stream_shard(shard, plan.job.options, held), plan.shards))
        return time.perf_counter() - start


def _instead(tool: str, source: Path, dest: Path) -> float:
    """As each library's own documentation would have it. Imports aren't timed."""
    import ml_dtypes  # noqa: F401
    from safetensors.numpy import load_file, save_file

    def load() -> dict[str, Any]:
        return {k: v for file in source.glob("*.safetensors") for k, v in load_file(file).items()}

    if tool == "Orbax":
        import orbax.checkpoint
    elif tool == "zarr-python":
        import zarr
    start = time.perf_counter()
    if tool == "Orbax":
        with orbax.checkpoint.StandardCheckpointer() as checkpointer:
            checkpointer.save(dest, load())
    elif tool == "zarr-python":
        group = zarr.open_group(dest, mode="w")
        for name, array in load().items():
            group.create_array(name, data=array, compressors=None)
    else:
        dest.mkdir()
        save_file(load(), dest / "model.safetensors")
    os.sync()
    return time.perf_counter() - start


def compare(source: Path, sides: tuple[str, ...], rounds: int) -> None:
    dest = source.with_name("copy")
    size = sum(file.stat().st_size for file in ([source] if source.is_file() else source.iterdir()))
    cp_and_sync(source, dest)  # The first write to fresh disk blocks can be several times slower.
    floors: list[float] = []
    results: dict[str, list[tuple[float, int]]] = {side: [] for side in sides}
    for _ in range(rounds):
        floors.append(cp_and_sync(source, dest))
        for side in sides:
            warm(source)
            run = measure(sys.executable, "-m", __spec__.name, "--side", side, source, dest)
            results[side].append((float(run.stdout), run.peak_bytes))
            discard(dest)
    floor = statistics.median(floors)
    print(f"{source.name}, {format_size(size)}; medians of {rounds} rounds")
    print(f"  {'cp + sync':28}{floor:6.1f} s  ({min(floors):.1f} to {max(floors):.1f})")
    for side, runs in results.items():
        seconds, peak = (statistics.median(column) for column in zip(*runs, strict=True))
        name = f"hloflow into {side}" if side in STORES else side
        print(
            f"  {name:28}{seconds:6.1f} s  {seconds / floor:5.2f}x  {format_size(peak):>10}",
            flush=True,
        )


def main() -> None:
    if sys.argv[1:2] == ["--side"]:
        side, source, dest = sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4])
        print((_stream if side in STORES else _instead)(side, source, dest))
        return
    from benchmarks.checkpoint_files import MODELS, write_checkpoint

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="tinyllama-1.1b")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure")
    given = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        os.environ["HLOFLOW_CACHE_DIR"] = f"{folder}/cache"
        # The other tools hold the model in memory, so they run at the size that they survive.
        for model in dict.fromkeys(["tinyllama-1.1b", given.model]):
            source = write_checkpoint(Path(folder, model), model)
            compare(source, STORES + OTHERS * (model == "tinyllama-1.1b"), given.rounds)
            discard(source)


if __name__ == "__main__":
    main()
