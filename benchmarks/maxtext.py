"""Convert MaxText's own export with an Orbax checkpoint, beside the same model unstacked.

    python -m benchmarks.maxtext PYTHON [--model llama3-8b] [--tokens 128]

PYTHON is the interpreter of an environment that has MaxText. The weights are seeded, in bf16.
"""

from __future__ import annotations

import argparse
import math
import os
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.measuring import Measured, discard, hloflow
from hloflow.spec.sizes import GIB, MIB, format_size

EXPORTER = Path(__file__).parents[1] / "examples/maxtext_export.py"
FORMS = {
    "unstacked": (False, 2 * GIB),
    "stacked, chunks of 256 MiB": (True, 256 * MIB),
    "stacked, chunks of 2 GiB": (True, 2 * GIB),
}


def write_checkpoint(export: Path, dest: Path, chunk_bytes: int) -> None:
    """Orbax saves it as MaxText does. Each weight is its own part of one array of noise."""
    import jax
    import ml_dtypes
    import numpy as np
    import orbax.checkpoint as ocp

    from hloflow.storage.tensors.lazy import aligned_empty

    exported = jax.export.deserialize(bytearray(export.read_bytes()))
    shapes = jax.tree.unflatten(exported.in_tree, exported.in_avals)[0][0]
    leaves, random = jax.tree.leaves(shapes), np.random.default_rng(0)
    pool = aligned_empty((max(math.prod(a.shape) for a in leaves) + 64 * len(leaves),), "bfloat16")
    for start in range(0, len(pool), 1 << 24):
        part = pool[start : start + (1 << 24)]
        part[...] = random.standard_normal(len(part), np.float32) * 0.02
    starts = iter(range(0, len(pool), 64))

    def draw(path: object, like: jax.ShapeDtypeStruct) -> jax.Array:
        weight = pool[(start := next(starts)) : start + math.prod(like.shape)].reshape(like.shape)
        is_scale = "scale" in jax.tree_util.keystr(path)
        return jax.device_put((weight + 1).astype(ml_dtypes.bfloat16) if is_scale else weight)

    tree = {"params": jax.tree_util.tree_map_with_path(draw, shapes)}
    each = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk_bytes), tree)
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, save_concurrent_gb=4)
    saving = ocp.args.PyTreeSave(tree, save_args=each, ocdbt_target_data_file_size=chunk_bytes)
    ocp.Checkpointer(handler).save(dest, args=saving)


def run(folder: Path, python: str, settings: list[str], chunk_bytes: int) -> Measured:
    export, checkpoint, dest = folder / "model.jaxexport", folder / "ckpt", folder / "bundle"
    subprocess.run([python, EXPORTER, export, *settings], check=True, capture_output=True)
    with ProcessPoolExecutor(1) as apart:  # Its memory is gone before the job starts.
        apart.submit(write_checkpoint, export, checkpoint, chunk_bytes).result()
    os.sync()
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        os.environ["HLOFLOW_CACHE_DIR"] = cache
        targets = "--target=cpu", "--target=cuda:h100"
        converted = hloflow("convert", export, dest, "--checkpoint", checkpoint, *targets)
    discard(dest)
    discard(checkpoint)
    return converted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python")
    parser.add_argument("--model", default="llama3-8b")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--folder", help="on the disk to use")
    given = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", DECOUPLE_GCLOUD="TRUE")
    first = None
    for name, (stacked, chunk_bytes) in FORMS.items():
        settings = [f"model_name={given.model}", "weight_dtype=bfloat16", f"scan_layers={stacked}"]
        settings += [f"max_target_length={given.tokens}", "max_prefill_predict_length=8"]
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            converted = run(Path(folder), given.python, settings, chunk_bytes)
        result, first = converted.json, first or converted.seconds
        print(
            f"{name:28} {converted}  {converted.seconds / first:.2f} times the first; "
            f"{format_size(result['weight_bytes'])} in {result['stages']} stages from "
            f"{result['programs']} programs; validation {result['validation']['status']}\n"
            f"{'':28} {result['seconds']}",
            flush=True,
        )


if __name__ == "__main__":
    main()
