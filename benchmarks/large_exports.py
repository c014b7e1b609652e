"""Convert LLaMA-shaped StableHLO exports with inline weights, validated, and delete them.

python -m benchmarks.large_exports [7b-tenth 7b 1b-text 1b-scanned]
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.export_files import SIZES, write_export
from benchmarks.measuring import discard, hloflow, measure
from benchmarks.stream_speed import compare
from hloflow.spec.sizes import format_size
from hloflow.tasks.base.process.memory import total_bytes

EXPORTS = {
    "7b-tenth": (replace(SIZES["7b"], layers=2), {}),
    "7b": (SIZES["7b"], {}),
    "1b-text": (SIZES["1b"], {"text": True}),
    "1b-scanned": (SIZES["1b"], {"scanned": True}),
}
_STOCK_PARSE = """
import sys, time
from hloflow.ir import mlir
with mlir.context():
    module = mlir.parse(open(sys.argv[1], "rb").read())
    time.sleep(0.5)
"""


def run(folder: Path, name: str) -> None:
    dimensions, form = EXPORTS[name]
    source, dest = write_export(folder / name, dimensions, **form), folder / "bundle"
    size = source.stat().st_size
    print(f"{name}: {format_size(size)}", flush=True)
    converted = hloflow("convert", source, dest)
    result = converted.json
    print(f"  convert       {converted}  validation {result['validation']['status']}")
    print(f"  steps         {result['seconds']}")
    print(f"  stages        {result['stages']}, from {result['programs']} programs")
    discard(dest)
    if 2.5 * size < 0.7 * total_bytes():
        print(f"  stock parser  {measure(sys.executable, '-c', _STOCK_PARSE, source)}", flush=True)
    else:
        print("  stock parser  not run: twice this file is more than the machine's memory")
    if name == "7b":
        compare(source, ("safetensors",), rounds=2)
    discard(source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("exports", nargs="*", default=list(EXPORTS))
    parser.add_argument("--folder", help="on the disk to use")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        os.environ.update(HLOFLOW_CACHE_DIR=f"{folder}/cache", JAX_PLATFORMS="cpu")
        for name in given.exports:
            run(Path(folder), name)


if __name__ == "__main__":
    main()
