"""Feeding each stage of `decode` what the reference's `forward` had for one token, in f32.

This keeps pace with the check of `prefill`, so no weight is read again and only one stage's part of
the cache is held.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from hloflow.runtime import xla
from hloflow.runtime.check.decode import spoiled, step_inputs
from hloflow.runtime.check.tolerance import Rule, as_rows
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.generation import DECODE, MASK, cache_values, decode_turns
from hloflow.spec.report import Measure
from hloflow.spec.wiring import Stage, StagedFunction
from hloflow.tasks.validate.feed import Feed


class Token:
    """One token of each sequence of a case, a `share` of the way along."""

    def __init__(self, case: str, whole: Feed, cache: Mapping[str, str], share: float) -> None:
        self.case, self._whole, self._cache = case, whole, cache
        mask = whole.inputs[MASK]
        real = [np.flatnonzero(row) if row.any() else np.arange(len(row)) for row in mask]
        # The last token always lies ahead, so that a step that looks ahead fails.
        places = (int(share * (len(own) - 2)) - row % 3 for row, own in enumerate(real))
        self._slots = np.array([own[max(at, 0)] for own, at in zip(real, places, strict=True)])
        reference = {
            name: array[np.arange(len(mask)), self._slots][:, None]
            for name, array in whole.reference.items()
            if array.shape[:2] == mask.shape
        }
        self.feed = Feed(step_inputs(whole.inputs, self._slots), reference, {})

    def _prefilled(self) -> Arrays:
        made = self._whole.values
        return {name: made[value] for name, value in self._cache.items() if value in made}

    def arguments(self, stage: Stage, weights: dict[int, xla.Buffer]) -> list[Array]:
        cache = self._prefilled()
        for name in (a.name for a in stage.arguments if a.kind == "input" and a.name in cache):
            self.feed.inputs[name] = spoiled(cache[name], self._slots)
        return self.feed.arguments(stage, weights, wide=True)

    def compare(self, made: Arrays, rule: Rule) -> Iterator[tuple[str, Measure]]:
        """The cache must come out as `prefill` made it: the spoiled slot written, and no other."""
        wanted, real = self.feed.reference | self._prefilled(), self.feed.inputs[MASK].any(axis=1)
        for name in (name for name in made if name in wanted):
            yield name, rule.logic(as_rows(made[name][real]), as_rows(wanted[name][real]))

    def snapshot(self) -> Feed:
        feed = self.feed
        return Feed(dict(feed.inputs), feed.reference | self._prefilled(), dict(feed.values))


class Decoding:
    """The tokens to check, and which stages of `decode` can run once a stage of `prefill` has."""

    def __init__(
        self, functions: Mapping[str, StagedFunction], cases: Mapping[str, Feed], large: bool
    ) -> None:
        cache = cache_values(functions)
        self.tokens = [
            Token(case, feed, cache, share)
            for case, feed in list(cases.items())[: 1 if large else None]
            for share in ((1,) if large else (0.2, 1))
        ]
        turns, self._last_use = decode_turns(functions)
        self._due = list(zip(turns, functions[DECODE].stages, strict=True))

    def due_after(self, number: int) -> list[Stage]:
        return [stage for turn, stage in self._due if turn == number]

    def spent_after(self, number: int) -> list[str]:
        """The cache's tensors that no later stage of either function needs."""
        return [name for name, last in self._last_use.items() if last == number]
