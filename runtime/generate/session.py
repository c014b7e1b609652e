"""Generation: the prompts go into the cache, and then a `decode` follows for each token."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hloflow.runtime import padding
from hloflow.runtime.generate import settings
from hloflow.runtime.generate.chat import CONTINUE, NEW_TURN, continues
from hloflow.runtime.generate.continuation import Continuation
from hloflow.runtime.generate.decoding import TextStream
from hloflow.runtime.generate.engine import Engine, Generator
from hloflow.runtime.generate.messages import is_messages
from hloflow.runtime.generate.results import Pieces, Written
from hloflow.runtime.generate.sampling import Sampling
from hloflow.runtime.generate.saved import SavedStates
from hloflow.runtime.generate.tokenizer import Text
from hloflow.spec.errors import InputError, did_you_mean, some
from hloflow.spec.generation import DECODE, PREFILL, context_length, generates
from hloflow.spec.manifest import Manifest

MOST_LOGPROBS = 20


class TokenIds(tuple[int, ...]):
    """A prompt that needs no tokenizer."""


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


def continuations(
    manifest: Manifest, prompts: Sequence[Sequence[int]], sampling: Sampling
) -> list[Continuation]:
    texts = []
    for number, prompt in enumerate(prompts):
        room = room_after(manifest, len(prompt), sampling.max_new_tokens)
        most = sampling.most_after(len(prompt))
        if most is not None and most <= 0 and sampling.max_new_tokens is None:
            raise InputError(
                f"the prompt has {len(prompt)} tokens, and the max_length or max_new_tokens of the "
                "generation settings allows none after them",
                "Pass --max-new-tokens, which overrides both.",
            )
        room = room if most is None else min(room, most)
        texts.append(Continuation(prompt, room, sampling, sampling.generator(number)))
        texts[-1].ended_by = None if room else "max_new_tokens"
    return texts


def extend(
    loaded: Generator, texts: Sequence[Continuation], saved: SavedStates | None = None
) -> Iterator[int]:
    """Add tokens, and give a text's number whenever it has grown.

    The caller may end that text by setting its `ended_by`.
    """
    engine, numbers = Engine(loaded, saved), {text: n for n, text in enumerate(texts)}
    engine.waiting += (text for text in texts if not text.ended_by)
    while engine.is_busy:
        for text in engine.step():
            if text.error:
                raise text.error
            yield numbers[text]


def greedy(loaded: Generator, prompt: Sequence[int], most: int | None) -> Iterator[int]:
    """The likeliest tokens in turn, with no penalties, up to `most` or the end of the cache."""
    sampling = Sampling.model_validate({"max_new_tokens": most})
    [text] = continuations(loaded.manifest, [prompt], sampling)
    return (text.tokens[-1] for _ in extend(loaded, [text]))


class Generation:
    """Prompts as people give them, checked before any weight is read, and their new text."""

    def __init__(
        self,
        text: Text,
        manifest: Manifest,
        prompt: object,
        chat: bool,
        given: Mapping[str, Any],
        logprobs: int | None = None,
        copies: int = 1,
    ) -> None:
        """`given` has generation settings, and variables of the chat template.

        Each prompt gets so many `copies` among the `texts`.
        """
        if logprobs is not None and not (type(logprobs) is int and 0 <= logprobs <= MOST_LOGPROBS):
            raise InputError(
                f"logprobs can't be {logprobs!r:.60}",
                f"Give the number of alternatives for each token, from 0 to {MOST_LOGPROBS}.",
            )
        self.several = isinstance(prompt, list | tuple) and bool(prompt) and not is_messages(prompt)
        prompts: Any = prompt if self.several else [prompt]
        own = {name: value for name, value in given.items() if name in settings.NAMES}
        sampling = settings.resolve(text.bundle, own, text.stop)
        variables = {name: value for name, value in given.items() if name not in own}
        chats = [chat or not isinstance(each, str | TokenIds) for each in prompts]
        _require_read(variables, text, any(chats))
        encoded = [
            each
            if isinstance(each, TokenIds)
            else text.encode(each, chat=chat, variables=variables)
            for each in prompts
        ]
        self.texts = continuations(manifest, [e for e in encoded for _ in range(copies)], sampling)
        self._streams: dict[Continuation, TextStream] = {}
        for number, made in enumerate(self.texts):
            each, is_chat = prompts[number // copies], chats[number // copies]
            text.refuse_placeholders(made.prompt)
            reads_on = not is_chat or (not isinstance(each, str) and continues(each, variables))
            self._streams[made] = text.stream(made.prompt if reads_on else (), sampling)
            made.ask_logprobs(logprobs)
            made.resumes = is_chat

    def piece(self, grown: Continuation) -> str:
        """The text that its new token has made final, perhaps none. A stop string ends it."""
        stream = self._streams[grown]
        piece = stream.add(grown.tokens[-1], last=grown.ended_by is not None)
        grown.ended_by = "stop" if stream.stopped else grown.ended_by
        return piece

    def pieces(
        self, loaded: Generator, saved: SavedStates | None = None
    ) -> Iterator[tuple[int, str]]:
        """For each new token, its prompt's number and its `piece`."""
        return ((n, self.piece(self.texts[n])) for n in extend(loaded, self.texts, saved))

    def results(self, loaded: Generator, saved: SavedStates) -> Pieces | list[Written]:
        pieces = self.pieces(loaded, saved)
        if not self.several:
            return Pieces((piece for _, piece in pieces if piece), self.texts[0])
        written = [""] * len(self.texts)
        for number, piece in pieces:
            written[number] += piece
        return list(map(Written.of, written, self.texts))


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
