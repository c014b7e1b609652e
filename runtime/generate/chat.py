"""A chat as one text, by the template that a bundle carries."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

from hloflow.runtime.generate.messages import Message, Messages, texts_of, with_texts
from hloflow.spec.errors import InputError, missing_extra

_MARKER, _DUMPED, _END = "7301946528", "5820174693", "9164027385"
"""Texts that trimming, quoting and changing case all leave as they are."""

_MOST_ROLES = 6
CONTINUE, NEW_TURN = "continue_final_message", "add_generation_prompt"

Render = Callable[[Messages], str]


def continues(messages: Messages, variables: Mapping[str, Any]) -> bool:
    """Whether the model writes on in the last message, and starts no turn of its own."""
    usual = messages[-1]["role"] == "assistant" and not variables.get(NEW_TURN)
    return bool(variables.get(CONTINUE, usual))


class Template:
    def __init__(self, source: str) -> None:
        environment = _sandbox()
        from jinja2 import meta

        try:
            parsed = environment.parse(source)
            read = meta.find_undeclared_variables(parsed)
            self._compiled = environment.from_string(parsed)
        except Exception as error:  # A template is a program, and can fail as any can.
            raise _failed(f"failed: {type(error).__name__}: {error}") from None
        self.variables = frozenset({*read, CONTINUE, NEW_TURN} - {"messages"})
        """Those that a caller can set."""

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        unfinished = continues(messages, variables)
        if unfinished and variables.get(NEW_TURN):
            raise InputError(f"{CONTINUE} and {NEW_TURN} can't both be true", "Set one of them.")
        given = {"tools": None, "documents": None, NEW_TURN: not unfinished, **variables}
        given.pop(CONTINUE, None)

        def render(chat: Messages) -> str:
            try:
                return str(self._compiled.render(given, messages=chat))
            except Exception as error:
                raise _failed(f"failed: {type(error).__name__}: {error}") from None

        if unfinished:
            return _up_to_last_word(messages, render)
        return render(_in_accepted_form(messages, render))


def _failed(cause: str) -> InputError:
    return InputError(
        f"the bundle's chat template {cause}",
        "Check the messages' roles and order, or write one text in the model's own format.",
    )


def _in_accepted_form(messages: Messages, render: Render) -> Messages:
    """Some templates take a role's content only as a text, and some only as a list of parts.

    Given the other form they fail, skip it, or write out the list as Python does. So each form is
    tried with a marker in every message, and the first that shows the most markers is used.
    """
    markers = {n: f"{_MARKER}{n:07}" for n, m in enumerate(messages) if any(texts_of(m) or ())}
    best: tuple[list[int], Messages] | None = None
    failures = []
    for chat in _forms(messages):
        marked = [
            _ending_in(message, markers[n], dumped=_DUMPED) if n in markers else message
            for n, message in enumerate(chat)
        ]
        try:
            text = render(marked)
        except InputError as error:
            failures.append(error)
            continue
        shown = [n for n, marker in markers.items() if marker in text]
        if _DUMPED not in text and (best is None or len(shown) > len(best[0])):
            best = shown, chat
            if len(shown) == len(markers):
                break
    asked = {n for n in markers if messages[n]["role"] == "user"}
    if best is None or (asked and asked.isdisjoint(best[0])):
        # The second form is plain text, whose failure says the most about a template's rules.
        raise failures[:2][-1] if failures else _failed("leaves the prompt out")
    return best[1]


def _forms(messages: Messages) -> Iterator[Messages]:
    """The chat as it is, and then with each choice of the roles that have parts."""
    yield messages
    roles = list(dict.fromkeys(message["role"] for message in messages))
    choices = [(), roles]
    for count in range(1, len(roles) if len(roles) <= _MOST_ROLES else 0):
        choices += itertools.combinations(roles, count)
    yield from (_with_parts_for(messages, chosen) for chosen in choices)


def _with_parts_for(messages: Messages, roles: Collection[str]) -> Messages:
    return [
        with_texts(m, texts, as_parts=m["role"] in roles) if (texts := texts_of(m)) else m
        for m in messages
    ]


def _ending_in(message: Message, ending: str, **more: str) -> Message:
    *first, last = texts_of(message) or [""]
    as_parts = isinstance(message["content"], list)
    return with_texts(message, [*first, last + ending], as_parts=as_parts, **more)


def _up_to_last_word(messages: Messages, render: Render) -> str:
    """The chat up to the end of the last message's text, without the template's closing tokens."""
    *earlier, last = messages
    marked = [*earlier, _ending_in(last, f"{_END} ")] if texts_of(last) else None
    text = render(_in_accepted_form(marked, render)) if marked else ""
    before, found, after = text.rpartition(_END)
    if not found:
        raise InputError(
            "the last message can't be continued: the chat template shows no text of it",
            f"End the chat with another message, or pass --set {CONTINUE}=false for a new turn.",
        )
    return before if after.startswith(" ") else before.rstrip()  # The template trims texts.


def _sandbox() -> Any:
    """The environment for chat templates. They come with the model, so it is a sandbox."""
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

    def to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **more: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Marks]
    )
    environment.filters["tojson"] = to_json  # Jinja's own escapes for HTML.
    environment.globals.update(
        raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment
