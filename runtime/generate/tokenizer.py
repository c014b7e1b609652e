"""Between text and tokens, with the tokenizer and chat template that a bundle carries."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hloflow.runtime.generate.chat import CONTINUE, NEW_TURN, Template
from hloflow.runtime.generate.decoding import BYTE, TextStream
from hloflow.runtime.generate.messages import Messages, checked_messages, for_template, texts_of
from hloflow.runtime.generate.sampling import Sampling
from hloflow.spec.errors import InputError, missing_extra
from hloflow.spec.generation import (
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOKENS,
    TOOL_TEMPLATE,
    Assets,
    Tokens,
    json_asset,
    named_template,
)

_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")
_LONG_TEXT = 50_000
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LEVEL = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}
"""The byte for which each character of a byte-level vocabulary stands."""


class Text:
    """A bundle's tokenizer."""

    def __init__(self, bundle: Assets) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise missing_extra("generate", "Generating text") from None

        self.bundle = bundle
        if (described := bundle.asset(TOKENIZER)) is None:
            raise InputError(
                f"{bundle.root} has no tokenizer",
                "Save one beside the checkpoint (tokenizer.save_pretrained), and convert it again.",
            )
        self._tokenizer = Tokenizer.from_buffer(described)
        # An embedding model's tokenizer cuts and pads what it is given.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._settings = json_asset(bundle, TOKENIZER_CONFIG)
        self._tokenizer.encode_special_tokens = bool(self._settings.get("split_special_tokens"))
        self._tokens = Tokens.model_validate_json(bundle.asset(TOKENS) or b"{}")
        self._templates: dict[bool, Template] = {}

    @property
    def stop(self) -> tuple[int, ...]:
        return self._tokens.stop

    def encode(
        self,
        prompt: str | Messages,
        *,
        chat: bool = False,
        answered: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """With `chat`, a text is a user's message. A chat's special tokens are its template's.

        One that is `answered` ends with its last turn, whole. `variables` are for the template.
        """
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        whole = {CONTINUE: False, NEW_TURN: False} if answered else {}
        plain = isinstance(prompt, str)
        text = (
            prompt
            if isinstance(prompt, str)
            else self._as_chat(prompt, whole | {**(variables or {})})
        )
        try:
            text.encode()
            if len(text) > _LONG_TEXT:  # Only this form lets other threads run meanwhile.
                return list(
                    self._tokenizer.encode_batch_fast([text], add_special_tokens=plain)[0].ids
                )
            return list(self._tokenizer.encode(text, add_special_tokens=plain).ids)
        except UnicodeEncodeError:
            raise InputError("the prompt isn't UTF-8 text", "Check its encoding.") from None
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(
                f"the bundle's tokenizer can't encode the prompt: {error}",
                "Use words that its vocabulary has.",
            ) from None

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        piece = self._tokenizer.id_to_token(token) or ""
        alone, twice = self.decode([token]), self.decode([token, token])
        if "\ufffd" in alone and (byte := BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[0][3:-1])
        if "\ufffd" in alone and {*piece} <= _BYTE_LEVEL.keys():
            return bytes(map(_BYTE_LEVEL.__getitem__, piece))
        return (twice[len(alone) :] if twice.startswith(alone) else alone).encode()

    def refuse_placeholders(self, tokens: Sequence[int]) -> None:
        """A model for text and images has a token that stands where an image's features go."""
        for token, kind in self._placeholders.items():
            if token in tokens:
                raise InputError(
                    f"the prompt has {self._tokenizer.id_to_token(token)}, which stands for the "
                    f"model's {kind} input, and the bundle takes only text",
                    "Take it out: the model would answer without having seen anything.",
                )

    @functools.cached_property
    def _placeholders(self) -> dict[int, str]:
        return {
            token: named[1]
            for key, token in json_asset(self.bundle, "config.json").items()
            if (named := _PLACEHOLDER.fullmatch(key)) and isinstance(token, int)
        }

    def stream(self, after: Sequence[int], how: Sampling) -> TextStream:
        return TextStream(self._tokenizer, after, how)

    def template(self, *, tools: bool) -> Template:
        """Some models have a second one, for a chat with tools."""
        if tools not in self._templates:
            own = tools and self.bundle.asset(TOOL_TEMPLATE)
            older = tools and named_template(self._settings, "tool_use")
            source = own or (older.encode() if older else self.bundle.asset(TEMPLATE))
            if source is None:
                raise InputError(
                    f"{self.bundle.root} has no chat template, since its source had none",
                    "Give plain text, and no messages or --chat.",
                )
            self._templates[tools] = Template(source.decode())
        return self._templates[tools]

    def _as_chat(self, prompt: Messages, variables: Mapping[str, Any]) -> str:
        messages = for_template(checked_messages(prompt))
        template = self.template(tools=variables.get("tools") is not None)
        if self._settings.get("sanitize_control_tokens"):
            self._refuse_control_tokens(" ".join(t for m in messages for t in texts_of(m) or ()))
        return template.render(messages, {**self._tokens.special, **variables})

    def _refuse_control_tokens(self, text: str) -> None:
        for added in self._tokenizer.get_added_tokens_decoder().values():
            if added.special and added.content in text:
                raise InputError(
                    f"a message holds {added.content}, which the tokenizer's "
                    "sanitize_control_tokens would have read as plain text, and hloflow can't",
                    "Take it out of the message.",
                )
