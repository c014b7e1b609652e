"""Decode speed of a bundle beside transformers' `generate`, on the same cores.

    python benchmarks/decode_speed.py [--model NAME] [--dtype f32|bf16] [--bundle PATH]

Each side has a process of its own and its default settings. They take turns, so that whatever else
the machine does slows both. Decode is timed from the first new token to the last.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

PROMPT = "Once upon a time, in a village by the sea,"
DTYPES = {"f32": "float32", "bf16": "bfloat16"}

Generate = Callable[[Callable[[int], None]], None]
"""Generates once, and reports each new token as it comes."""


def ours(options: argparse.Namespace) -> Generate:
    from hloflow.runtime import load
    from hloflow.runtime.generate import session
    from hloflow.runtime.generate.tokenizer import Text
    from hloflow.storage.bundle.reader import Bundle

    loaded, ids = load(options.bundle), Text(Bundle.open(options.bundle)).encode(PROMPT)

    def generate(report: Callable[[int], None]) -> None:
        for token in session.greedy(loaded, ids, options.tokens):
            report(token)

    return generate


def theirs(options: argparse.Namespace) -> Generate:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    given = transformers.AutoTokenizer.from_pretrained(options.model)(PROMPT, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=DTYPES[options.dtype]
    )

    def generate(report: Callable[[int], None]) -> None:
        class Streamer:
            def put(self, ids):
                if ids.ndim == 1:  # The prompt comes first, as a matrix.
                    report(int(ids))

            def end(self):
                pass

        settings = {"max_new_tokens": options.tokens, "do_sample": False, "eos_token_id": None}
        model.generate(**given, **settings, streamer=Streamer())

    return generate


def serve(side: Callable[..., Generate], options: argparse.Namespace, pipe: Connection) -> None:
    generate = side(options)
    while pipe.recv():
        start, seen = time.perf_counter(), []
        generate(lambda token, s=seen: s.append((token, time.perf_counter(), time.process_time())))
        tokens, wall, cpu = zip(*seen, strict=True)
        steps = len(tokens) - 1
        first = wall[0] - start
        pipe.send((tokens, steps / (wall[-1] - wall[0]), (cpu[-1] - cpu[0]) / steps, first))


def compare(options: argparse.Namespace) -> None:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, side in (("hloflow", ours), ("transformers", theirs)):
        pipes[name], far = context.Pipe()
        context.Process(target=serve, args=(side, options, far), daemon=True).start()
        far.close()
    rounds: dict[str, list] = {name: [] for name in pipes}
    for _ in range(options.rounds + 1):  # The first only warms up.
        for name, pipe in pipes.items():
            pipe.send(True)
            rounds[name].append(pipe.recv())
    print(f"{options.model}, {options.dtype}, {options.tokens} tokens, {options.rounds} rounds")
    print(f"{'':12}  tokens/s (median, best)  CPU ms a token  first token")
    speeds = {}
    for name, pipe in pipes.items():
        pipe.send(False)
        _, rates, cpu, first = zip(*rounds[name][1:], strict=True)
        speeds[name] = statistics.median(rates)
        print(
            f"{name:12}  {speeds[name]:15.1f} {max(rates):7.1f}  "
            f"{1000 * statistics.median(cpu):14.1f}  {statistics.median(first):9.2f} s"
        )
    same = rounds["hloflow"][0][0] == rounds["transformers"][0][0]
    ratio = speeds["hloflow"] / speeds["transformers"]
    print(f"hloflow decodes at {ratio:.2f}x; the tokens {'are the same' if same else 'differ'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--bundle", help="The model's bundle in that type. By default it is made.")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch:
        if not options.bundle:
            options.bundle = f"{scratch}/bundle"
            words = ["convert", options.model, options.bundle, "--dtype", options.dtype]
            subprocess.run([sys.executable, "-m", "hloflow.cli", *words], check=True)
        compare(options)


if __name__ == "__main__":
    main()
