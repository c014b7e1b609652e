"""What `generate` returns: text, with its counts, its finish reason and its log-probabilities."""

from __future__ import annotations

from collections.abc import Generator
from typing import Literal

from hloflow.runtime.generate.continuation import Continuation, Logprob


class Outcome:
    """Of the tokens that have been written so far."""

    _made: Continuation

    @property
    def tokens(self) -> list[int]:
        return self._made.tokens

    @property
    def prompt_tokens(self) -> int:
        return len(self._made.prompt)

    @property
    def cached_tokens(self) -> int:
        """Those of the prompt whose state an earlier turn had left."""
        return self._made.reused

    @property
    def completion_tokens(self) -> int:
        return len(self._made.tokens)

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        return self._made.finish_reason

    @property
    def logprobs(self) -> list[Logprob] | None:
        return None if self._made.top is None else self._made.logprobs


class Pieces(Outcome):
    """One prompt's continuation, as it is made."""

    def __init__(self, pieces: Generator[str, None, None], made: Continuation) -> None:
        self._pieces, self._made = pieces, made

    def __iter__(self) -> Pieces:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()


class Written(str, Outcome):
    """One prompt's whole continuation."""

    @classmethod
    def of(cls, text: str, made: Continuation) -> Written:
        written = cls(text)
        written._made = made
        return written
