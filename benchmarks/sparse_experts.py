"""A token's and a prompt's time in a mixture of experts, computing those chosen and them all.

    python -m benchmarks.sparse_experts [--dtype f32|bf16] [--stacked] [--batch N]
    python -m benchmarks.sparse_experts --compile TARGET

The model is a seeded random Mixtral with 2 of 32 experts. Both sides compile the same bundle's
programs, one of them without `ir/rewrite/experts.py`, and take turns.
`--compile` instead times the compiler on one of DeepSeek-V3's layers, in fp8.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.measuring import hloflow
from hloflow.ir.rewrite import experts
from hloflow.runtime import load, xla
from hloflow.runtime.generate.context import Context
from hloflow.runtime.targets.target import find_target
from tests.pipeline import plan_for

DTYPES = {"f32": "float32", "bf16": "bfloat16"}
CONFIG = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "num_local_experts": 32,
    "num_experts_per_tok": 2,
    "vocab_size": 2048,
}
LENGTH, STEPS = 256, 12


def save_model(folder: Path, dtype: str, stacked: bool) -> None:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**CONFIG))
    model.to(getattr(torch, dtype)).save_pretrained(folder, save_original_format=not stacked)


def decode(context: Context, tokens: np.ndarray) -> tuple[float, np.ndarray]:
    """Seconds a step, and the logits of them all."""
    start = time.perf_counter()
    logits = [context.step(ids, np.full_like(ids, slot)) for slot, ids in enumerate(tokens, 1)]
    return (time.perf_counter() - start) / len(tokens), np.array(logits, "float32")


def read(context: Context, tokens: np.ndarray) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    logits = context.start(tokens.T.tolist())
    return time.perf_counter() - start, np.array(logits, "float32")


def compare(scratch: Path, dtype: str, options: argparse.Namespace) -> None:
    source, bundle = scratch / "source", scratch / "bundle"
    save_model(source, DTYPES[dtype], options.stacked)
    os.environ["HLOFLOW_CACHE_DIR"] = str(scratch / "cache")
    hloflow(
        "convert", source, bundle, "--seq-len", LENGTH, "--batch", options.batch, "--no-validate"
    )
    tokens = np.random.default_rng(0).integers(CONFIG["vocab_size"], size=(LENGTH, options.batch))
    work = {"prompt": partial(read, tokens=tokens), "token": partial(decode, tokens=tokens[:STEPS])}
    sides, logits = {}, {}
    for name in ("sparse", "dense"):
        dense = name == "dense"
        if dense:  # The cache has the sparse executables under the same keys.
            os.environ["HLOFLOW_CACHE_DIR"] = str(scratch / "dense-cache")
        with mock.patch.object(experts, "speed_up") if dense else nullcontext():
            sides[name] = Context(load(str(bundle), executables=not dense))
            logits |= {(name, what): run(sides[name])[1] for what, run in work.items()}
    for what, run in work.items():
        rounds = [[run(side)[0] for side in sides.values()] for _ in range(options.rounds)]
        sparse, dense = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
        ours, theirs = logits["sparse", what], logits["dense", what]
        gap = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        print(f"{dtype:5} {what:6} {dense:8.1f} {sparse:9.1f} {sparse / dense:6.2f} {gap:14.1e}")


def compile_layer(scratch: Path, target: str) -> None:
    import transformers

    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "quantization_config": scheme}
    config = transformers.DeepseekV3Config(**sizes, architectures=["DeepseekV3ForCausalLM"])
    config.save_pretrained(scratch)
    made = plan_for(scratch, seq_len=LENGTH).programs
    for name in ("prefill", "decode"):
        [layer] = (each for each in made.functions[name].stages if each.name == "model.layers.0")
        start, busy = time.perf_counter(), time.process_time()
        built = xla.build_ahead(made.portable[layer.program], find_target(target))
        took = f"{time.perf_counter() - start:.1f} s, {time.process_time() - busy:.1f} CPU-s"
        print(f"{name:8} {took}, {len(built.raw):,} bytes, {built.memory}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, help="By default, both.")
    parser.add_argument("--stacked", action="store_true", help="Store all experts as one tensor.")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", metavar="TARGET")
    options = parser.parse_args()
    if options.compile:
        with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch:
            compile_layer(Path(scratch), options.compile)
        return
    print("type  of a   dense ms sparse ms  ratio logits differ by")
    for dtype in [options.dtype] if options.dtype else DTYPES:
        with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch:
            compare(Path(scratch), dtype, options)


if __name__ == "__main__":
    main()
