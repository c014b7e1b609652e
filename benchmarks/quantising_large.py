"""A large model converted as it is, and then with `--quantize` and its comparison on 1,024 tokens.

python -m benchmarks.quantising_large [llama-2-7b] [--layers N] [--scheme int8] [--folder PATH]
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.checkpoint_files import MODELS, write_checkpoint
from benchmarks.measuring import SHORT, discard, hloflow, warm

WORDS = [f"word{number}" for number in range(1025)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", choices=MODELS, default="llama-2-7b")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--scheme", default="int8")
    parser.add_argument("--folder", help="on the disk to use")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as scratch:
        folder, plain = Path(scratch), None
        source = write_checkpoint(folder / "bf16", given.model, layers=given.layers)
        words = Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, WORDS[0]))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
        (text := folder / "text").write_text(" ".join(WORDS))
        # Random weights predict nothing, so what rounding costs them says nothing either.
        asked = "--quantize", given.scheme, "--eval-text", text, "--max-kl", 100
        for name, flags in (("plain", ()), (given.scheme, asked)):
            os.environ["HLOFLOW_CACHE_DIR"] = f"{scratch}/cache-{name}"
            warm(source)
            done = hloflow("convert", source, folder / "bundle", SHORT, *flags)
            plain, made = plain or done, done.json
            ratio, status = done.seconds / plain.seconds, made["validation"]["status"]
            print(f"{name:6} {done}  {ratio:.2f}x  {status}  {made['seconds']}", flush=True)
            discard(folder / "bundle")
        print(f"{made['quality']['tokens']} tokens, mean KL {made['quality']['mean_kl']:.3g}")


if __name__ == "__main__":
    main()
