"""A transformers model's functions: `forward`, and where it can be done `prefill` and `decode`.

One trace gives both `forward` and `prefill`, which only returns more, so they share their programs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from hloflow.spec.errors import InputError
from hloflow.spec.generation import (
    DECODE,
    FORWARD,
    IDS,
    LOGITS,
    MASK,
    POSITIONS,
    PREFILL,
)
from hloflow.spec.signature import TensorSpec
from hloflow.tasks.model import Function
from hloflow.tasks.read.huggingface import kv_cache
from hloflow.tasks.read.huggingface.inputs import (
    call_forward,
    counts_from_padding_row,
    paddable_lengths,
    rope_switch,
)
from hloflow.tasks.read.torch.arrays import Module
from hloflow.tasks.read.torch.exporter import Bind, lower, trace

_KEYS_AND_VALUES = {"full_attention", "sliding_attention", "chunked_attention", "dummy"}


def export_functions(
    model: Module, inputs: Sequence[TensorSpec], bind: Bind, *, forward_only: bool
) -> tuple[dict[str, Function], list[str]]:
    """The functions by name, and a note on why a model that generates has only `forward`."""
    reason = None
    if model.can_generate() and not forward_only:
        try:
            if not (reason := _obstacle(model, inputs)):
                return _with_cache(model, inputs, bind), []
        except MemoryError:
            raise
        except Exception as error:  # If `forward` is at fault too, it fails again below.
            reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    forward = lower(trace(model, inputs, call_forward), bind)
    forward = replace(forward, lengths=paddable_lengths(model, inputs, forward.outputs))
    note = f"The bundle has only forward, with no prefill or decode: {reason}."
    return {FORWARD: forward}, [note] if reason else []


def _obstacle(model: Module, inputs: Sequence[TensorSpec]) -> str | None:
    """What would make a token at a time differ from `forward`, or can't be expressed."""
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder, and only causal language models get a KV cache"
    if [spec.name for spec in inputs] != [IDS, MASK] or inputs[0].shape != inputs[1].shape:
        return f"its inputs aren't just {IDS} and an {MASK} of the same shape"
    both_ways = getattr(config, "use_bidirectional_attention", 0) in (True, "all")
    if both_ways or not getattr(config, "is_causal", True):
        return "its attention isn't causal"
    if not kv_cache.cache_argument(model):
        return "its forward takes no KV cache"
    try:
        kinds = kv_cache.layer_kinds(model)
    except (AttributeError, TypeError):
        return "its config doesn't say which layers it has"
    if others := sorted(set(kinds) - _KEYS_AND_VALUES):
        return f"its {others[0]} layers keep a state other than keys and values"
    if counts_from_padding_row(model):
        return "it numbers positions by the tokens before them, which decode doesn't see"
    length = inputs[0].shape[-1] or 0
    if (switch := rope_switch(model)) and length > switch:
        return f"its RoPE changes scale after {switch} positions; use --seq-len {switch} or less"
    for name, buffer in model.named_buffers():
        square = buffer.ndim > 1 and buffer.shape[-1] == buffer.shape[-2] >= length
        known = square and buffer.dtype == torch.bool and type(buffer) is torch.Tensor
        if known and not buffer.is_meta and not buffer[..., length - 1, :length].all():
            return (
                f"the window in {name} takes every query to be the last; lower --seq-len to fit it"
            )
    return None


def _with_cache(model: Module, inputs: Sequence[TensorSpec], bind: Bind) -> dict[str, Function]:
    ids, mask = inputs
    batch, length = ids.static_shape or ()
    whole = trace(model, inputs, kv_cache.prefill)
    prefill = lower(whole, bind)
    cache = [spec for spec in prefill.outputs if spec.name.startswith(kv_cache.PREFIX)]
    own = prefill.outputs[: len(prefill.outputs) - len(cache)]
    if not cache or any((spec.shape[0], spec.shape[2]) != (batch, length) for spec in cache):
        raise InputError("it doesn't keep a key and a value for each token")
    if [spec.shape[:2] for spec in own if spec.name == LOGITS] != [ids.shape]:
        raise InputError(f"it doesn't give {LOGITS} for each token")

    token = ids.model_copy(update={"shape": (batch, 1)})
    slots = token.model_copy(update={"name": POSITIONS, "limit": length})
    skips = bool(whole.layers) and MASK in whole.inputs_behind(whole.layers[0].input)
    step = functools.partial(kv_cache.decode, skips_padding=skips)
    decode = lower(trace(model, [token, slots, mask, *cache], step), bind)
    if list(decode.outputs[-len(cache) :]) != cache:
        raise InputError("its cache for one token isn't laid out as it is for many")

    names, padding = tuple(spec.name for spec in cache), paddable_lengths(model, inputs, own)
    return {
        FORWARD: replace(prefill, outputs=own, probes=(*names, *prefill.probes), lengths=padding),
        PREFILL: replace(prefill, cache=names, lengths=padding),
        DECODE: replace(decode, cache=names),
    }
