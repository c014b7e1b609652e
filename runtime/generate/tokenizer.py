"""Between text and tokens, with the tokenizer and chat template that a bundle carries."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, Protocol

from hloflow.spec.errors import InputError, missing_extra
from hloflow.spec.generation import TEMPLATE, TOKENIZER, TOKENS, Tokens

_MARKER = "7301946528"
"""A prompt that trimming, quoting and changing case all leave as it is."""


Messages = Sequence[Mapping[str, Any]]


def is_messages(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(each, Mapping) for each in prompt)


def checked_messages(prompt: Any) -> Messages:
    if not is_messages(prompt):
        raise InputError(
            f"a prompt must be a text or a list of messages, and this is {prompt!r:.60}",
            'Write a message like {"role": "user", "content": "Hello"}. For token ids, use `run`.',
        )
    for number, message in enumerate(prompt, 1):
        said = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not (
            said and (isinstance(message.get("content"), str | list) or "tool_calls" in message)
        ):
            raise InputError(
                f"message {number} needs a role and a content, and is {message!r:.80}",
                'Write it like {"role": "user", "content": "Hello"}.',
            )
    return list(prompt)


class Assets(Protocol):
    """A bundle, or what will be one."""

    @property
    def root(self) -> str: ...

    def asset(self, name: str) -> bytes | None: ...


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
        # A tokenizer that was saved after training may still cut or pad what it is given.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokens = Tokens.model_validate_json(bundle.asset(TOKENS) or b"{}")

    @property
    def stop(self) -> tuple[int, ...]:
        return self._tokens.stop

    def encode(
        self, prompt: str | Messages, *, chat: bool = False, answered: bool = False
    ) -> list[int]:
        """With `chat`, a text is a user's message. A chat's special tokens are its template's.

        One that is `answered` doesn't end with the start of the model's next turn.
        """
        if not isinstance(prompt, str):
            text, chat = self._as_chat(checked_messages(prompt), answered), True
        else:
            text = self._as_chat([{"role": "user", "content": prompt}]) if chat else prompt
        try:
            text.encode()
            return list(self._tokenizer.encode(text, add_special_tokens=not chat).ids)
        except UnicodeEncodeError:
            raise InputError("the prompt isn't UTF-8 text", "Check its encoding.") from None
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(
                f"the bundle's tokenizer can't encode the prompt: {error}",
                "Use words that its vocabulary has.",
            ) from None

    def decoder(self, after: Sequence[int] = ()) -> Callable[[int], str]:
        """Gives the text that each token adds. A character of several waits until it is whole.

        They are decoded `after` the text that they continue, since many tokenizers drop the space
        in front of a first word.
        """
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream([t for t in after if t not in self.stop], skip_special_tokens=True)
        return lambda token: "" if token in self.stop else stream.step(self._tokenizer, token) or ""

    def _as_chat(self, messages: Messages, answered: bool = False) -> str:
        if (template := self.bundle.asset(TEMPLATE)) is None:
            raise InputError(
                f"{self.bundle.root} has no chat template, since its source had none",
                "Give plain text, and no messages or --chat.",
            )
        environment = _sandbox()

        def render(form: Callable[[str], Any], messages: Messages) -> str:
            given = {
                **self._tokens.special,
                "messages": [
                    {**m, "content": form(m["content"])} if isinstance(m.get("content"), str) else m
                    for m in messages
                ],
                "add_generation_prompt": not answered,
                "tools": None,
                "documents": None,
            }
            return str(environment.from_string(template.decode()).render(given))

        # A template for text and images may take only a list of parts, and skip plain text.
        failures, marked = [], [{"role": "user", "content": _MARKER}]
        for form in (str, lambda text: [{"type": "text", "text": text}]):
            try:
                if _MARKER in render(form, marked):
                    return render(form, messages)
            except Exception as error:  # A template is a program, and can fail as any can.
                failures.append(f"failed: {type(error).__name__}: {error}")
        raise InputError(
            f"the bundle's chat template {(failures or ['leaves the prompt out'])[0]}",
            "Check the messages' roles and order, or write one text in the model's own format.",
        )


def _sandbox() -> Any:
    """What chat templates are written for. They come with the model, so they get no way out."""
    try:
        from jinja2 import TemplateError, ext, sandbox
    except ImportError:
        raise missing_extra("generate", "A chat template") from None

    class Marks(ext.Extension):
        """`{% generation %}` marks the assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **settings: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **settings)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Marks]
    )
    environment.filters["tojson"] = to_json  # Jinja's own escapes for HTML.
    environment.globals.update(
        raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment
