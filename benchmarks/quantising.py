"""`--quantize` beside llama.cpp: size, divergence on the same tokens, and decode speed.

    python -m benchmarks.quantising LLAMA_CPP_BIN [--text FILE] [--folder PATH]

The held-out text is by default the language reference that comes with Python. Each side is scored
as llama.cpp scores: on the second half of each window, against its own run of the original weights.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks import decode_speed
from benchmarks.llama_cpp import WINDOW, LlamaCpp, write_gguf
from benchmarks.measuring import hloflow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = {
    "bf16": (),
    "int8": ("--quantize", "int8"),
    "int8-f32": ("--quantize", "int8", "--dtype", "f32"),
    "fp8": ("--quantize", "fp8"),
    "int4": ("--quantize", "int4"),
}
THEIRS = ("Q8_0", "Q4_K_M")
SCORED = slice(WINDOW // 2, WINDOW - 1)
NEW_TOKENS = 64


def mean_kls(checkpoint: Path, bundles: dict[str, Path], windows: np.ndarray) -> dict[str, float]:
    import torch
    import transformers

    from hloflow.runtime import load

    original = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    loaded, found = {name: load(str(path)) for name, path in bundles.items()}, {}
    for ids in windows[:, None].astype(np.int64):
        with torch.no_grad():
            theirs = original(torch.from_numpy(ids)).logits[0, SCORED].double().log_softmax(-1)
        for name, bundle in loaded.items():
            logits = bundle(input_ids=ids)["logits"][0, SCORED].astype(np.float64)
            apart = theirs - torch.from_numpy(logits).log_softmax(-1)
            found.setdefault(name, []).append(float((theirs.exp() * apart).sum(-1).mean()))
    return {name: statistics.mean(each) for name, each in found.items()}


def rates(bundles: dict[str, Path], files: dict[str, Path], peer: LlamaCpp, rounds: int) -> dict:
    """Tokens a second. The sides take turns, each in a process of its own."""
    context, pipes, found = multiprocessing.get_context("spawn"), {}, {}
    for name, path in bundles.items():
        pipes[name], far = context.Pipe()
        side = functools.partial(decode_speed.ours, str(path))
        context.Process(target=decode_speed.serve, args=(side, far), daemon=True).start()
    for _ in range(rounds + 1):  # The first only warms up.
        for name, pipe in pipes.items():
            pipe.send(([6403, 1980, 253, 655], NEW_TOKENS))
            found.setdefault(name, []).append(pipe.recv()[2])
        for name, file in files.items():
            found.setdefault(name, []).append(peer.tokens_a_second(file, NEW_TOKENS))
    for pipe in pipes.values():
        pipe.send(None)
    return {name: statistics.median(each[1:] or each) for name, each in found.items()}


def main() -> None:
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("programs", type=Path, help="the folder of llama-quantize and the others")
    parser.add_argument("--text", type=Path, action="append", help="repeatable")
    parser.add_argument("--windows", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=OURS, action="append")
    parser.add_argument("--folder", help="Keep the bundles here, for the next run.")
    given = parser.parse_args()
    checkpoint = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch:
        folder, peer = Path(given.folder or scratch), LlamaCpp(given.programs)
        bundles = {name: folder / name for name in given.only or OURS}
        sizes = {
            name: hloflow("convert", MODEL, path, *OURS[name]).json["weight_bytes"]
            for name, path in bundles.items()
        }
        plain = write_gguf(checkpoint, Path(scratch, "BF16.gguf"))
        files = {"BF16": plain} | {kind: peer.quantise(plain, kind) for kind in THEIRS}
        sizes |= {name: file.stat().st_size for name, file in files.items()}
        (reference := Path(scratch, "reference.txt")).write_text("\n".join(topics.values()))
        kls = []
        for text in given.text or [reference]:
            windows = peer.record(plain, text, given.windows, base := Path(scratch, "base"))
            theirs = {kind: peer.mean_kl(files[kind], base) for kind in THEIRS}
            kls.append(mean_kls(checkpoint, bundles, windows) | theirs)
        speeds = rates(bundles, files, peer, given.rounds) if given.rounds else {}
    for name, size in sizes.items():
        base = "BF16" if name in files else next(iter(bundles))
        apart = ", ".join(f"{each[name]:.5f}" for each in kls if name in each)
        speed = speeds and f"{speeds[name]:5.1f} tokens/s ({speeds[name] / speeds[base]:.2f}x)"
        size = f"{size / 1e6:6.2f} MB ({size / sizes[base]:.3f}x)"
        print(f"{name:9} {size}  {speed or ''}  mean KL {apart}")


if __name__ == "__main__":
    main()
