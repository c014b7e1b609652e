"""A bundle's first token and its decode speed, beside transformers' `generate` on the same cores.

    python -m benchmarks.decode_speed [--model NAME] [--dtype f32|bf16] [--folder PATH]

The sides are a bundle of 2048 tokens, one of 128, and transformers. Each has a process of its own
and its default settings. They take turns, so that whatever else the machine does slows them all.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from benchmarks.generators import Generate, ours, theirs
from benchmarks.measuring import hloflow

STORY = "Once upon a time, in a village by the sea, there lived {} fishermen and a cat. "
DTYPES = {"f32": "float32", "bf16": "bfloat16"}
LONG, SHORT, THEIRS = "hloflow, 2048", "hloflow, 128", "transformers"


def serve(side: Callable[[], Generate], pipe: Connection) -> None:
    generate = side()
    while asked := pipe.recv():
        start, seen = time.perf_counter(), []
        generate(*asked, lambda token, seen=seen: seen.append((token, time.perf_counter())))
        tokens, times = zip(*seen, strict=True)
        pipe.send((tokens, times[0] - start, (len(tokens) - 1) / (times[-1] - times[0])))


def started(sides: dict[str, Callable[[], Generate]]) -> dict[str, Connection]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, side in sides.items():
        pipes[name], far = context.Pipe()
        context.Process(target=serve, args=(side, far), daemon=True).start()
        far.close()
    return pipes


def compare(pipes: dict[str, Connection], ids: list[int], count: int, rounds: int) -> None:
    found: dict[str, list] = {name: [] for name in pipes}
    for _ in range(rounds + 1):  # The first only warms up.
        for name, pipe in pipes.items():
            time.sleep(0.3)  # The other side's threads go on spinning for a moment.
            pipe.send((ids, count))
            found[name].append(pipe.recv())
    first, rate = (
        {n: statistics.median(r[i] for r in found[n][1:]) for n in found} for i in (1, 2)
    )
    same = len({own[0][0] for own in found.values()}) == 1
    print(f"a prompt of {len(ids)}, and {count} new tokens, which {'agree' if same else 'DIFFER'}")
    for name in found:
        print(f"  {name:14} first token {first[name]:6.3f} s, then {rate[name]:5.1f} tokens/s")
    print(f"  first token / transformers': {first[LONG] / first[THEIRS]:.2f}")
    for other in found.keys() - {LONG}:
        print(f"  tokens/s / that of {other}: {rate[LONG] / rate[other]:.2f}", flush=True)


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--folder", help="Keep the bundles here, for the next run.")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    story = AutoTokenizer.from_pretrained(given.model)("".join(map(STORY.format, range(99))))
    with tempfile.TemporaryDirectory(prefix="hloflow-") as scratch:
        sides = {THEIRS: functools.partial(theirs, given.model, DTYPES[given.dtype])}
        for name, length in ((LONG, 2048), (SHORT, 128)):
            bundle = f"{given.folder or scratch}/{given.dtype}-{length}"
            hloflow("convert", given.model, bundle, "--dtype", given.dtype, "--seq-len", length)
            sides[name] = functools.partial(ours, bundle)
        pipes = started(sides)
        compare(pipes, story["input_ids"][:10], 64, given.rounds)
        pipes.pop(SHORT).send(None)
        compare(pipes, story["input_ids"][:1500], 16, given.rounds)
        for pipe in pipes.values():
            pipe.send(None)


if __name__ == "__main__":
    main()
