"""A language model called with transformers' own cache: one that is seeded, or one that grows."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer

from hloflow.spec.generation import GAINS, IDS, MASK, POSITIONS, SEEDS
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.calling.layers import Tap, named_outputs
from hloflow.tasks.sources.calling.transformers_model import cache_argument, layer_kinds, names_of

_WINDOW = re.compile("window|chunk_size")


def windows(model: Module) -> set[int]:
    settings = model.config.get_text_config(decoder=True).to_dict()
    return {n for key, n in settings.items() if _WINDOW.search(key) and type(n) is int and n > 1}


def call_cached(model: Module, inputs: Mapping[str, Tensor], cache: Any) -> dict[str, Tensor]:
    """The model numbers the positions itself, from the cache's length or from the mask."""
    given = {IDS: inputs[IDS], MASK: inputs[MASK], str(cache_argument(model)): cache}
    return named_outputs(model(**given, use_cache=True, return_dict=True))


def call_late(model: Module, inputs: Mapping[str, Tensor], tap: Tap) -> dict[str, Tensor]:
    """`tap` is shown the keys and values that each layer makes for the case's tokens."""
    first = int(inputs[POSITIONS][0, 0])
    cache = _Seeded(len(layer_kinds(model)), inputs[SEEDS][:first], inputs[GAINS][:first], tap)
    mask = inputs[MASK][:, : first + inputs[IDS].shape[1]]
    return call_cached(model, {IDS: inputs[IDS], MASK: mask}, cache)


class _Seeded(DynamicCache):  # type: ignore[misc]
    """A layer holds its past only while it runs. Before and after, it has only the length of it."""

    def __init__(self, layers: int, seeds: Tensor, gains: Tensor, tap: Tap) -> None:
        super().__init__()
        self._seeds, self._gains, self._tap = seeds, gains, tap
        self.layers = [_of_length(len(seeds)) for _ in range(layers)]

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        for name, made in zip(names_of(layer_idx), (keys, values), strict=True):
            self._tap(name, made)
        layer, gains = DynamicLayer(), self._gains[:, None].to(values.dtype)
        layer.update(keys[:, :, self._seeds], values[:, :, self._seeds] * gains)
        self.layers[layer_idx] = _of_length(len(self._seeds) + keys.shape[2])
        return layer.update(keys, values)


def _of_length(length: int) -> Any:
    layer = DynamicLayer()
    layer.update(*torch.zeros(2, 1, 1, length, 1))
    return layer
