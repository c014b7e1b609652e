"""What a long context costs a job, and a device.

    python -m benchmarks.long_context [job] [wide] [fit]

`job` converts SmolLM2 at 2048 tokens and at 128, validated, each from an empty cache. `wide`
converts two layers of Llama-3.1-8B at 8192. `fit` asks the compiler about all of it at 131,072.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.checkpoint_files import write_checkpoint
from benchmarks.measuring import discard, hloflow
from hloflow.spec.sizes import format_size

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3


def convert(source, folder, *flags):
    with tempfile.TemporaryDirectory(dir=folder) as os.environ["HLOFLOW_CACHE_DIR"]:
        run = hloflow("convert", source, folder / "bundle", *flags)
    assert run.json["validation"]["targets"] == {"cpu": "run and passed"}
    discard(folder / "bundle")
    print(f"  {' '.join(flags):32} {run}  {run.json['seconds']}", flush=True)
    return run


def job(folder):
    source = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    for dtype in ("f32", "bf16"):
        ratios = []
        for _ in range(ROUNDS):
            flags = ((f"--dtype={dtype}", f"--seq-len={length}") for length in (128, 2048))
            short, long = (convert(source, folder, *each) for each in flags)
            ratios.append(round(long.seconds / short.seconds, 2))
        print(f"SmolLM2 in {dtype}, 2048 / 128: {statistics.median(ratios)} of {ratios}")


def wide(folder):
    print("two layers of Llama-3.1-8B")
    source = write_checkpoint(folder / "source", "llama-3.1-8b", layers=2)
    convert(source, folder, "--seq-len=8192")
    discard(source)


def fit(folder):
    os.environ["HLOFLOW_CACHE_DIR"] = f"{folder}/cache"
    source = write_checkpoint(folder / "source", "llama-3.1-8b", config_only=True)
    flags = "--seq-len=131072", "--target=cuda:h100", "--devices=auto", "--no-validate"
    planned = hloflow("plan", source, *flags)
    [load] = planned.json["fits"][0]["loads"]
    sizes = (f"{key} {format_size(load[key])}" for key in load if key.endswith("_bytes"))
    print(f"Llama-3.1-8B at 131,072 on one H100 ({planned.seconds:.0f} s): {', '.join(sizes)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["job", "wide", "fit"])
    parser.add_argument("--folder", help="on the disk to use")
    given = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    for part in given.parts:
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            {"job": job, "wide": wide, "fit": fit}[part](Path(folder))


if __name__ == "__main__":
    main()
