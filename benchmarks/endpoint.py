"""`hloflow endpoint` on SmolLM2-135M, over HTTP, beside transformers and llama.cpp's server.

    python -m benchmarks.endpoint FOLDER PROGRAMS [--rounds N]

FOLDER keeps the bundles for the next run, and PROGRAMS is the folder of `llama-server`. The sides
take turns on the same cores. No prompt starts like an earlier one, unless that is what is measured.
"""

from __future__ import annotations

import argparse
import http.client
import itertools
import json
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import transformers

from benchmarks.decode_speed import STORY
from benchmarks.llama_cpp import LlamaCpp, write_gguf
from benchmarks.measuring import hloflow
from benchmarks.served_margins import MODEL

NEW_TOKENS, SECONDS_APART, LONG = 128, 0.1, 1500
TOPICS = "the sea", "compilers", "a cat", "winter", "bread", "trains", "the moon", "old maps"
KEY, _numbers = secrets.token_hex(16), itertools.count(1)


@contextmanager
def endpoint(bundle: Path) -> Iterator[str]:
    words = [sys.executable, "-m", "hloflow.cli", "endpoint", str(bundle), "--port", "0"]
    environment = os.environ | {"HLOFLOW_API_KEY": KEY}
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=environment) as run:
        try:
            yield run.stdout.readline().split()[-1]
        finally:
            run.terminate()


def streamed(url: str, route: str, count: int, **asked: object) -> tuple[list[float], str]:
    """The seconds to each token, and a chat's text."""
    body = {"max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": True, **asked}
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        start = time.perf_counter()
        connection.request("POST", f"/v1/{route}", json.dumps(body), headers)
        lines = (line for line in connection.getresponse() if line.startswith(b"data: {"))
        times, chunks = zip(*((time.perf_counter() - start, line) for line in lines), strict=True)
    assert len(times) >= count
    deltas = (json.loads(each[6:])["choices"][0].get("delta", {}) for each in chunks)
    return list(times[:count]), "".join(delta.get("content", "") for delta in deltas)


def chat(words: str) -> list[dict[str, str]]:
    system = {"role": "system", "content": f"{next(_numbers)}. You are a helpful assistant."}
    return [system, {"role": "user", "content": words}]


def compare(title: str, rounds: int, *sides: Callable[[], float]) -> None:
    found = []
    for _ in range(rounds + 1):  # The first only warms up, and threads spin a moment after each.
        found.append([time.sleep(0.3) or side() for side in sides])
    ours, theirs = map(statistics.median, zip(*found[1:], strict=True))
    each = " ".join(f"{a / b:.2f}" for a, b in found[1:])
    print(f"{title}: {ours:.3g} / {theirs:.3g} = {ours / theirs:.2f} (rounds: {each})", flush=True)


def beside_transformers(url: str, rounds: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)

    def generate(chats: list, count: int) -> float:
        start, how = time.perf_counter(), {"add_generation_prompt": True, "padding": True}
        given = tokenizer.apply_chat_template(chats, return_tensors="pt", **how)
        model.generate(**given, max_new_tokens=count, eos_token_id=None, do_sample=False)
        return time.perf_counter() - start

    def eight() -> list:
        return [chat(f"Write a long story about {topic}.") for topic in TOPICS]

    def arriving() -> float:
        def ask(number: int, messages: list) -> None:
            time.sleep(number * SECONDS_APART)
            streamed(url, "chat/completions", NEW_TOKENS, messages=messages)

        start = time.perf_counter()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(ask, range(8), eight()))
        return 8 * NEW_TOKENS / (time.perf_counter() - start)

    story = tokenizer("".join(map(STORY.format, range(99)))).input_ids

    def long(count: int = LONG) -> list:
        return chat(tokenizer.decode(story[: count - 25]))

    def first_token(messages: list) -> float:
        return streamed(url, "chat/completions", 1, messages=messages)[0][0]

    turns: list = []

    def third_turn() -> float:
        turns[:] = long(LONG - 90)
        for question in ("Who lived in the village?", "And how many cats were there in all?"):
            answer = streamed(url, "chat/completions", 32, messages=turns)[1]
            turns.append({"role": "assistant", "content": answer})
            turns.append({"role": "user", "content": question})
        return first_token(turns)

    batched = lambda: 8 * NEW_TOKENS / generate(eight(), NEW_TOKENS)  # noqa: E731
    compare("8 chats, tokens/s, ours / transformers'", rounds, arriving, batched)
    sides = lambda: first_token(long()), lambda: generate([long()], 1)
    compare(f"first token after {LONG}, seconds, ours / transformers'", rounds, *sides)
    afresh = lambda: first_token([chat("")[0], *turns[1:]])  # noqa: E731
    compare("first token of turn 3, seconds, with reuse / without", rounds, third_turn, afresh)


def beside_llama_cpp(ours: str, theirs: str, rounds: int) -> None:
    def rate(url: str) -> float:
        prompt = (
            f"<|im_start|>user\n{next(_numbers)}. Tell a story.<|im_end|>\n<|im_start|>assistant\n"
        )
        times = streamed(url, "completions", NEW_TOKENS, prompt=prompt)[0]
        return (NEW_TOKENS - 1) / (times[-1] - times[0])

    compare("one chat, tokens/s, int8 / Q8_0", rounds, lambda: rate(ours), lambda: rate(theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("programs", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    plain, packed, gguf = (given.folder / name for name in ("bf16", "int8", "Q8_0.gguf"))
    llama = LlamaCpp(given.programs)
    for bundle, flag in ((plain, "--batch=1,8"), (packed, "--quantize=int8")):
        if not bundle.exists():
            hloflow("convert", MODEL, bundle, flag)
    if not gguf.exists():
        hloflow("export", plain, export := given.folder / "export", "--to=huggingface")
        llama.quantise(write_gguf(export, given.folder / "bf16.gguf"), "Q8_0")
    with endpoint(packed) as ours, llama.serving(gguf) as theirs:
        beside_llama_cpp(ours, theirs, given.rounds)
    with endpoint(plain) as url:
        beside_transformers(url, given.rounds)


if __name__ == "__main__":
    main()
