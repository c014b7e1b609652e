"""Greedy generation by a bundle and by transformers, and the time of each from a cold process.

    python -m benchmarks.generators ours BUNDLE TARGET
    python -m benchmarks.generators theirs CHECKPOINT DTYPE DEVICE

It prints the clock's time at each token. Each side imports nothing of the other's.
"""

from __future__ import annotations

import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

PROMPT, TOKENS = [5, 17, 40, 8, 61, 44, 7, 80, 33, 9], 32

Generate = Callable[[list[int], int, Callable[[int], None]], None]
"""Writes so many tokens after a prompt, and reports each as it comes."""


def ours(bundle: str, target: str | None = None) -> Generate:
    from hloflow.runtime import load
    from hloflow.runtime.generate import session

    loaded = load(bundle, target=target)

    def generate(ids: list[int], count: int, report: Callable[[int], None]) -> None:
        for token in session.greedy(loaded, ids, count):
            report(token)

    return generate


def theirs(name: str, dtype: str, device: str = "cpu") -> Generate:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)

    def generate(ids: list[int], count: int, report: Callable[[int], None]) -> None:
        class Streamer:
            def put(self, ids):
                if ids.ndim == 1:  # The prompt comes first, as a matrix.
                    report(int(ids))

            def end(self):
                pass

        settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        given = torch.tensor([ids], device=device)
        model.generate(given, attention_mask=given >= 0, **settings, streamer=Streamer())

    return generate


class Start(NamedTuple):
    """In seconds. The first two are from the start of the process."""

    first_token: float
    second_token: float
    each_token: float


def cold_start(side: str, *words: str) -> Start:
    started, command = time.time(), [sys.executable, "-m", "benchmarks.generators", side, *words]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    times = json.loads(printed.splitlines()[-1])
    return Start(times[0] - started, times[1] - started, median_gap(times))


def median_gap(times: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


if __name__ == "__main__":
    seen: list[float] = []
    side = {"ours": ours, "theirs": theirs}[sys.argv[1]](*sys.argv[2:])
    side(PROMPT, TOKENS, lambda token: seen.append(time.time()))
    print(json.dumps(seen))
