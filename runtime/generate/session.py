"""Generation: the prompts go into the cache, and then a `decode` follows for each token."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from hloflow.runtime import padding
from hloflow.runtime.generate import argmax, settings
from hloflow.runtime.generate.chat import CONTINUE, NEW_TURN, continues
from hloflow.runtime.generate.context import Context
from hloflow.runtime.generate.described import DescribedContext
from hloflow.runtime.generate.messages import is_messages
from hloflow.runtime.generate.penalties import penalised
from hloflow.runtime.generate.sampling import Sampling
from hloflow.runtime.generate.tokenizer import Text
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError, ValidationError, did_you_mean, some
from hloflow.spec.generation import DECODE, PREFILL, context_length, generates
from hloflow.spec.manifest import Manifest


class Generator(Protocol):
    """What is needed of a loaded bundle."""

    manifest: Manifest

    def context(self, prompts: int, longest: int, slots: int) -> Context | DescribedContext: ...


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
        "A causal language model's Hugging Face checkpoint gives a bundle that has them. So "
        "does an export with a description, as docs/several-functions.md shows.",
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
    texts = []
    for prompt in prompts:
        room = room_after(manifest, len(prompt), sampling.max_new_tokens)
        most = sampling.most_after(len(prompt))
        if most is not None and most <= 0 and sampling.max_new_tokens is None:
            raise InputError(
                f"the prompt has {len(prompt)} tokens, and the max_length or max_new_tokens of the "
                "generation settings allows none after them",
                "Pass --max-new-tokens, which overrides both.",
            )
        room = room if most is None else min(room, most)
        texts.append(Continuation(prompt, room, ended_by=None if room else "max_new_tokens"))
    return texts


def extend(loaded: Generator, texts: Sequence[Continuation], sampling: Sampling) -> Iterator[int]:
    """Add tokens, a batch of texts at a time, and give a text's number whenever it has grown.

    The caller may end that text by setting its `ended_by`.
    """
    generators = list(map(sampling.generator, range(len(texts))))
    plain, end = sampling.takes_the_likeliest, 0
    while (waiting := texts[end:]) and sampling.max_new_tokens != 0:
        longest = max(len(text.prompt) for text in waiting)
        most = max(len(text.prompt) + text.room - 1 for text in waiting)
        context = loaded.context(len(waiting), longest, most)
        own, first, end = waiting[: context.batch], end, end + context.batch
        rows = [*own, *[own[-1]] * (context.batch - len(own))]
        made = context.start([text.prompt for text in rows])
        made, step = (argmax.on_host(made), context.greedy_step) if plain else (made, context.step)
        while True:
            for number, text in enumerate(own, first):
                if text.ended_by:
                    continue
                row = made[number - first]
                token = int(row) if plain else _choose(row, text, sampling, generators[number])
                if token == argmax.NOT_FINITE:
                    raise _not_finite(len(text.prompt) + len(text.tokens))
                text.tokens.append(token)
                if text.tokens[-1] in sampling.eos_token_id:
                    text.ended_by = "stop"
                elif len(text.tokens) == text.room:
                    asked = text.room == sampling.most_after(len(text.prompt))
                    text.ended_by = "max_new_tokens" if asked else "seq_len"
                yield number
            if all(text.ended_by for text in own):
                break
            # A text that has ended writes to its first slot, which nothing reads any more.
            slots = [0 if t.ended_by else len(t.prompt) + len(t.tokens) - 1 for t in rows]
            made = step(np.array([text.tokens[-1] for text in rows]), np.array(slots))


def _choose(logits: Array, text: Continuation, how: Sampling, draws: np.random.Generator) -> int:
    scores = logits.astype(np.float32, copy=False)
    if not np.isfinite(scores.max()):
        return argmax.NOT_FINITE
    return how.choose(penalised(scores, text.prompt, text.tokens, how), draws)


def _not_finite(position: int) -> ValidationError:
    return ValidationError(
        f"the model's logits are NaN or infinite at position {position}, so the text ends here",
        "If it computes in f16, this prompt overflows it: convert with --dtype bf16.",
    )


def greedy(loaded: Generator, prompt: Sequence[int], most: int | None) -> Iterator[int]:
    """The likeliest tokens in turn, with no penalties, up to `most` or the end of the cache."""
    sampling = Sampling.model_validate({"max_new_tokens": most})
    [text] = continuations(loaded.manifest, [prompt], sampling)
    return (text.tokens[-1] for _ in extend(loaded, [text], sampling))


class Generation:
    """Prompts as people give them, checked before any weight is read, and their new text."""

    def __init__(
        self, text: Text, manifest: Manifest, prompt: object, chat: bool, given: Mapping[str, Any]
    ) -> None:
        """`given` has generation settings, and variables of the chat template."""
        self.several = isinstance(prompt, list | tuple) and bool(prompt) and not is_messages(prompt)
        prompts: Any = prompt if self.several else [prompt]
        own = {name: value for name, value in given.items() if name in settings.NAMES}
        self._sampling = settings.resolve(text.bundle, own, text.stop)
        variables = {name: value for name, value in given.items() if name not in own}
        _require_read(variables, text, chat or not all(isinstance(each, str) for each in prompts))
        encoded = [text.encode(each, chat=chat, variables=variables) for each in prompts]
        self.texts, self._streams = continuations(manifest, encoded, self._sampling), []
        for each, tokens in zip(prompts, encoded, strict=True):
            text.refuse_placeholders(tokens)
            reads_on = not chat if isinstance(each, str) else continues(each, variables)
            self._streams.append(text.stream(tokens if reads_on else (), self._sampling))

    def pieces(self, loaded: Generator) -> Iterator[tuple[int, str]]:
        """For each new token, its prompt's number and the text that is now final, perhaps none."""
        for number in extend(loaded, self.texts, self._sampling):
            own, stream = self.texts[number], self._streams[number]
            piece = stream.add(own.tokens[-1], last=own.ended_by is not None)
            own.ended_by = "stop" if stream.stopped else own.ended_by
            yield number, piece

    def whole(self, loaded: Generator) -> list[str]:
        written = [""] * len(self.texts)
        for number, piece in self.pieces(loaded):
            written[number] += piece
        return written


def _require_read(variables: Mapping[str, Any], text: Text, is_chat: bool) -> None:
    """Refuse a variable that the template doesn't read, since it would be silently ignored."""
    for name in ("tools", "documents"):
        value = variables.get(name) or []
        if not isinstance(value, list | tuple) or not all(isinstance(v, Mapping) for v in value):
            raise InputError(
                f"{name} must be a list of objects, and is {value!r:.60}",
                "Describe each one as JSON, in the form that the model's card shows.",
            )
    for name in variables.keys() & {"enable_thinking", CONTINUE, NEW_TURN}:
        if isinstance(variables[name], str):  # To a template, any text is true.
            raise InputError(f"{name} can't be {variables[name]!r:.60}", "Write true or false.")
    read = text.template(tools=variables.get("tools") is not None).variables if is_chat else ()
    for name, value in variables.items():
        if name not in read and value not in (None, []):
            raise InputError(
                f"{name} isn't a generation setting, and "
                + (
                    "the bundle's chat template doesn't read it"
                    if is_chat
                    else "a plain prompt has no chat template to read it"
                ),
                did_you_mean(name, {*settings.NAMES, *read}, 0.8),
                f"Leave it out. The template reads {some(sorted(read), 12)}."
                if is_chat
                else "Leave it out, or pass --chat.",
            )
