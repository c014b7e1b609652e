"""Convert random checkpoints of real shapes for cpu and tpu:v5e, validated, and delete them.

    python -m benchmarks.large_checkpoints [tinyllama-1.1b llama-2-7b llama-2-13b llama-3.1-70b:2]

`NAME:N` keeps N layers.
"""

from __future__ import annotations

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.checkpoint_files import checkpoint_bytes, write_checkpoint
from benchmarks.measuring import SHORT, TARGETS, discard, hloflow
from hloflow.spec.sizes import GIB, format_size

FLAGS = [SHORT, *(f"--target={target}" for target in TARGETS)]


def run(folder: Path, model: str, layers: int | None) -> None:
    size = checkpoint_bytes(model, layers)
    print(f"{model}{f', {layers} layers' if layers else ''}: {format_size(size)}", flush=True)
    if shutil.disk_usage(folder).free < 2 * size + 2 * GIB:
        print("  skipped: the disk has no room for it twice")
        return
    source, dest = write_checkpoint(folder / model, model, layers=layers), folder / "bundle"
    os.sync()
    converted = hloflow("convert", source, dest, *FLAGS)
    projected = hloflow("plan", source, *FLAGS).json["memory"]["total_bytes"]
    steps = converted.json["seconds"]
    print(f"  convert    {converted}  (projected {format_size(projected)})")
    print(f"  steps      {steps}; validation {converted.json['validation']['status']}", flush=True)
    discard(dest)
    discard(source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = ["tinyllama-1.1b", "llama-2-7b", "llama-2-13b", "llama-3.1-70b:2"]
    parser.add_argument("models", nargs="*", default=default)
    parser.add_argument("--folder", help="on the disk to use")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        os.environ["HLOFLOW_CACHE_DIR"] = f"{folder}/cache"
        for model, _, layers in (name.partition(":") for name in given.models):
            run(Path(folder), model, int(layers) if layers else None)


if __name__ == "__main__":
    main()
