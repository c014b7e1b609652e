"""A chat's messages as people give them. A bundle that generates takes nothing but text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hloflow.spec.errors import InputError

Message = Mapping[str, Any]
Messages = Sequence[Message]

_MEDIA = ("image", "video", "audio", "input_audio", "file", "attachment")
_MEDIA_KEYS = frozenset(f"{kind}{ending}" for kind in _MEDIA for ending in ("", "s", "_url"))
_TEXT_TYPES = ("text", "input_text", "output_text", None)
_TOOL_ROLES = ("tool", "ipython", "function")
_REASONING = ("reasoning_content", "thinking", "reasoning")
"""Templates read a message's reasoning under either of the first two names."""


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
            said and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))
        ):
            raise InputError(
                f"message {number} needs a role and a content, and is {message!r:.80}",
                'Write it like {"role": "user", "content": "Hello"}.',
            )
    return list(prompt)


def for_template(messages: Messages) -> list[Message]:
    """As transformers hands them on. Any part that isn't text is refused."""
    return [_for_template(message, number) for number, message in enumerate(messages, 1)]


def _for_template(message: Message, number: int) -> Message:
    found = {key: value for key, value in message.items() if value is not None}
    _refuse_media(found, number)
    if reasoning := [found[key] for key in _REASONING if key in found]:
        found = {"thinking": reasoning[0], **found, "reasoning_content": reasoning[0]}
    content = found.get("content")
    if isinstance(content, list) and not _is_tool_data(found["role"], content):
        found["content"] = [_text_part(part, number) for part in content] or ""
    return found


def _is_tool_data(role: str, content: list[Any]) -> bool:
    """A tool's result may be any JSON, which its template writes out."""
    return role in _TOOL_ROLES and not any(isinstance(p, Mapping) and "type" in p for p in content)


def _text_part(part: Any, number: int) -> Message:
    part = part if isinstance(part, Mapping) else {"text": part}
    if part.get("type") not in _TEXT_TYPES:
        raise _not_text(number, f"a part of type {part['type']!s:.40}")
    _refuse_media(part, number)
    if not isinstance(part.get("text"), str):
        raise InputError(
            f"message {number} has a part with no text",
            'Write it like {"type": "text", "text": "Hello"}.',
        )
    return {"type": "text", "text": part["text"]}


def _refuse_media(fields: Message, number: int) -> None:
    for key, value in fields.items():
        if key in _MEDIA_KEYS and value is not None and not (isinstance(value, list) and not value):
            raise _not_text(number, f"the key {key}")


def _not_text(number: int, what: str) -> InputError:
    return InputError(
        f"message {number} has {what}, and the bundle takes only text",
        'Take it out, since the model would never see it. A text part has the type "text".',
    )


def texts_of(message: Message) -> list[str] | None:
    """Those of its parts, or its one text. None for no content, or for a tool's data."""
    content = message.get("content")
    if isinstance(content, list) and not _is_tool_data(message["role"], content):
        return [part["text"] for part in content]
    return [content] if isinstance(content, str) else None


def with_texts(message: Message, texts: Sequence[str], *, as_parts: bool, **more: str) -> Message:
    parts = [{"type": "text", "text": text, **more} for text in texts]
    return {**message, "content": parts if as_parts else "".join(texts)}
