"""Export a bundle of over 4 GB, checked, and compare the peak memory with the model's size.

    python -m benchmarks.savedmodel_memory [--layers 10] [--to savedmodel --to orbax]

The model is Llama-2-7B's shape with random weights. It needs twice its size of disk.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.checkpoint_files import checkpoint_bytes, write_checkpoint
from benchmarks.measuring import discard, hloflow
from hloflow.spec.sizes import format_size

MODEL = "llama-2-7b"


def run(folder: Path, layers: int, formats: list[str]) -> bool:
    """Whether each export took less than half the model's size."""
    size, bundle = checkpoint_bytes(MODEL, layers), folder / "bundle"
    print(f"{MODEL}, {layers} layers: {format_size(size)}", flush=True)
    source = write_checkpoint(folder / MODEL, MODEL, layers=layers)
    hloflow("convert", source, bundle, "--seq-len", 16, "--workers", 1)
    discard(source)
    shares = []
    for name in formats:
        made = hloflow("export", bundle, folder / name, "--to", name)
        shares.append(made.peak_bytes / size)
        print(f"  {name:10} {made}  {shares[-1]:.0%} of its size")
        print(f"    validation {made.json['validation']}: {made.json['checked']}", flush=True)
        discard(folder / name)
    return max(shares) < 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=10)
    parser.add_argument("--to", action="append", choices=["savedmodel", "orbax"])
    parser.add_argument("--folder", help="on the disk to use")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        os.environ["HLOFLOW_CACHE_DIR"] = f"{folder}/cache"
        if not run(Path(folder), given.layers, given.to or ["savedmodel"]):
            sys.exit("an export took half the model's size or more")


if __name__ == "__main__":
    main()
