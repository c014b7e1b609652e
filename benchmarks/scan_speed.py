"""CPU time to scan, decode and store an export in hex text, beside the stock parser's to parse it.

    python -m benchmarks.scan_speed [--size 100m] [--folder DIR]

The goal is a ratio of at most 0.5. Each side runs in a fresh process, and imports aren't counted.
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import blake3
import xxhash
from jaxlib.mlir import ir

from benchmarks.export_files import SIZES, write_export
from hloflow.ir import mlir
from hloflow.spec.options import Options
from hloflow.spec.sizes import format_size
from hloflow.storage.cache import Cache
from hloflow.storage.formats.safetensors_format import encode_header
from hloflow.storage.fs import files
from hloflow.tasks.base.model import ReadRequest
from hloflow.tasks.sources.read.stablehlo.reader import read

_SMALL_MODULE = "func.func @f() { %0 = stablehlo.create_token : !stablehlo.token return }"


def _ours(path: Path) -> None:
    """Read the source, then write and hash its weights as the stream step does."""
    weights = read(ReadRequest(str(path), Options(), Cache(str(path.parent)))).weights
    digest = blake3.blake3()
    with files.create(f"{path}.safetensors") as writer:
        writer.write(encode_header(weights))
        for tensor in weights.values():
            checksum = xxhash.xxh3_128()
            for chunk in tensor.chunks():
                checksum.update(chunk)
                digest.update(chunk)
                writer.write(chunk)


def _stock(path: Path) -> None:
    with mlir.context():
        ir.Module.parseFile(str(path))


def _measured(work: Callable[[Path], None], path: Path) -> tuple[float, int]:
    with mlir.context():  # The bindings import each dialect's classes when they first meet it.
        module = ir.Module.parse(_SMALL_MODULE)
        list(mlir.walk(module.operation))
    start = time.process_time()
    work(path)
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return time.process_time() - start, int(peak) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description="Time reading hex text beside the stock parser.")
    parser.add_argument("--size", choices=SIZES, default="100m")
    parser.add_argument("--layers", type=int, help="in place of the size's")
    parser.add_argument("--folder", help="where to write the files")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    size = replace(SIZES[given.size], layers=given.layers or SIZES[given.size].layers)
    sides = {"hloflow: scan, decode, hash, store": _ours, "stock parser: parse": _stock}
    results: dict[str, list[tuple[float, int]]] = {name: [] for name in sides}
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        path = write_export(Path(folder, "model.mlir"), size, text=True)
        print(f"{format_size(path.stat().st_size)} of text; the best of {given.rounds} rounds")
        for _ in range(given.rounds):
            for name, work in sides.items():
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    results[name].append(pool.apply(_measured, (work, path)))
    for name, rounds in results.items():
        seconds, peak = min(rounds)
        print(f"{name:36} {seconds:6.2f} CPU-s  {format_size(peak):>10} resident at most")
    ours, stock = (min(rounds)[0] for rounds in results.values())
    print(f"ratio {ours / stock:.2f} (the goal is at most 0.5)")


if __name__ == "__main__":
    main()
