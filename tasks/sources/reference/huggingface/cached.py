"""A language model called with transformers' own cache: one that is seeded, or one that grows."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer, cache_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from hloflow.spec.generation import GAINS, IDS, MASK, POSITIONS, SEEDS, STATE_SAMPLE
from hloflow.tasks.sources.calling import recurrence
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.calling.layers import Tap, named_outputs
from hloflow.tasks.sources.calling.transformers_model import (
    cache_argument,
    compressed_names,
    layer_configs,
    layer_kinds,
    names_of,
)

_WINDOW = re.compile("window|chunk_size")


def windows(model: Module) -> set[int]:
    settings = (each for config in layer_configs(model) for each in config.to_dict().items())
    return {n for key, n in settings if _WINDOW.search(key) and type(n) is int and n > 1}


def call_cached(model: Module, inputs: Mapping[str, Tensor], cache: Any) -> dict[str, Tensor]:
    """The model numbers the positions itself, from the cache's length or from the mask."""
    given = {IDS: inputs[IDS], MASK: inputs[MASK], str(cache_argument(model)): cache}
    eager, length = ALL_MASK_ATTENTION_FUNCTIONS["eager"], inputs[MASK].shape[1]
    past = length - inputs[IDS].shape[1]

    def without_image(*, attention_mask: Tensor | None, **rest: Any) -> Tensor:
        """GIT puts places for an image in front of the mask, even if its cache holds none."""
        own = None if attention_mask is None else attention_mask[:, -length:]
        return eager(attention_mask=own, **rest)

    def after_past(_: Module, args: Any, named: dict[str, Any]) -> Any:
        """Bamba numbers each call's tokens from 0, and leaves it to `generate` to say otherwise."""
        own: Any = named.get(POSITIONS)
        if not torch.is_tensor(own) or own[..., 0].any():
            return None
        return args, named | {POSITIONS: own + past}

    with ExitStack() as undo:
        for module in model.modules() if inputs[MASK][:, :past].any() else ():
            undo.enter_context(module.register_forward_pre_hook(after_past, with_kwargs=True))
        ALL_MASK_ATTENTION_FUNCTIONS["eager"] = without_image
        undo.callback(ALL_MASK_ATTENTION_FUNCTIONS.pop, "eager")
        return named_outputs(model(**given, use_cache=True, return_dict=True))


def growing(model: Module) -> Any:
    """A cache that keeps every token, so that a window is left to the model's mask."""
    cache = DynamicCache()
    cache.layers = [cache_utils.DynamicCompressedLayer() for _ in layer_kinds(model)]
    return cache


def call_late(
    model: Module, inputs: Mapping[str, Tensor], layers: Sequence[str], tap: Tap
) -> dict[str, Tensor]:
    """`tap` is shown the state that each layer makes for the case's tokens."""
    first, cache = int(inputs[POSITIONS][0, 0]), recurrence.empty_cache(model)
    mask = inputs[MASK][:, : first + inputs[IDS].shape[1]]
    past = _Past(cache, inputs[SEEDS][:first], inputs[GAINS][:first], mask[0, :first] > 0, tap)
    for method in _Past.METHODS:
        setattr(cache, method, getattr(past, method))
    if recurrence.WITHOUT_ATTENTION.issuperset(layer_kinds(model)):
        mask = mask[:, first:]
    with ExitStack() as hooks:
        for name in layers if recurrence.is_recurrent(model) else ():
            show = partial(past.show_recurrent, name)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(show, prepend=True))
        return call_cached(model, {IDS: inputs[IDS], MASK: mask}, cache)


class _Past:
    """A layer holds its past only while it runs. Before and after, it has only the length of it."""

    METHODS = ("update", "update_compressed_states", "get_seq_length", "get_mask_sizes")
    """Those of the cache that it stands in for."""

    def __init__(self, cache: Any, seeds: Tensor, gains: Tensor, real: Tensor, tap: Tap) -> None:
        self._cache, self._seeds, self._gains, self._real = cache, seeds, gains, real
        self._tap, self._shown = tap, set[recurrence.Path]()
        self._taken: dict[int, int] = {}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return len(self._seeds) + self._taken.get(layer_idx, 0)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.get_seq_length(layer_idx) + query_length, 0

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        for name, made in zip(names_of(layer_idx), (keys, values), strict=True):
            self._tap(name, made)
        layer, gains = DynamicLayer(), self._gains[:, None].to(values.dtype)
        earlier = values[:, :, self._seeds]
        layer.update(keys[:, :, self._seeds], earlier if values is keys else earlier * gains)
        self._taken[layer_idx] = keys.shape[2]
        return layer.update(keys, values)

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """An earlier group is seeded as its last token is. Groups mustn't tie for a choice."""
        entries, pending = compressed_names(layer_idx, name)
        self._tap(entries, states)
        if tail is not None:
            self._tap(pending, _sample(tail))
        own = slice(group_size - 1, None, group_size)
        seeds, gains = self._seeds[self._real][own], self._gains[self._real][own]
        if group_size > 1:
            gains = gains * (1 - torch.arange(len(gains)) / (4 * len(gains)))
        layer = cache_utils.DynamicCompressedLayer()
        earlier = states[:, seeds % states.shape[1]] * gains[:, None]
        layer.compressed_states[name] = earlier.to(states.dtype)
        return layer.update_compressed_states(
            states, attention_mask, query_length, group_size, name
        )

    def show_recurrent(self, name: str, layer: Module, *_: Any) -> None:
        held = dict(recurrence.in_cache(self._cache))
        for path, module in layer.named_modules(prefix=name):
            own = recurrence.on_module(module).items()
            held |= {recurrence.module_path(path, attribute): state for attribute, state in own}
        for place in held.keys() - self._shown:
            self._tap(recurrence.name_of(place), _sample(held[place]))
        self._shown |= held.keys()


def _sample(state: Tensor) -> Tensor:
    return state.reshape(-1, state.shape[-1])[:: state.numel() // STATE_SAMPLE | 1]
