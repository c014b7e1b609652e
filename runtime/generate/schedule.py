"""Which calls take a text into a state, and what they cost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from hloflow.runtime.sizes import CPU_CALL_TOKENS
from hloflow.spec.generation import DecoderStep

Call = tuple[DecoderStep, int]
"""A step, and the slot of its first token."""


def schedule(
    chunks: Sequence[DecoderStep], count: int, done: int = 0, *, sequential: bool = False
) -> Iterator[Call]:
    """The calls that take in the tokens from `done` up to `count`, in the shortest caches.

    A chunk that would pass its cache's end starts earlier, and computes some tokens again. That
    would spoil a `sequential` state, whose chunks may pass the end instead.
    """
    while done < count:
        fitting = [step for step in chunks if step.slots >= min(count, done + step.tokens)]
        *_, step = min((step.slots, _cost(step.tokens, count - done), step) for step in fitting)
        start = done if sequential else min(done, step.slots - step.tokens)
        yield step, start
        done, chunks = start + step.tokens, [each for each in chunks if each.slots >= step.slots]


def _cost(size: int, tokens: int) -> int:
    return math.ceil(tokens / size) * (size + CPU_CALL_TOKENS)


def cost_of(calls: Sequence[Call]) -> int:
    return sum(_cost(step.tokens, 1) for step, _ in calls)
