"""A causal language model called with a KV cache that is plain tensors, going in and coming out.

Every layer keeps a slot for every position, and a sliding window is left to the model's own mask.
transformers' static cache rolls its window by a Python counter, which tracing would freeze.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from jax import lax
from transformers import cache_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function

from hloflow.spec.generation import IDS, MASK, POSITIONS
from hloflow.spec.wiring import State
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.calling.layers import named_outputs
from hloflow.tasks.sources.calling.transformers_model import cache_argument, layer_kinds, names_of
from hloflow.tasks.sources.read.torch.exporter import define_op
from hloflow.tasks.sources.read.torch.lowering.table import (
    INDEX,
    ResultType,
    UnsupportedError,
    Value,
    convert,
    rule,
)

_WRITE = define_op(
    "write_slots(Tensor cache, Tensor new, Tensor slots) -> Tensor",
    lambda cache, new, slots: cache.scatter(
        2, (slots + torch.arange(new.shape[2]))[:, None, :, None].expand_as(new), new
    ),
    lambda cache, new, slots: torch.empty_like(cache),
)
_SHARED = define_op(
    "shared_position(Tensor slots) -> Tensor",
    lambda slots: slots[0, 0].clone(),
    lambda slots: slots.new_empty(()),
)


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


@rule("shared_position")
def _shared_position(out: ResultType, slots: Value) -> Value:
    if slots.size > 1:
        raise UnsupportedError("it keeps one position for a whole batch, so it needs --batch 1")
    return lax.reshape(slots, ())


class _Layer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """With no `slots` it notes what the model computes; with them, it writes that from there."""

    def __init__(self, keys: Tensor, values: Tensor, slots: Tensor | None) -> None:
        super().__init__()
        self.keys, self.values, self.slots, self.written = keys, values, slots, 0
        self.is_initialized = slots is not None

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.written or keys.ndim != 4 or values.ndim != 4:
            raise NotImplementedError("its cache isn't one key and one value a head and token")
        self.written, self.is_initialized = keys.shape[2], True
        if self.slots is not None:
            keys = _WRITE(self.keys, keys, self.slots)
            values = _WRITE(self.values, values, self.slots)
        self.keys, self.values = keys, values
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return (query_length if self.slots is None else self.keys.shape[2]), 0

    def get_seq_length(self) -> Any:
        return self.written if self.slots is None else _SHARED(self.slots) + self.written


class _Cache(cache_utils.Cache):  # type: ignore[misc]
    def __init__(self, model: Module, given: Mapping[str, Tensor]) -> None:
        slots = given.get(POSITIONS)
        pairs = (map(given.get, names_of(index)) for index in range(len(layer_kinds(model))))
        layers = [_Layer(k, v, None if k is None else slots) for k, v in pairs]
        super().__init__(layers=layers)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0  # It differs between sequences, so `_queries_at` adds it.

    def tensors(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for index, layer in enumerate(self.layers)
            if layer.written
            for name, tensor in zip(names_of(index), (layer.keys, layer.values), strict=True)
        }


def state_of(name: str) -> State:
    """transformers lays keys and values out as [batch, heads, slots, width]."""
    holds: Any = f"{name.rpartition('.')[2]}s"
    return State(name=name, holds=holds, batch_axis=0, slot_axis=2)


def _call(model: Module, cache: _Cache, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    settings = {str(cache_argument(model)): cache, "use_cache": True, "return_dict": True}
    return named_outputs(model(**inputs, **settings)) | cache.tensors()


def prefill(model: Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What `forward` gives, and then each layer's keys and values."""
    return _call(model, _Cache(model, {}), inputs)


def decode(
    model: Module, inputs: Mapping[str, Tensor], *, skips_padding: bool
) -> dict[str, Tensor]:
    """Each sequence's tokens, from its slot on. One that `skips_padding` numbers only real ones."""
    slots, mask, count = inputs[POSITIONS], inputs[MASK], inputs[IDS].shape[1]
    every = slots + torch.arange(count) if count > 1 else slots
    mask = mask * (torch.arange(mask.shape[1]) <= (every[:, -1:] if count > 1 else slots))
    given = {IDS: inputs[IDS], MASK: mask}
    if POSITIONS in inspect.signature(model.forward).parameters:
        given[POSITIONS] = every
        if skips_padding:
            counted = mask.cumsum(1).gather(1, every) if count > 1 else mask.sum(1, keepdim=True)
            given[POSITIONS] = counted - 1
    with _queries_at(slots):
        return _call(model, _Cache(model, inputs), given)


@contextmanager
def _queries_at(slots: Tensor) -> Iterator[None]:
    """Have every mask, windowed or not, take each sequence's queries to start at its own slot."""
    eager = ALL_MASK_ATTENTION_FUNCTIONS["eager"]

    def build(*args: Any, mask_function: Any = causal_mask_function, **kwargs: Any) -> Tensor:
        def moved(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return mask_function(batch, head, query + slots[:, 0][batch], key)

        return eager(*args, mask_function=moved, **kwargs)

    ALL_MASK_ATTENTION_FUNCTIONS["eager"] = build
    try:
        yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["eager"]
