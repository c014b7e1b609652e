"""The time from the start of a process to its first token, beside transformers' on the same cores.

    python -m benchmarks.first_token [--model NAME] [--dtype f32|bf16] [--folder PATH]

The sides take turns, with their files in the page cache. Both are given the prompt's ids.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile

from benchmarks.decode_speed import DTYPES
from benchmarks.generators import cold_start
from benchmarks.measuring import hloflow


def main() -> None:
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--folder", help="Keep the bundle here, for the next run.")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    # From a folder, so that transformers' time includes no request to the hub.
    source = snapshot_download(given.model, allow_patterns=["*.json", "*.safetensors"])
    with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch:
        bundle = f"{given.folder or scratch}/{given.dtype}-unvalidated"
        hloflow("convert", source, bundle, "--dtype", given.dtype, "--no-validate")
        sides = (("ours", bundle), ("theirs", source, DTYPES[given.dtype]))
        rounds = [[cold_start(*s).first_token for s in sides] for _ in range(given.rounds + 1)]
    ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))  # The first warms up.
    print(f"first token: hloflow {ours:.2f} s, transformers {theirs:.2f} s: {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
