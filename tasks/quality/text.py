"""The file of `--eval-text`, as documents. Nothing here needs a tokenizer."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from hloflow.runtime.generate.tokenizer import Messages, checked_messages
from hloflow.spec import digests
from hloflow.spec.errors import InputError
from hloflow.spec.manifest import Quality
from hloflow.spec.options import Options
from hloflow.spec.sizes import MIB, format_size
from hloflow.storage.fs import files

MOST_BYTES = 4 * MIB
"""About a million tokens, which is days of work for a large model on a CPU."""

_FORM = 'Write one object a line, like {"text": "..."} or {"messages": [...]}.'
_STARTS_AS_JSON = re.compile(r'\s*\{\s*"')


@dataclass(frozen=True)
class EvalText:
    documents: tuple[str | Messages, ...] = field(repr=False)

    @property
    def digest(self) -> str:
        return digests.digest_of(self.documents)


def read_eval_text(path: str) -> EvalText:
    file = files.require(files.absolute(path))
    if file.size > MOST_BYTES:
        raise InputError(
            f"--eval-text {path} has {format_size(file.size)}, and the limit is "
            f"{format_size(MOST_BYTES)}",
            "Pass a sample of it: a few thousand tokens show a run that has diverged.",
        )
    return parse_eval_text(files.read_bytes(file.url), path)


def lacks_quality(known: Quality | None, options: Options) -> bool:
    """Whether the job has a text, and these aren't the figures for it."""
    path = options.eval_text
    return bool(path and not (known and known.text == read_eval_text(path).digest))


def parse_eval_text(data: bytes, name: str) -> EvalText:
    try:
        text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        raise InputError(f"{name} isn't UTF-8 text: {error}", "Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{name} isn't text", "Pass plain text or JSON lines, uncompressed.")
    found: list[str | Messages] = [text.strip()]
    if name.lower().endswith((".jsonl", ".ndjson", ".json")) or _STARTS_AS_JSON.match(text):
        lines = enumerate(text.split("\n"), 1)
        found = [_document(line, f"{name}, line {n}") for n, line in lines if line.strip()]
    if not (documents := tuple(filter(None, found))):
        raise InputError(f"--eval-text {name} has no text", "Put some of your own text in it.")
    return EvalText(documents)


def _document(line: str, where: str) -> str | Messages:
    try:
        found = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too deep or too long")
        raise InputError(f"{where} isn't JSON: {cause}", _FORM) from None
    if isinstance(found, dict) and isinstance(found.get("text"), str):
        return str(found["text"])
    if not isinstance(found, dict) or not isinstance(found.get("messages"), list):
        raise InputError(f"{where} has neither a text nor a list of messages", _FORM)
    try:
        return checked_messages(found["messages"])
    except InputError:  # Its error quotes the message, and errors are logged.
        raise InputError(
            f"{where} has a message with no role or no content",
            'Write each like {"role": "user", "content": "Hello"}.',
        ) from None
