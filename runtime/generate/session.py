"""Greedy generation: one `prefill`, then a `decode` for each token, on a cache that stays put."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

import numpy as np

from hloflow.runtime import arguments, padding, xla
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.generation import DECODE, IDS, LOGITS, MASK, POSITIONS, PREFILL, generates
from hloflow.spec.manifest import Manifest

Buffers = dict[str, xla.Buffer]


class Decoder(Protocol):
    """What is needed of a loaded bundle."""

    manifest: Manifest

    def call(self, function: str, steps: Sequence[Arrays], cache: Buffers) -> list[Buffers]: ...


def require_generation(manifest: Manifest) -> None:
    if generates(manifest.functions):
        return
    if manifest.job.options.get("forward_only"):
        raise InputError(
            "the bundle can't generate: it was converted with --forward-only",
            "Convert its source again without that option.",
        )
    raise InputError(
        f"the bundle can't generate, as it has no {PREFILL} and {DECODE}",
        *manifest.notes,
        "A causal language model's Hugging Face checkpoint gives a bundle that has them.",
    )


def room_after(manifest: Manifest, prompt: int, wanted: int | None) -> int:
    """How many tokens may follow a prompt. The last of them needs no slot in the cache."""
    require_generation(manifest)
    length = manifest.functions[PREFILL].inputs[0].shape[-1] or 0
    room = length - prompt + 1
    if not prompt:
        raise InputError("the prompt has no tokens", "Give some text to continue.")
    if prompt > length:
        raise padding.too_long(f"the prompt has {prompt} tokens", prompt + (wanted or 0), length)
    if wanted is not None and wanted > room:
        raise padding.too_long(
            f"the prompt and {wanted} new tokens need {prompt + wanted - 1} positions",
            prompt + wanted - 1,
            length,
            f"lower --max-new-tokens to {room}",
        )
    return room if wanted is None else wanted


def greedy(
    loaded: Decoder, prompt: Sequence[int], most: int | None, stop: Collection[int] = ()
) -> Iterator[int]:
    """The likeliest tokens in turn, up to a stop token, `most`, or the end of the cache."""
    count = room_after(loaded.manifest, len(prompt), most)
    if count < 1:
        return
    prefill = loaded.manifest.functions[PREFILL]
    batch, length = prefill.inputs[0].static_shape or ()
    # Later slots are hidden by causality until they are written, so the mask stays all ones.
    ids = np.tile([*prompt, *[prompt[-1]] * (length - len(prompt))], (batch, 1))
    bound = arguments.bind(prefill.inputs, {IDS: ids})
    [made] = loaded.call(PREFILL, [bound], {})
    cache = {name: made.pop(name) for name in prefill.cache}
    logits = xla.to_host(made.pop(LOGITS))[0, len(prompt) - 1]
    for slot in range(len(prompt), len(prompt) + count):
        token = int(logits.astype(np.float32, copy=False).argmax())
        if np.isnan(logits[token]):  # The first NaN wins an argmax.
            raise ValidationError(
                f"the model's logits are NaN at position {slot}, so the text ends here",
                "If it computes in f16, this prompt overflows it: convert with --dtype bf16.",
            )
        yield token
        if token in stop or slot == len(prompt) + count - 1:
            return
        column = np.ones((batch, 1), bound[IDS].dtype)
        step = {IDS: token * column, POSITIONS: slot * column, MASK: bound[MASK]}
        [made] = loaded.call(DECODE, [step], cache)
        logits = xla.to_host(made[LOGITS])[0, 0]
