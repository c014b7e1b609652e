"""The files of `--eval-text` and `--calibration-text`, as documents. No tokenizer is needed."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from hloflow.runtime.generate.messages import Messages, checked_messages
from hloflow.spec import digests
from hloflow.spec.errors import InputError
from hloflow.spec.manifest import Quality
from hloflow.spec.options import Options
from hloflow.spec.sizes import MIB, format_size
from hloflow.spec.text_files import decode_text
from hloflow.storage.fs import files

MOST_BYTES = 4 * MIB
"""About a million tokens, which is days of work for a large model on a CPU."""

EVALUATION, CALIBRATION = "--eval-text", "--calibration-text"

_BUILT_IN = {EVALUATION: "evaluation.txt", CALIBRATION: "calibration.txt"}
_PASSAGE_WORDS, _SHORTEST_DOCUMENT = 48, 8
"""Unrelated texts may share a phrase, or a short line. They don't share so many words in a row."""

_FORM = 'Write one object a line, like {"text": "..."} or {"messages": [...]}.'
_WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+")
"""Chinese and Japanese have no spaces, so there each character counts."""
_STARTS_AS_JSON = re.compile(r'\s*\{\s*"')


@dataclass(frozen=True)
class EvalText:
    documents: tuple[str | Messages, ...] = field(repr=False)
    built_in: bool = False

    @property
    def digest(self) -> str:
        return digests.digest_of(self.documents)


def read_eval_text(path: str | None, flag: str = EVALUATION) -> EvalText:
    """With no path, our own text for that flag."""
    if not path:
        own = Path(__file__).with_name(_BUILT_IN[flag])
        return EvalText((own.read_text("utf-8").strip(),), built_in=True)
    file = files.require(files.absolute(path))
    if file.size > MOST_BYTES:
        raise InputError(
            f"{flag} {path} has {format_size(file.size)}, and the limit is "
            f"{format_size(MOST_BYTES)}",
            "Pass a sample of it: some thousands of tokens are enough.",
        )
    return parse_eval_text(files.read_bytes(file.url), path, flag)


def require_separate(calibration: EvalText, evaluation: EvalText) -> None:
    """A model would do better on text that it was calibrated with than on any other."""
    ours, theirs = _words(calibration), _words(evaluation)
    if ours == theirs or _has_passage_of(ours, theirs) or _has_passage_of(theirs, ours):
        raise InputError(
            f"{CALIBRATION} and {EVALUATION} share text, which would flatter the result",
            "Split your text in two, and give one part to each.",
        )


def _words(text: EvalText) -> list[list[str]]:
    """Of each document. Many chats may have one system prompt."""
    said = (
        each
        if isinstance(each, str)
        else " ".join(
            str(message.get("content")) for message in each if message["role"] != "system"
        )
        for each in text.documents
    )
    return [_WORD.findall(each.casefold()) for each in said]


def _has_passage_of(documents: list[list[str]], others: list[list[str]]) -> bool:
    """A document that is shorter than a passage counts as one."""
    passages: dict[tuple[str, ...], list[str]] = {}
    for words in others:
        for start in range(0, max(len(words) - _PASSAGE_WORDS, 0) + 1, _SHORTEST_DOCUMENT):
            passage = words[start : start + _PASSAGE_WORDS]
            passages.setdefault(tuple(passage[-_SHORTEST_DOCUMENT:]), passage)
    return any(
        (alike := passages.get(tuple(words[end - _SHORTEST_DOCUMENT : end])))
        and words[max(end - len(alike), 0) : end] == alike
        for words in documents
        for end in range(_SHORTEST_DOCUMENT, len(words) + 1)
    )


def lacks_quality(known: Quality | None, options: Options) -> bool:
    """Whether the job has a text, and these aren't the figures for it."""
    path = options.eval_text
    return bool(path and not (known and known.text == read_eval_text(path).digest))


def parse_eval_text(data: bytes, name: str, flag: str = EVALUATION) -> EvalText:
    text = decode_text(data, name)
    if "\0" in text:
        raise InputError(f"{name} isn't text", "Pass plain text or JSON lines, uncompressed.")
    found: list[str | Messages] = [text.strip()]
    if name.lower().endswith((".jsonl", ".ndjson", ".json")) or _STARTS_AS_JSON.match(text):
        lines = enumerate(text.split("\n"), 1)
        found = [_document(line, f"{name}, line {n}") for n, line in lines if line.strip()]
    if not (documents := tuple(filter(None, found))):
        raise InputError(f"{flag} {name} has no text", "Put some of your own text in it.")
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
