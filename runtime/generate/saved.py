"""The states of earlier texts, from which a chat's next turn goes on."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hloflow.runtime.hosting import free_host_bytes
from hloflow.spec.dtypes import Array, Arrays

FEWEST_TOKENS = 32
"""A shorter text is as quickly read again."""

_SHARE_OF_FREE_RAM = 0.1


@dataclass(frozen=True, eq=False)
class Saved:
    """One row's state after these tokens, in the host's memory."""

    tokens: Array
    state: Arrays
    cuttable: bool
    """Whether it also serves for any start of its tokens, as plain keys and values do."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.state.values())

    def serves(self, tokens: Sequence[int] | Array) -> int:
        """For how many of these tokens, from the first."""
        count = min(len(tokens), len(self.tokens))
        differing = np.flatnonzero(self.tokens[:count] != tokens[:count])
        shared = int(differing[0]) if len(differing) else count
        return shared if self.cuttable or shared == len(self.tokens) else 0


class SavedStates:
    """The latest few, in at most a tenth of the memory that was free."""

    def __init__(self, most: int) -> None:
        self._most, self._most_bytes = most, _SHARE_OF_FREE_RAM * free_host_bytes()
        self._states, self._lock = list[Saved](), threading.Lock()

    def best(self, tokens: Sequence[int]) -> tuple[Saved | None, int]:
        """The one that serves for most of these tokens, and for how many."""
        ids = np.asarray(tokens)
        served = ((each, each.serves(ids)) for each in self._states)
        saved, count = max(served, key=lambda pair: pair[1], default=(None, 0))
        return (saved, count) if count >= FEWEST_TOKENS else (None, 0)

    def add(self, saved: Saved) -> None:
        with self._lock:
            states = [s for s in self._states if saved.serves(s.tokens) < len(s.tokens)]
            states = [*states, saved][-self._most :]
            while sum(each.nbytes for each in states) > self._most_bytes:
                del states[0]
            self._states = states
