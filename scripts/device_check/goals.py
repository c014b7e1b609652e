"""The goals for an 8B on an H100, from the figures of the large kinds."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

BF16, INT8 = "large-bf16", "large-int8"
_SECONDS_BEYOND_READING = 5


def goals(bundles: dict[str, Any]) -> dict[str, Any]:
    """Each ratio whose figures have been measured, its goal, and whether it meets that."""
    own, packed, found = bundles.get(BF16, {}), bundles.get(INT8, {}), {}

    def add(name: str, side: str, goal: float, ratio: Callable[[], float]) -> None:
        with suppress(KeyError):
            met = ratio() >= goal if side == "at_least" else ratio() <= goal
            found[name] = {"ratio": round(ratio(), 3), side: goal, "met": met}

    def read_rate() -> float:
        return own["bytes_a_token"] / own["token_ms"] * 1000

    def whole() -> float:
        return min(own["designs_ms"]["joined"], own["designs_ms"]["whole_jit"])

    def over(ours: str, theirs: str) -> Callable[[], float]:
        return lambda: own[ours] / own[theirs]

    add("bandwidth", "at_least", 0.7, lambda: read_rate() / own["copy_bytes_a_second"])
    add("token_to_whole_program", "at_most", 1.05, lambda: own["token_ms"] / whole())
    add("token_to_transformers", "at_most", 0.5, over("token_ms", "transformers_token_ms"))
    add("load_to_compile", "at_most", 0.25, over("load_seconds", "compile_seconds"))
    first = over("first_token_seconds", "transformers_first_token_seconds")
    add("first_token_to_transformers", "at_most", 0.5, first)
    if start := found.get("first_token_to_transformers"):
        start["met"] |= own["first_token_seconds"] <= own["read_seconds"] + _SECONDS_BEYOND_READING
    add("int8_to_bf16", "at_least", 1.3, lambda: own["token_ms"] / packed["token_ms"])
    return found
