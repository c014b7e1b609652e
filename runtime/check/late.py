"""Chunks and tokens far into a long context, over a cache that is seeded and not computed.

A late case has a few tokens, their first slot and a mask. Each earlier slot holds a copy of the key
and value that the source made for one of those tokens, so they are of the size that the layer
expects, and no time goes into the text before them. The short case is run in the same way, from
the first slot, and a function that takes more tokens is filled up with copies.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hloflow.runtime import xla
from hloflow.runtime.check.decode import RUBBISH, by_slot
from hloflow.runtime.check.reference_values import ReferenceValues
from hloflow.runtime.check.rounding import rounds, with_rounding
from hloflow.runtime.check.stretch import Stretch
from hloflow.runtime.check.tolerance import Rule, as_rows
from hloflow.runtime.check.verdict import Findings
from hloflow.runtime.runner import LoadedBundle
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.generation import (
    GAINS,
    IDS,
    LOGITS,
    MASK,
    POSITIONS,
    SEEDS,
    SHORT_CASE,
    long_steps,
)
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import StagedFunction

_NOISY_STEPS = 5
"""One token says too little where rounding may send it to another expert."""


def has_few_tokens(function: StagedFunction, case: str) -> bool:
    """Whether a case of this function is a late one or the short one."""
    return bool(function.state) or case == SHORT_CASE


def functions_for(functions: Mapping[str, StagedFunction], function: str, case: str) -> list[str]:
    """Those that run such a case. A late one is for every step of its length."""
    if case == SHORT_CASE:
        return [function]
    slots = functions[function].sizes["slots"]
    return [step.name for step in long_steps(functions) if step.slots == slots]


class LateCall:
    """One call of a step. A chunk holds all the case's tokens, and copies of them as filling.

    `decode` takes the last token, or one that lies `back` from it.
    """

    def __init__(self, function: StagedFunction, case: Arrays, back: int = 0) -> None:
        shapes = {spec.name: spec.static_shape or () for spec in function.inputs}
        tokens, slots, self._state = shapes[IDS][1], shapes[MASK][1], function.carried
        self._case, self._first = case, int(case[POSITIONS][0, 0]) if POSITIONS in case else 0
        batch, count = self.tokens_shape = case[IDS].shape
        self._sequences = np.arange(batch)[:, None]
        if (
            function.role == "decode"
        ):  # Sequences are out of step with each other, as real ones are.
            self._tokens = count - 1 - back - self._sequences % 3
            self.starts, self.real = self._first + self._tokens, slice(0, 1)
        else:
            lead = max(self._first + tokens - slots, 0)
            self._tokens = np.tile((np.arange(tokens) - lead) % count, (batch, 1))
            self.starts, self.real = (
                np.full((batch, 1), self._first - lead),
                slice(lead, lead + count),
            )
        mask = np.pad(case[MASK], ((0, 0), (0, slots - case[MASK].shape[1])), "edge")
        given = {IDS: self.spread(case[IDS]), POSITIONS: self.starts, MASK: mask}
        self.inputs = {name: given[name] for name in given if name in shapes}

    def spread(self, theirs: Array) -> Array:
        """A value for each of the case's tokens, as one for each of the call's."""
        spread: Array = theirs[self._sequences, self._tokens]
        return spread

    def by_token(self, name: str, array: Array) -> Array:
        """A view whose first two axes are the batch and the tokens or slots."""
        return by_slot(array, self._state[name]) if name in self._state else array

    def theirs(self, name: str, array: Array) -> Array:
        """The source's rows for the call's own tokens, of a hidden state, logits or a cache."""
        return as_rows(self.spread(self.by_token(name, array))[:, self.real])

    def place_in(self, name: str) -> tuple[Array | slice, ...]:
        """Where those rows are in a value of ours, seen `by_token`."""
        if name in self._state:
            return self._sequences, self._first + self._tokens[:, self.real]
        return slice(None), self.real

    def ours(self, name: str, array: Array) -> Array:
        return as_rows(self.by_token(name, array)[self.place_in(name)])

    def cache(self, spec: TensorSpec, truth: Arrays, dtype: str) -> Array:
        """From the call's first slot on it holds rubbish, which must be overwritten or hidden."""
        if not self._first:
            return np.full(spec.static_shape or (), RUBBISH, dtypes.named(dtype).numpy)
        state, count = self._state[spec.name], self._case[IDS].shape[1]
        new, shape = truth.get(spec.name), state.with_slots(spec, count).static_shape or ()
        if new is None or new.shape != shape:  # The source is another model.
            new = np.zeros(shape, np.float32)
        cache: Array = new.take(self._case[SEEDS], axis=state.slot_axis)
        view = by_slot(cache, state)
        if state.holds == "values":
            view *= self._case[GAINS].reshape(-1, *[1] * (view.ndim - 2))
        view[:, self._first : self._first + count] = by_slot(new, state)
        for sequence, [start] in enumerate(self.starts):
            view[sequence, start:] = RUBBISH
        return cache.astype(dtypes.named(dtype).numpy, copy=False)


def check_late(
    loaded: LoadedBundle,
    function_name: str,
    case: str,
    inputs: Arrays,
    values: ReferenceValues,
    rule: Rule,
    findings: Findings,
    stretch: Stretch,
) -> None:
    """Each function for the case end to end: its logits, and the other values that are known."""
    functions, rounding = loaded.manifest.functions, rounds(loaded, rule)
    rule = replace(rule, rounds_products=rounding)
    for step in functions_for(functions, function_name, case):
        function, stages = functions[step], functions[step].stages
        noisy = function.role == "decode" and (rule.precision or rounding)
        calls = [LateCall(function, inputs, n) for n in range(_NOISY_STEPS if noisy else 1)][::-1]

        def run(on: LoadedBundle, name: str = step, calls: list[LateCall] = calls) -> Arrays:
            return dict(_run(on, name, calls, values.truth, stretch))

        found = run(loaded)
        theirs = ReferenceValues(*(_rows(calls, g, found) for g in (values.truth, values.native)))
        theirs = with_rounding(loaded, run, theirs) if rounding else theirs
        makers = {spec.name: n for n, stage in enumerate(stages) for spec in stage.outputs}
        for name, ours in found.items():
            truth, native = theirs.truth.get(name, ours[:0]), theirs.native.get(name)
            measure = rule.shipped(ours, truth, native, makers[name] + 1)
            if name in values.native:
                measure = rule.for_few_tokens(measure, values.truth[name], values.native[name])
            findings.add(measure, "chain", step, case, stages[makers[name]].name, name)
            if (name, case) == (LOGITS, SHORT_CASE) and not measure.problem:
                findings.agreement.append(rule.divergence(ours, truth, native, case)[1])


def _rows(calls: Sequence[LateCall], group: Arrays, names: Arrays) -> Arrays:
    known = (name for name in names if name in group)
    return {
        name: np.concatenate([call.theirs(name, group[name]) for call in calls]) for name in known
    }


def _run(
    loaded: LoadedBundle, name: str, calls: Sequence[LateCall], truth: Arrays, stretch: Stretch
) -> Iterator[tuple[str, Array]]:
    """A layer at a time, so that only that layer's cache is ever held."""
    function, carried = loaded.manifest.functions[name], stretch.before
    specs = {spec.name: spec for spec in function.inputs if spec.name in function.carried}
    for group in function.by_state(stretch.stages.get(name, range(len(function.stages)))):
        made = [value for number in group for value in function.stages[number].makes]
        cache = {n: calls[0].cache(specs[n], truth, specs[n].dtype) for n in made if n in specs}
        part = Stretch({name: group}, carried)
        runs = part.run(loaded, name, [call.inputs for call in calls], cache)
        shape = calls[0].tokens_shape
        hidden = {n for n, a in truth.items() if n in runs[0].values and a.shape[:-1] == shape}
        for value in (value for value in made if value in {*cache, *hidden, LOGITS}):
            own = (cache.get(value, run.values[value]) for run in runs)
            yield (
                value,
                np.concatenate(
                    [c.ours(value, xla.to_host(a)) for c, a in zip(calls, own, strict=True)]
                ),
            )
        carried = part.after
    stretch.after |= {key: array for key, array in carried.items() if key.startswith(f"{name}/")}
