"""Attention's cache as plain tensors: keys and values, and the streams that an indexer compresses.

A layer keeps a slot for every position, or a ring of them if its window slides. transformers' own
static cache rolls its window by a Python counter, which tracing would freeze.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import torch
from jax import lax
from transformers import cache_utils

from hloflow.spec.wiring import State
from hloflow.tasks.sources.calling.arrays import Tensor
from hloflow.tasks.sources.calling.transformers_model import compressed_names, names_of
from hloflow.tasks.sources.read.torch.exporter import define_op
from hloflow.tasks.sources.read.torch.lowering.table import (
    INDEX,
    ResultType,
    UnsupportedError,
    Value,
    convert,
    rule,
)


def _like_cache(cache: Tensor, *_: Tensor) -> Tensor:
    return torch.empty_like(cache)


_WRITE = define_op("write_slots(Tensor cache, Tensor new, Tensor slots) -> Tensor", _like_cache)
_WRITE_LIVE = define_op(
    "write_live(Tensor cache, Tensor new, Tensor slots, Tensor counts) -> Tensor", _like_cache
)
_SHARED = define_op("shared_position(Tensor slots) -> Tensor", lambda slots: slots.new_empty(()))


@rule("write_slots")
def _write_slots(out: ResultType, cache: Value, new: Value, slots: Value) -> Value:
    """An update for each sequence, which every compiler does in place and can split by heads.

    One that would pass the cache's end is moved back, so `position_ids` has a strict limit.
    """
    zero, slots = convert(0, INDEX), convert(slots, INDEX)
    for row in range(out.shape[0]):
        slot = lax.reshape(lax.slice_in_dim(slots, row, row + 1), ())
        start = (convert(row, INDEX), zero, slot, zero)
        cache = lax.dynamic_update_slice(
            cache, lax.slice_in_dim(new, row, row + 1), start, allow_negative_indices=False
        )
    return cache


@rule("write_live")
def _write_live(out: ResultType, cache: Value, new: Value, slots: Value, counts: Value) -> Value:
    """Only the first `counts` tokens of each sequence, going round past the cache's end."""
    size, tokens = cache.shape[2], new.shape[2]
    first, zero = lax.rem(convert(slots, INDEX), convert(size, INDEX)), convert(0, new.dtype)
    once = lax.pad(new, zero, [(0, 0, 0), (0, 0, 0), (0, size - tokens, 0), (0, 0, 0)])
    twice = lax.concatenate([once, once], 2)
    moved = [
        lax.dynamic_slice_in_dim(
            twice[row : row + 1], size - first[row, 0], size, 2, allow_negative_indices=False
        )
        for row in range(out.shape[0])
    ]
    offsets = lax.rem(jnp.arange(size, 2 * size, dtype=INDEX) - first, convert(size, INDEX))
    taken = lax.broadcast_in_dim(offsets < counts, out.shape, [0, 2])
    return lax.select(taken, lax.concatenate(moved, 0), cache)


@rule("shared_position")
def _shared_position(out: ResultType, slots: Value) -> Value:
    if slots.size > 1:
        raise UnsupportedError("it keeps one position for a whole batch, so it needs --batch 1")
    return lax.reshape(slots, ())


@dataclass(frozen=True)
class Position:
    """Where a call's tokens go."""

    slots: Tensor
    """Each sequence's first."""
    length: int
    """The slots of a layer that has one for every token."""
    counts: Tensor
    """How many of each sequence's tokens come before its padding."""
    may_overhang: bool
    claimed: int | None = None
    """What to tell a model that needs the cache's length as a number, and makes no use of it."""


class Layer(cache_utils.DynamicCompressedLayer):  # type: ignore[misc]
    """With no `position` it notes what the model computes; with one, it writes that from there."""

    def __init__(
        self, layers: list[Layer], given: Mapping[str, Tensor], position: Position | None
    ) -> None:
        """It becomes the next of `layers`."""
        super().__init__()
        index, self._layers = len(layers), layers
        layers.append(self)
        self._index, self._given, self._position, self._written = index, given, position, 0
        self.keys, self.values = map(given.get, names_of(index))
        self.is_initialized = self.keys is not None
        self.made: dict[State, Tensor] = {}
        self.compression_tails = _Tails(index, given)
        size = None if self.keys is None else self.keys.shape[2]
        self.is_sliding = bool(position and size and size < position.length)
        self.ring, self.sizes_asked = size if self.is_sliding else None, 0

    def __deepcopy__(self, memo: object) -> Layer:
        """A model that loops over its layers asks for one more of these for each pass."""
        return Layer(self._layers, self._given, self._position)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self._written or keys.ndim != 4 or values.ndim != 4:
            raise NotImplementedError("its cache isn't one key and one value a head and token")
        self._written, self.is_initialized = keys.shape[2], True
        key, value = names_of(self._index)
        self.keys = self._write(self.keys, keys)
        self.made[State(name=key, holds="keys", batch_axis=0, slot_axis=2)] = self.keys
        if values is keys:  # One tensor serves as both, and is kept once.
            self.values = self.keys
        else:
            self.values = self._write(self.values, values)
            self.made[State(name=value, holds="values", batch_axis=0, slot_axis=2)] = self.values
        return self.keys, self.values

    def _write(self, cache: Tensor, new: Tensor) -> Tensor:
        if not self._position:
            return new
        slots = self._position.slots
        if new.shape[2] > 1 and (self.ring or self._position.may_overhang):
            return _WRITE_LIVE(cache, new, slots, self._position.counts)
        return _WRITE(cache, new, slots % self.ring if self.ring else slots)

    def update_compressed_states(
        self,
        states: Tensor,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """`attention_mask` counts the real tokens up to each position, and ends with the call's."""
        entries, pending = compressed_names(self._index, name)
        complete = attention_mask[:, -1:] // group_size
        if self._position:
            done = attention_mask[:, -query_length - 1 : -query_length] // group_size
            kept = states = _with_entries(self._given[entries], states, done, complete - done)
        else:
            kept = torch.where((torch.arange(states.shape[1]) < complete)[..., None], states, 0)
        group = group_size if group_size > 1 else None
        record = State(name=entries, holds="compressed", batch_axis=0, slot_axis=1, group=group)
        self.made[record] = kept
        if tail is not None:
            self.made[State(name=pending, holds="recurrent", batch_axis=0)] = tail
        return states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        self.sizes_asked += bool(self.ring)
        return (self.ring or self._position.length if self._position else query_length), 0

    def get_seq_length(self) -> Any:
        if not self._position:
            return self._written
        claimed = self._position.claimed
        return (_SHARED(self._position.slots) if claimed is None else claimed) + self._written


def _with_entries(cache: Tensor, new: Tensor, first: Tensor, counts: Tensor) -> Tensor:
    """A group that isn't full, or is padding, gets no entry."""
    if new.shape[1] > 1:
        return _WRITE_LIVE(cache[:, None], new[:, None], first, counts)[:, 0]
    first = first.clamp(max=cache.shape[1] - 1)
    old = cache.gather(1, first[..., None].expand_as(new))
    return _WRITE(cache[:, None], torch.where(counts[..., None] > 0, new, old)[:, None], first)[
        :, 0
    ]


@dataclass(frozen=True)
class _Tails:
    index: int
    given: Mapping[str, Tensor]

    def get(self, stream: str) -> Tensor | None:
        return self.given.get(compressed_names(self.index, stream)[1])
