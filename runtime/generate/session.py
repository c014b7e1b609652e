"""Generation: the prompts go into the cache, and then a `decode` follows for each token."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from hloflow.runtime import padding
from hloflow.runtime.generate.context import Context, Decoder
from hloflow.runtime.generate.sampling import Sampling
from hloflow.runtime.generate.tokenizer import Text, is_messages
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.generation import DECODE, PREFILL, context_length, generates
from hloflow.spec.manifest import Manifest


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
    length = context_length(manifest.functions) or 0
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


@dataclass
class Continuation:
    """One prompt, and what has been written after it."""

    prompt: Sequence[int]
    room: int
    tokens: list[int] = field(default_factory=list)
    ended_by: Literal["stop", "max_new_tokens", "seq_len"] | None = None


def continuations(
    manifest: Manifest, prompts: Sequence[Sequence[int]], sampling: Sampling
) -> list[Continuation]:
    rooms = (room_after(manifest, len(prompt), sampling.max_new_tokens) for prompt in prompts)
    return [
        Continuation(prompt, room, ended_by=None if room else "max_new_tokens")
        for prompt, room in zip(prompts, rooms, strict=True)
    ]


def extend(
    loaded: Decoder, texts: Sequence[Continuation], sampling: Sampling, stop: Collection[int] = ()
) -> Iterator[int]:
    """Add tokens, a batch of texts at a time, and give a text's number whenever it has grown.

    The caller may end that text by setting its `ended_by`.
    """
    batch, generators = Context(loaded).batch, list(map(sampling.generator, range(len(texts))))
    for first in range(0, len(texts) if sampling.max_new_tokens != 0 else 0, batch):
        own, context = texts[first : first + batch], Context(loaded)
        rows = [*own, *[own[-1]] * (batch - len(own))]
        logits = context.start([text.prompt for text in rows])
        while True:
            for number, text in enumerate(own, first):
                if text.ended_by:
                    continue
                scores = logits[number - first].astype(np.float32, copy=False)
                _require_numbers(scores, len(text.prompt) + len(text.tokens))
                text.tokens.append(sampling.choose(scores, generators[number]))
                if text.tokens[-1] in stop:
                    text.ended_by = "stop"
                elif len(text.tokens) == text.room:
                    text.ended_by = "max_new_tokens" if sampling.max_new_tokens else "seq_len"
                yield number
            if all(text.ended_by for text in own):
                break
            # A text that has ended idles in its first slot, which nothing reads any more.
            slots = [0 if t.ended_by else len(t.prompt) + len(t.tokens) - 1 for t in rows]
            logits = context.step(np.array([text.tokens[-1] for text in rows]), np.array(slots))


def _require_numbers(logits: np.ndarray[Any, Any], position: int) -> None:
    if not np.isfinite(logits.max()):
        raise ValidationError(
            f"the model's logits are NaN or infinite at position {position}, so the text ends here",
            "If it computes in f16, this prompt overflows it: convert with --dtype bf16.",
        )


def greedy(loaded: Decoder, prompt: Sequence[int], most: int | None) -> Iterator[int]:
    """The likeliest tokens in turn, up to `most` or the end of the cache."""
    sampling = Sampling.model_validate({"max_new_tokens": most})
    [text] = continuations(loaded.manifest, [prompt], sampling)
    return (text.tokens[-1] for _ in extend(loaded, [text], sampling))


class Writing:
    """Prompts as people give them, checked before any weight is read, and their new text."""

    def __init__(
        self, text: Text, manifest: Manifest, prompt: object, chat: bool, sampling: Sampling
    ) -> None:
        self.several = isinstance(prompt, list | tuple) and bool(prompt) and not is_messages(prompt)
        prompts: Any = prompt if self.several else [prompt]
        self._text, self._sampling = text, sampling
        self._plain = [isinstance(each, str) and not chat for each in prompts]
        encoded = [text.encode(each, chat=chat) for each in prompts]
        self.texts = continuations(manifest, encoded, sampling)

    def pieces(self, loaded: Decoder) -> Iterator[tuple[int, str]]:
        """For each new token, its prompt's number and the text that is now sure, perhaps none."""
        pairs, stops = zip(self.texts, self._plain, strict=True), self._sampling.stop
        decoders = [self._text.decoder(own.prompt if plain else ()) for own, plain in pairs]
        held = [""] * len(self.texts)
        for number in extend(loaded, self.texts, self._sampling, self._text.stop):
            own = self.texts[number]
            unsent = held[number] + decoders[number](own.tokens[-1])
            if found := [unsent.index(stop) for stop in stops if stop in unsent]:
                own.ended_by, sure = "stop", min(found)
            else:
                sure = len(unsent) if own.ended_by else _before_any_start(unsent, stops)
            held[number] = unsent[sure:]
            yield number, unsent[:sure]

    def whole(self, loaded: Decoder) -> list[str]:
        written = [""] * len(self.texts)
        for number, piece in self.pieces(loaded):
            written[number] += piece
        return written


def _before_any_start(text: str, stops: Sequence[str]) -> int:
    """Where the end of `text` begins to read like a stop string."""
    starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
    return next(starts, len(text))
