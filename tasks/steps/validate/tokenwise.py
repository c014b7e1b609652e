"""Feeding each stage of `decode` what the reference's `forward` had for one token, in f32.

A longer step is fed what the reference had for a late case. This keeps pace with the check of
`prefill`, so no weight is read again and only one stage's part of the cache is held.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from hloflow.runtime import xla
from hloflow.runtime.check.decode import spoiled, step_inputs
from hloflow.runtime.check.late import LateCall, steps_for
from hloflow.runtime.check.tolerance import Rule, as_rows
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.generation import (
    IDS,
    LOGITS,
    MASK,
    Step,
    cache_values,
    decode_turns,
    with_role,
)
from hloflow.spec.report import Measure
from hloflow.spec.wiring import Stage, StagedFunction
from hloflow.tasks.steps.validate.cases import InputCase
from hloflow.tasks.steps.validate.feed import Feed
from hloflow.tasks.steps.validate.late_cases import END, TOKENS


class Token:
    """One token of each sequence of a case, a `share` of the way along."""

    def __init__(
        self, case: str, whole: Feed, functions: Mapping[str, StagedFunction], share: float
    ) -> None:
        self.case, self._whole, self._cache = case, whole, cache_values(functions)
        self._state = functions[with_role(functions, "decode")].carried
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
            self.feed.inputs[name] = spoiled(cache[name], self._state[name], self._slots)
        return self.feed.arguments(stage, weights, wide=True)

    def compare(self, made: Arrays, rule: Rule) -> Iterator[tuple[str, Measure]]:
        """The cache must come out as `prefill` made it: the spoiled slot written, and no other."""
        wanted, real = self.feed.reference | self._prefilled(), self.feed.inputs[MASK].any(axis=1)
        for name in (name for name in made if name in wanted):
            yield name, rule.logic(as_rows(made[name][real]), as_rows(wanted[name][real]))

    def snapshot(self, made: Arrays) -> Feed:
        feed = self.feed
        return Feed(dict(feed.inputs), feed.reference | self._prefilled(), dict(feed.values))


class LateTokens:
    """One call of a longer step, in a late case."""

    def __init__(
        self, function: StagedFunction, step: Step, case: InputCase, truth: Arrays
    ) -> None:
        self.case, self._call = case.name, LateCall(function, case.inputs)
        self._cache = {spec.name: spec for spec in function.inputs if spec.name in function.carried}
        self._tokens = step.tokens
        shape = case.inputs[IDS].shape  # For a state of another layout, ours stands in.
        hidden = [n for n, a in truth.items() if a.shape[:-1] == shape]
        self._truth = {name: truth[name] for name in truth.keys() & {*hidden, *self._cache}}
        self.feed = Feed(
            dict(self._call.inputs),
            {name: self._call.spread(truth[name]) for name in hidden if name != LOGITS},
            {},
        )

    def arguments(self, stage: Stage, weights: dict[int, xla.Buffer]) -> list[Array]:
        for name in (
            a.name for a in stage.arguments if a.kind == "input" and a.name in self._cache
        ):
            self.feed.inputs[name] = self._call.cache(self._cache[name], self._truth, "float32")
        return self.feed.arguments(stage, weights, wide=True)

    def compare(self, made: Arrays, rule: Rule) -> Iterator[tuple[str, Measure]]:
        for name in (name for name in made if name in self._truth or name in self._cache):
            ours = self._call.ours(name, made[name])
            theirs = self._call.theirs(name, self._truth[name]) if name in self._truth else ours[:0]
            measure = rule.logic(ours, theirs)
            if name in self._cache and self._strays(name, made[name]):
                measure = measure.replace(problem="is changed outside the slots of its tokens")
            yield name, measure

    def _strays(self, name: str, after: Array) -> bool:
        differs = self._call.by_token(name, after != self.feed.inputs[name])
        changed = np.asarray(differs.any(axis=tuple(range(2, differs.ndim))))
        offsets = np.arange(changed.shape[1]) - self._call.starts
        return bool(changed[(offsets < 0) | (offsets >= self._tokens)].any())

    def snapshot(self, made: Arrays) -> Feed:
        """The source has no word on a chunk's filling, so ours stands there."""
        wanted = {name: np.array(made[name]) for name in made}
        for name in wanted.keys() & self._truth.keys():
            place, theirs = self._call.place_in(name), self._call.theirs(name, self._truth[name])
            if theirs.size == (view := self._call.by_token(name, wanted[name]))[place].size:
                view[place] = theirs.reshape(view[place].shape)
        return Feed(dict(self.feed.inputs), wanted, dict(self.feed.values))


def decodings(
    functions: Mapping[str, StagedFunction],
    cases: Mapping[str, Feed],
    late: Sequence[tuple[InputCase, Arrays]],
    large: bool,
) -> list[Decoding]:
    """`decode`'s first. A large model's large chunks are run alone only at the border."""
    tokens: dict[str, list[Token | LateTokens]] = {
        with_role(functions, "decode"): [
            Token(case, feed, functions, share)
            for case, feed in list(cases.items())[: 1 if large else None]
            for share in ((1,) if large else (0.2, 1))
        ]
    }
    for case, truth in late:
        for step in steps_for(functions, case.inputs):
            if not (large and step.tokens > TOKENS and case.name.startswith(END)):
                own = LateTokens(functions[step.name], step, case, truth)
                tokens.setdefault(step.name, []).append(own)
    return [Decoding(functions, name, own) for name, own in tokens.items()]


class Decoding:
    """The tokens to check, and which stages of a step can run once a stage of `prefill` has."""

    def __init__(
        self,
        functions: Mapping[str, StagedFunction],
        step: str,
        tokens: Sequence[Token | LateTokens],
    ) -> None:
        self.step, self.tokens = step, tokens
        turns, self._last_use = decode_turns(functions, step)
        self._due = list(zip(turns, functions[step].stages, strict=True))

    def due_after(self, number: int) -> list[Stage]:
        return [stage for turn, stage in self._due if turn == number]

    def spent_after(self, number: int) -> list[str]:
        """The cache's tensors that no later stage of either function needs."""
        return [name for name, last in self._last_use.items() if last == number]
