"""How near `validate --endpoint` comes to its bound, on llama.cpp's server with SmolLM2-135M.

    python -m benchmarks.served_margins FOLDER PROGRAMS [BUNDLE ...]

PROGRAMS is the folder of `llama-server`. The bundles are of that model, and by default one is made.
"""

from __future__ import annotations

import shutil
import sys
import time
from pathlib import Path

import torch
import transformers

from benchmarks.llama_cpp import LlamaCpp, write_gguf
from benchmarks.measuring import hloflow
from hloflow.runtime.check.served import validate_served
from hloflow.spec.errors import ValidationError
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.text.documents import read_eval_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def later_checkpoint(folder: Path, out: Path, steps: int) -> Path:
    """After some steps of AdamW, at a rate that is usual for so small a model."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = (Path(read_eval_text.__code__.co_filename).parent / "calibration.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for window in ids.split(64, dim=1)[:steps]:
        model(window, labels=window).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.bfloat16().save_pretrained(out)
    shutil.copy(folder / "tokenizer.json", out)
    return out


def main(folder: Path, llama: LlamaCpp, bundles: list[str]) -> None:
    if not bundles:
        bundles = [str(folder / "bundle")]
        hloflow("convert", MODEL, bundles[0])
    hloflow("export", bundles[0], export := folder / "export", "--to=huggingface", "--overwrite")
    right = write_gguf(export, folder / "right.gguf")
    later = write_gguf(later_checkpoint(export, folder / "later", 10), folder / "later.gguf")
    yarn = "--rope-scaling", "yarn", "--rope-scale", 4, "--yarn-orig-ctx", 2048
    engines = {
        "the export, in bf16": (right,),
        "quantised to Q8_0": (llama.quantise(right, "Q8_0"),),
        "ten steps later": (later,),
        "RoPE base 10,000": (right, "--rope-freq-base", 10_000),
        "RoPE base 130,000": (right, "--rope-freq-base", 130_000),
        "RoPE base 500,000": (right, "--rope-freq-base", 500_000),
        "YaRN, by 4": (right, *yarn),
    }
    for name, words in engines.items():
        with llama.serving(*words) as url:
            for bundle in bundles:
                start = time.perf_counter()
                try:
                    report = validate_served(Bundle.open(bundle), url, None).model_dump()
                except ValidationError as error:
                    report = error.details
                shares = (
                    f"{t['name']} {t['error']:.3f} of {t['bound']:.3f}" for t in report["texts"]
                )
                seconds = f"{time.perf_counter() - start:.1f} s"
                print(
                    f"{name:20} {Path(bundle).name:8} {report['status']}",
                    *shares,
                    seconds,
                    sep="; ",
                )


if __name__ == "__main__":
    main(Path(sys.argv[1]), LlamaCpp(Path(sys.argv[2])), sys.argv[3:])
