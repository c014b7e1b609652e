"""A transformers model as named tensors in and out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import cache_utils

from hloflow.spec.generation import MASK
from hloflow.tasks.base.origin import EMBEDDING
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.calling.layers import named_outputs

CACHE_PREFIX = "cache."


def call_forward(model: Module, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    accepted = inspect.signature(model.forward).parameters
    uncached = {"use_cache": False} if "use_cache" in accepted else {}
    return named_outputs(model(**given, return_dict=True, **uncached))


def add_embedding(model: Module, embed: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Have the model return `embed(hidden state, mask)` too."""

    def hook(_: Module, args: Any, given: dict[str, Any], output: Any) -> dict[str, Tensor]:
        hidden = output["last_hidden_state"]
        mask = given[MASK] if MASK in given else torch.ones_like(hidden[..., 0], dtype=torch.int64)
        return {EMBEDDING: embed(hidden, mask), "last_hidden_state": hidden}

    model.register_forward_hook(hook, with_kwargs=True)


def names_of(layer: int) -> tuple[str, str]:
    return f"{CACHE_PREFIX}{layer}.key", f"{CACHE_PREFIX}{layer}.value"


def compressed_names(layer: int, stream: str) -> tuple[str, str]:
    """Those of a stream's entries, and of the tokens that don't fill a group yet."""
    return f"{CACHE_PREFIX}{layer}.{stream}", f"{CACHE_PREFIX}{layer}.{stream}.tail"


def layer_kinds(model: Module) -> list[str]:
    """What each layer keeps between tokens, in transformers' words."""
    text = model.config.get_text_config(decoder=True)
    return list(cache_utils.get_layer_types_and_kwargs(text)[0])


def layer_windows(model: Module) -> list[int | None]:
    """For each layer, how far back it attends, if that is limited."""
    text = model.config.get_text_config(decoder=True)
    settings = cache_utils.get_layer_types_and_kwargs(text)[1]
    return [each.get("sliding_window") for each in settings] if isinstance(settings, list) else []


def cache_argument(model: Module) -> str | None:
    accepted = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in accepted), None)
