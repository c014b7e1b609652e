"""Validation alone, beside one plain streamed PyTorch f32 pass on the same input.

    python -m benchmarks.validation_speed [llama-2-7b]

Inside `convert` the reference shares the cores with streaming and compiling, so its time there
isn't its cost. `validate --against` makes the same checks with nothing beside it.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.checkpoint_files import write_checkpoint
from benchmarks.measuring import SHORT, hloflow, measure, warm
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.steps.validate.cases import make_cases


def run(folder: Path, model: str) -> None:
    source, dest = write_checkpoint(folder / model, model), folder / "bundle"
    hloflow("convert", source, dest, SHORT, "--no-validate")
    warm(source)
    ours = hloflow("validate", dest, "--against", source)
    print(f"{model}: validation {ours}  {ours.json['status']}", flush=True)

    # The baseline gets validation's input, its padded and unpadded sets, as one batch.
    cases = make_cases(Bundle.open(dest).manifest.functions, Options())
    inputs = {name: np.concatenate([c.inputs[name] for c in cases]) for name in cases[0].inputs}
    np.savez(batch := folder / "inputs.npz", **inputs)
    warm(source)
    baseline = measure(sys.executable, "-m", "benchmarks.plain_forward", source, batch)
    plain = baseline.json["forward_seconds"]
    print(f"  {ours.seconds / plain:.2f}x a plain f32 pass of {plain:.1f} s")
    print(f"  {ours.seconds / baseline.seconds:.2f}x its whole process, {baseline.seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="llama-2-7b")
    parser.add_argument("--folder", help="on the disk to use")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        os.environ["HLOFLOW_CACHE_DIR"] = f"{folder}/cache"
        run(Path(folder), given.model)


if __name__ == "__main__":
    main()
