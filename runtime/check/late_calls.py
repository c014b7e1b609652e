"""The calls that take a late case's tokens, the state that they start from, and their results."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from hloflow.runtime.check.decode import RUBBISH, by_slot
from hloflow.runtime.check.tolerance import as_rows
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.generation import GAINS, IDS, MASK, POSITIONS, SEEDS, STATE_SAMPLE
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import StagedFunction, State

_FIRST_CHUNK = 3
"""The fewest tokens of the first of two chunks. It is less than a convolution's usual history."""


def late_calls(function: StagedFunction, case: Arrays, steps: int = 1) -> list[LateCall]:
    """In order. `decode` takes the last `steps` tokens, or all of them for a sequential state.

    Each sequence then sits one call out, and a chunk's tokens are shared between two calls.
    """
    batch, count = case[IDS].shape
    if not function.sequential or not case[POSITIONS].any():
        return [LateCall(function, case, back) for back in reversed(range(steps))]
    lag = np.arange(batch)[:, None] % 3
    borders = [0 * lag, _FIRST_CHUNK + lag, 0 * lag + count]
    if function.role == "decode":
        borders = [turn - (turn > 1 + 2 * lag) for turn in range(count + 2)]
    return [LateCall(function, case, part=part) for part in pairwise(borders)]


class LateCall:
    """One call of a step. A chunk holds all the case's tokens, and copies of them as filling.

    `decode` takes the last token, or one that lies `back` from it. For a sequential state, a call
    takes a `part` of each sequence's tokens, by default the first, and the filling is padding.
    """

    def __init__(
        self,
        function: StagedFunction,
        case: Arrays,
        back: int = 0,
        part: tuple[Array, Array] | None = None,
    ) -> None:
        shapes = {spec.name: spec.static_shape or () for spec in function.inputs}
        tokens, slots, self._state = shapes[IDS][1], shapes[MASK][1], function.carried
        self._case, self._first = case, int(case[POSITIONS][0, 0]) if POSITIONS in case else 0
        batch, count = case[IDS].shape
        self._sequences = np.arange(batch)[:, None]
        mask = np.pad(case[MASK], ((0, 0), (0, slots - case[MASK].shape[1])), "edge")
        begin, end = np.zeros((batch, 1), int), np.full((batch, 1), count)
        if function.sequential:
            begin, end = part or (begin, end.clip(max=tokens))
            mask = mask * (np.arange(slots) < self._first + end)
        elif function.role == "decode":  # Sequences are out of step, as real ones are.
            begin = count - 1 - back - self._sequences % 3
        else:
            begin -= max(self._first + tokens - slots, 0)
        numbers = begin + np.arange(tokens)
        self._tokens, self.real = numbers % count, np.nonzero((numbers >= 0) & (numbers < end))
        self.starts, self.continues = self._first + begin, bool((end < count).any())
        given = {IDS: self.spread(case[IDS]), POSITIONS: self.starts, MASK: mask}
        self.inputs = {name: given[name] for name in given if name in shapes}

    def hidden(self, truth: Arrays) -> list[str]:
        """The source's values that have rows for each token."""
        shape = self._case[IDS].shape
        by_token = (n for n, array in truth.items() if array.ndim > 2 and array.shape[:2] == shape)
        return [name for name in by_token if name not in self._state]

    def spread(self, theirs: Array) -> Array:
        """A value for each of the case's tokens, as one for each of the call's."""
        spread: Array = theirs[self._sequences, self._tokens]
        return spread

    def by_token(self, name: str, array: Array) -> Array:
        """A view whose first two axes are the batch and the slots, or rows if it has no slots."""
        if not (state := self._state.get(name)):
            return array
        return as_rows(array) if state.slot_axis is None else by_slot(array, state)

    def theirs(self, name: str, array: Array) -> Array:
        """The source's rows for the call's own tokens, of a hidden state, logits or a state."""
        view, state = self.by_token(name, array), self._state.get(name)
        if not state or state.by_token:
            return as_rows(view[self.real[0], self._tokens[self.real]])
        if self.continues or array.dtype.kind == "i":
            return as_rows(view)[:0]
        return view if state.slot_axis is None else as_rows(view[:, : len(self._groups(state))])

    def place_in(self, name: str, array: Array) -> tuple[Array | slice, ...]:
        """Where those rows are in a value of ours, seen `by_token`.

        The source gives a sequential state only after the last token, and token ids in its own way.
        """
        if not (state := self._state.get(name)):
            return self.real
        if state.by_token:
            slots = self._first + self._tokens[self.real]
            return self.real[0], slots % state.ring if state.ring else slots
        if self.continues or array.dtype.kind == "i":
            return (slice(0),)
        if state.slot_axis is None:
            return (slice(None, None, array.size // STATE_SAMPLE | 1),)
        return slice(None), np.array(self._groups(state), int)

    def ours(self, name: str, array: Array) -> Array:
        return as_rows(self.by_token(name, array)[self.place_in(name, array)])

    def written(self, name: str, size: int) -> Array:
        """For each sequence, which of `size` places of keys or values the call may change."""
        offsets = np.arange(size) - self.starts
        offsets = offsets % size if self._state[name].ring == size else offsets
        places: Array = (offsets >= 0) & (offsets < self._tokens.shape[1])
        return places

    def _groups(self, state: State) -> range:
        """The entries of a compressed state that the case's tokens complete."""
        before, size = int(self._case[MASK][0, : self._first].sum()), state.group or 1
        return range(before // size, (before + self._case[IDS].shape[1]) // size)

    def cache(self, spec: TensorSpec, truth: Arrays, dtype: str) -> Array:
        """From the call's first slot on it holds rubbish, which must be overwritten or hidden."""
        state, count = self._state[spec.name], self._case[IDS].shape[1]
        start = 0 if state.slot_axis is None else RUBBISH
        cache = np.full(spec.static_shape or (), start, dtypes.named(dtype).numpy)
        if not self._first or state.slot_axis is None:
            return cache
        new, shape = truth.get(spec.name), state.with_slots(spec, count).static_shape or ()
        if new is None or new.shape != shape:  # The source is another model.
            new = np.zeros(shape, np.float32)
        fill = self._fill_slots if state.by_token else self._fill_groups
        fill(by_slot(cache, state), by_slot(new, state), state)
        return cache

    def _fill_slots(self, view: Array, new: Array, state: State) -> None:
        size, first, count = view.shape[1], self._first, new.shape[1]
        seeds, gains = self._case[SEEDS].copy(), self._case[GAINS].copy()
        seeds[first : first + count], gains[first : first + count] = range(count), 1
        for sequence, [start] in enumerate(self.starts):
            # In a ring, the call's own tokens take the places of the oldest.
            oldest = max(start + self._tokens.shape[1] - size, 0) if state.ring == size else 0
            slots = np.arange(oldest, start)
            past = new[sequence, seeds[slots]]
            if state.holds == "values":
                past *= gains[slots].reshape(-1, *[1] * (past.ndim - 1))
            view[sequence, slots % size] = past

    def _fill_groups(self, view: Array, new: Array, state: State) -> None:
        size = state.group or 1
        slots = np.flatnonzero(self._case[MASK][0, : self._first])[size - 1 :: size]
        gains = self._case[GAINS][slots]
        if size > 1:
            gains *= 1 - np.arange(len(slots), dtype=np.float32) / (4 * len(slots))
        view[:, : len(slots)] = new[:, self._case[SEEDS][slots] % new.shape[1]] * gains[:, None]
