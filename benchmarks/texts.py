"""An embedding model and a reranker on texts, beside sentence-transformers, and what sizes cost.

    python -m benchmarks.texts WORK [--jobs]

The texts are runs of words from the docs. The two sides take turns on each request.
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import hloflow
from hloflow.runtime import load
from hloflow.storage.bundle.reader import Bundle

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SIZES = {
    EMBEDDER: ("--batch=1,4", "--seq-len=16,32,64,96,128,192,256"),
    RERANKER: ("--batch=1,4", "--seq-len=32,64,96,128,192,256,384,512"),
}
DOCS = Path(__file__).parents[1] / "docs"
WORDS = re.findall(r"[a-z]+", " ".join(page.read_text() for page in sorted(DOCS.glob("*.md"))))


def text(rng: np.random.Generator, tokens: int | None = None) -> str:
    """By default of 5 to 512 tokens, with a median of 58. A word is about 1.15 tokens."""
    tokens = tokens or int(np.clip(rng.lognormal(np.log(58), 0.9), 5, 512))
    start = int(rng.integers(len(WORDS) - 512))
    return " ".join(WORDS[start : start + max(round((tokens - 2) / 1.15), 1)])


def compare(title: str, requests: Sequence[Any], *sides: Callable[[Any], Any]) -> None:
    seconds, cpu, worst = [[], []], [0.0, 0.0], 0.0
    for turn in range(2):  # The first one warms both.
        for request in requests:
            answers = []
            for number, side in enumerate(sides):
                time.sleep(0.02)  # The other side's threads stop spinning.
                start, busy = time.perf_counter(), time.process_time()
                answers.append(np.asarray(side(request)).ravel())
                seconds[number] += [time.perf_counter() - start] * turn
                cpu[number] += (time.process_time() - busy) * turn
            worst = max(worst, float(np.abs(answers[0] - answers[1]).max()))
    ours, theirs = map(sum, seconds)
    median = statistics.median(a / b for a, b in zip(*seconds, strict=True))
    print(
        f"{title}: {1e3 * ours / len(requests):.1f} ms / {1e3 * theirs / len(requests):.1f} ms "
        f"= {ours / theirs:.2f} (median request {median:.2f}, CPU {cpu[0] / cpu[1]:.2f}); "
        f"answers differ by {worst:.0e}"
    )


def jobs(work: Path) -> None:
    runs = {}
    for name, sizes in (("one", ("8", "256")), ("six", ("1,8", "32,128,256"))):
        dest, flags = work / name, (f"--batch={sizes[0]}", f"--seq-len={sizes[1]}")
        os.environ["HLOFLOW_CACHE_DIR"] = f"{dest}-cache"
        runs[name] = hloflow("convert", EMBEDDER, dest, *flags)
        print(f"{name}: {runs[name]}, {Bundle.open(dest).manifest.weight_bytes} bytes of weights")
    wall, cpu = (
        getattr(runs["six"], k) / getattr(runs["one"], k) for k in ("seconds", "cpu_seconds")
    )
    print(f"six sizes / the largest alone: {wall:.2f}, and {cpu:.2f} in CPU time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--jobs", action="store_true", help="time the conversions instead")
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    if asked.jobs:
        return jobs(asked.work)
    from sentence_transformers import CrossEncoder, SentenceTransformer

    rng, ours = np.random.default_rng(asked.seed), {}
    for source, sizes in SIZES.items():
        hloflow("convert", source, dest := asked.work / source.partition("/")[2], *sizes)
        ours[source] = load(dest)
    embedder, reranker = SentenceTransformer(EMBEDDER), CrossEncoder(RERANKER)

    def embed(texts: list[str]) -> Any:
        return ours[EMBEDDER].run_texts(texts)["sentence_embedding"]

    def rerank(pairs: list[tuple[str, str]]) -> Any:
        return ours[RERANKER].run_texts(pairs)["logits"]

    mixed = [[text(rng) for _ in range(rng.integers(1, 65))] for _ in range(12)]
    compare("1 to 64 texts", mixed, embed, embedder.encode)
    compare("one short query", [[text(rng, 10)] for _ in range(100)], embed, embedder.encode)
    searches = [[(query, text(rng)) for _ in range(32)] for query in (text(rng, 10),) * 6]
    compare("reranking 32 passages", searches, rerank, reranker.predict)
    return None


if __name__ == "__main__":
    main()
