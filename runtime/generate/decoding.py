"""New tokens as text, a piece at a time, up to the first stop string."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from hloflow.runtime.generate.sampling import Sampling

BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_BROKEN = "\ufffd"
_CONTEXT = 8
"""A token's text may depend on the few before it: many tokenizers drop a first word's space."""

_FIRST_STAND_IN, _STAND_INS = 0xD800, re.compile("[\ud800-\udfff]")
"""Special tokens have no text. Each that a stop string names is matched as one of these
characters, which no decoded text can hold."""


class TextStream:
    """The pieces add up to what the tokenizer decodes from all the tokens at once.

    Text is held back while a later token may still change it, or may complete a stop string.
    """

    def __init__(self, tokenizer: Any, after: Sequence[int], how: Sampling) -> None:
        """`after` is the text that the tokens continue."""
        self._tokenizer, self._ends = tokenizer, how.eos_token_id
        added = tokenizer.get_added_tokens_decoder()
        self._special = {token: each.content for token, each in added.items() if each.special}
        wanted = (*how.stop, *how.stop_strings)
        named = [t for t, text in self._special.items() if any(text in stop for stop in wanted)]
        self._stand_ins = {token: chr(_FIRST_STAND_IN + n) for n, token in enumerate(named)}
        self._before, self._through = self._spellings(how.stop), self._spellings(how.stop_strings)
        self._context = [t for t in after if t not in self._special and t not in self._ends]
        self._unsettled: list[int] = []
        self._held = ""
        self._reach = max(map(len, self._through), default=0)
        self._sent = self._decode(self._context) if self._through else ""
        self.stopped = False

    def _spellings(self, stops: Sequence[str]) -> list[str]:
        """A model may write a special token, or spell out its name."""
        found = list(stops)
        for token in sorted(self._stand_ins, key=lambda token: -len(self._special[token])):
            found = [stop.replace(self._special[token], self._stand_ins[token]) for stop in found]
        return [*stops, *found]

    def add(self, token: int, *, last: bool = False) -> str:
        """The text that no later token can change, perhaps none."""
        stand_in = self._stand_ins.get(token, "")
        if token not in self._special and token not in self._ends:
            self._unsettled.append(token)
        unsure = self._unsettled_text()
        if last or stand_in or not self._may_change(unsure):
            self._held, unsure = self._held + unsure + stand_in, ""
            self._context, self._unsettled = (self._context + self._unsettled)[-_CONTEXT:], []
        text = self._held + unsure.rstrip(_BROKEN)
        if found := [text.index(stop) for stop in self._before if stop in text]:
            self.stopped, sure = True, min(found)
        elif any(stop in _last(self._sent, len(stop) - 1) + text for stop in self._through):
            self.stopped, sure = True, len(text)
        else:
            sure = len(text) if last else _before_any_start(self._held, self._before)
        self._held, self._sent = self._held[sure:], _last(self._sent + text[:sure], self._reach)
        return _STAND_INS.sub("", text[:sure])

    def _may_change(self, text: str) -> bool:
        """A character may be incomplete, and one bad byte token spoils the whole run of them."""
        names = map(self._tokenizer.id_to_token, self._unsettled[-1:])
        return text.endswith(_BROKEN) or any(BYTE.fullmatch(name or "") for name in names)

    def _unsettled_text(self) -> str:
        known, whole = map(self._decode, (self._context, self._context + self._unsettled))
        return whole[len(known) :] if whole.startswith(known) else self._decode(self._unsettled)

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


def _last(text: str, count: int) -> str:
    return text[max(len(text) - count, 0) :]


def _before_any_start(text: str, stops: Sequence[str]) -> int:
    """Where the end of `text` begins to read like a stop string."""
    starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
    return next(starts, len(text))
