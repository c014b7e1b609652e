"""Where a transformers model keeps a recurrent state: in its cache, or on one of its modules."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import cache_utils

from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.calling.transformers_model import CACHE_PREFIX, layer_kinds

Path = tuple[str | int, ...]
"""The attributes, keys and indices that lead to a tensor."""

_BY_ATTENTION = {"keys", "values", "compressed_states", "compression_tails"}
WITHOUT_ATTENTION = {"conv", "linear_attention"}
_RECURRENT_KINDS = {*WITHOUT_ATTENTION, "hybrid", "hybrid_sliding"}
_LAYERS = (cache_utils.CacheLayerMixin, cache_utils.LinearAttentionCacheLayerMixin)


def is_recurrent(model: Module) -> bool:
    declared = getattr(model, "_is_stateful", False)
    return declared or not _RECURRENT_KINDS.isdisjoint(layer_kinds(model))


def members(holder: Any) -> dict[Any, Any]:
    """What a cache, or a part of one, holds."""
    if isinstance(holder, list):
        return dict(enumerate(holder))
    if isinstance(holder, (cache_utils.Cache, *_LAYERS)):
        own: dict[Any, Any] = vars(holder)
        return own
    return holder if isinstance(holder, dict) else {}


def in_cache(holder: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """The tensors that aren't attention's. A counter has no batch axis, and isn't among them."""
    for key, value in members(holder).items():
        if not torch.is_tensor(value):
            yield from () if key in _BY_ATTENTION else in_cache(value, (*path, key))
        elif value.ndim > 1 and key not in _BY_ATTENTION:
            yield (*path, key), value


def on_module(module: Module) -> dict[str, Tensor]:
    """Its plain attributes that may be a state."""
    return {n: value for n, value in vars(module).items() if torch.is_tensor(value) and value.ndim}


def module_path(module: str, attribute: str) -> Path:
    return (*(int(part) if part.isdigit() else part for part in module.split(".")), attribute)


def name_of(path: Path) -> str:
    """`cache.3.conv` for `layers[3].conv_states[0]`, and `cache.3.conv.1` for the next."""
    layer, *more = (part for part in path if isinstance(part, int))
    word = [part for part in path if isinstance(part, str)][-1]
    for ending in ("_states", "_state", "_cache"):
        word = word.removesuffix(ending)
    return ".".join((f"{CACHE_PREFIX}{layer}", word, *(str(n) for n in more if n)))


def empty_cache(model: Module) -> Any:
    """As the model makes it when it is given none. Its class may be the model's own."""
    code = sys.modules[type(model).__module__]
    for own in vars(code).values():
        defined = isinstance(own, type) and own.__module__ == code.__name__
        if defined and issubclass(own, cache_utils.DynamicCache):
            return own()
    return cache_utils.DynamicCache(config=model.config)
