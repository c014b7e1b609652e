"""`export --to huggingface` beside `cp`, and the whole way from two ranks' files beside peers.

    python -m benchmarks.huggingface_export llama-2-7b [--quantize int8]
    python -m benchmarks.huggingface_export tinyllama-1.1b --peers PYTHON

PYTHON is the interpreter of an environment that has llmcompressor.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.checkpoint_files import MODELS, write_checkpoint
from benchmarks.measuring import SHORT, cp_and_sync, discard, hloflow, measure, warm
from benchmarks.shipped_formats import as_distributed

_CONSOLIDATE = """
import sys
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(sys.argv[1], sys.argv[2])
"""
_COMPRESS = """
import sys, tokenizers, torch, transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
ranks, whole, out = sys.argv[1:]
model = transformers.LlamaForCausalLM.from_pretrained(
    None, config=transformers.AutoConfig.from_pretrained(ranks), dtype="bfloat16",
    state_dict=torch.load(whole, mmap=True)["model"],
)
model.config._name_or_path = model.name_or_path = ranks
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
oneshot(
    model=model, processor=transformers.PreTrainedTokenizerFast(tokenizer_object=words),
    recipe=QuantizationModifier(targets="Linear", scheme="W8A16", ignore=["lm_head"]),
)
model.save_pretrained(out, save_compressed=True)
"""
_TO = "--to=huggingface"


def beside_cp(folder: Path, source: Path, flags: list[str]) -> None:
    hloflow("convert", source, bundle := folder / "bundle", SHORT, "--forward-only", *flags)
    discard(source)
    for how in (["--no-validate"], ["--no-validate"], []):
        floor = cp_and_sync(bundle / "weights", folder / "copy")
        warm(bundle / "weights")
        done = hloflow("export", bundle, folder / "export", _TO, *how)
        ratio = f"{done.seconds / floor:.2f}x cp + sync ({floor:.1f} s)"
        print(f"export, check {done.json['validation']:8} {done}  {ratio}", flush=True)
        discard(folder / "export")


def whole_way(folder: Path, source: Path, python: str) -> None:
    ranks = as_distributed(source, folder / "ranks")
    discard(source)
    for name, how in (("checked", []), ("unchecked", ["--no-validate", "--target=none"])):
        os.environ["HLOFLOW_CACHE_DIR"] = str(folder / f"cache-{name}")
        warm(ranks)
        flags = SHORT, "--forward-only", "--quantize=int8", *how
        print(f"{name:9} convert     {hloflow('convert', ranks, folder / 'bundle', *flags)}")
        done = hloflow("export", folder / "bundle", folder / "export", _TO, *how[:1])
        print(f"{name:9} export      {done}", flush=True)
        discard(folder / "bundle")
        discard(folder / "export")
    warm(ranks)
    offline, whole = ("unshare", "--net", "--map-root-user", python, "-c"), folder / "whole.pt"
    print(f"PyTorch   consolidate {measure(*offline, _CONSOLIDATE, ranks, whole)}", flush=True)
    print(f"llm-compressor        {measure(*offline, _COMPRESS, ranks, whole, folder / 'theirs')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--quantize")
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--folder", help="on the disk to use")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as scratch:
        os.environ["HLOFLOW_CACHE_DIR"] = f"{scratch}/cache"
        source = write_checkpoint(Path(scratch, "bf16"), given.model, layers=given.layers)
        if given.peers:
            whole_way(Path(scratch), source, given.peers)
        else:
            flags = [f"--quantize={given.quantize}"] if given.quantize else []
            beside_cp(Path(scratch), source, flags)


if __name__ == "__main__":
    main()
