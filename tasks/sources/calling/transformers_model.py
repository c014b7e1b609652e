"""A transformers model as named tensors in and out."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from transformers import cache_utils, masking_utils

from hloflow.spec.generation import MASK
from hloflow.tasks.base.origin import EMBEDDING
from hloflow.tasks.base.process.attributes import swapped
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.calling.layers import named_outputs

CACHE_PREFIX = "cache."
COUNTS = "create_compression_mask"
"""The function of transformers that counts the real tokens up to each position, for an indexer."""


def call_forward(model: Module, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    accepted = inspect.signature(model.forward).parameters
    uncached = {"use_cache": False} if "use_cache" in accepted else {}
    with right_padding_counted(model):
        return named_outputs(model(**given, return_dict=True, **uncached))


def code_with(model: Module, name: str) -> set[ModuleType]:
    """The Python modules that define the model's classes, and have that name."""
    code = (sys.modules.get(type(module).__module__) for module in model.modules())
    return {each for each in code if each and hasattr(each, name)}


def ones_after_text(mask: Tensor) -> Tensor:
    """A mask in which the padding after each sequence's last real token counts as real."""
    return torch.where(mask.cumsum(1) == mask.sum(1, keepdim=True), 1, mask)


@contextmanager
def right_padding_counted(model: Module) -> Iterator[None]:
    """An indexer may take all the padding to be on the left, and then scores the wrong keys.

    It is causal, so counting the padding on the right as tokens gives the unpadded text's answer.
    """

    def counts(*, attention_mask: Tensor | None, **rest: Any) -> Tensor:
        own = None if attention_mask is None else ones_after_text(attention_mask)
        return masking_utils.create_compression_mask(attention_mask=own, **rest)

    with ExitStack() as undo:
        for code in code_with(model, COUNTS):
            undo.enter_context(swapped(code, **{COUNTS: counts}))
        yield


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


def layer_configs(model: Module) -> list[Any]:
    """Each layer's, if they differ. The model's own then refuses to give what differs."""
    text = model.config.get_text_config(decoder=True)
    return list(text.per_layer_config) if text.is_heterogeneous else [text]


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
