"""Between text and tokens, with the tokenizer and chat template that a bundle carries."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, NoReturn

from hloflow.spec.errors import InputError, missing_extra
from hloflow.spec.generation import TEMPLATE, TOKENIZER, TOKENS, Tokens
from hloflow.storage.bundle.reader import Bundle

_MARKER = "7301946528"
"""A prompt that trimming, quoting and changing case all leave as it is."""


class Text:
    """A bundle's tokenizer."""

    def __init__(self, bundle: Bundle) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise missing_extra("generate", "Generating text") from None

        self._bundle = bundle
        if (described := self._asset(TOKENIZER)) is None:
            raise InputError(
                f"{bundle.root} has no tokenizer",
                "Save one beside the checkpoint (tokenizer.save_pretrained), and convert it again.",
            )
        self._tokenizer = Tokenizer.from_buffer(described)
        # A tokenizer that was saved after training may still cut or pad what it is given.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokens = Tokens.model_validate_json(self._asset(TOKENS) or b"{}")

    def _asset(self, name: str) -> bytes | None:
        path = f"assets/{name}"
        return self._bundle.read(path) if path in self._bundle.manifest.files else None

    @property
    def stop(self) -> tuple[int, ...]:
        return self._tokens.stop

    def encode(self, prompt: str, *, chat: bool = False) -> list[int]:
        """With `chat`, the prompt is a user's message, and the template adds the special tokens."""
        text = self._as_chat(prompt) if chat else prompt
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

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The tokens' text as it grows. A character that spans tokens waits until it is whole.

        They are decoded `after` the text that they continue, since many tokenizers drop the space
        in front of a first word.
        """
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream([t for t in after if t not in self.stop], skip_special_tokens=True)
        steps = (stream.step(self._tokenizer, token) for token in tokens if token not in self.stop)
        return filter(None, steps)

    def _as_chat(self, prompt: str) -> str:
        if (template := self._asset(TEMPLATE)) is None:
            raise InputError(
                f"{self._bundle.root} has no chat template, since its source had none",
                "Leave --chat out to continue the text as it is.",
            )
        environment = _sandbox()

        def render(content: Any) -> str:
            given = {
                **self._tokens.special,
                "messages": [{"role": "user", "content": content}],
                "add_generation_prompt": True,
                "tools": None,
                "documents": None,
            }
            return str(environment.from_string(template.decode()).render(given))

        # A template for text and images may take only a list of parts, and skip plain text.
        failures = []
        for form in (str, lambda text: [{"type": "text", "text": text}]):
            try:
                if _MARKER in render(form(_MARKER)):
                    return render(form(prompt))
            except Exception as error:  # A template is a program, and can fail as any can.
                failures.append(f"failed: {type(error).__name__}: {error}")
        raise InputError(
            f"the bundle's chat template {(failures or ['leaves the prompt out'])[0]}",
            "Leave --chat out, and write the prompt in the model's own format.",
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
