"""One prompt, what has been written after it, and how each of its tokens is chosen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from hloflow.runtime.generate import argmax
from hloflow.runtime.generate.penalties import penalised
from hloflow.runtime.generate.sampling import Sampling
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import HloflowError, ValidationError


class Logprob(NamedTuple):
    """A token's log-probability by the model itself, before any penalty or temperature."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at its position, the likeliest first."""


def logprob_of(token: int, logits: Array, top: int, position: int) -> Logprob:
    wide = logits.astype(np.float32)
    if not np.isfinite(largest := wide.max()):
        raise not_finite(position)
    wide -= largest
    wide -= np.log(np.exp(wide).sum())
    np.maximum(wide, np.finfo(np.float32).min, out=wide)  # JSON has no infinity.
    top = min(top, len(wide))
    some = np.argpartition(wide, -top)[-top:].tolist() if top > 1 else [int(wide.argmax())][:top]
    best = sorted(some, key=lambda each: (-wide[each], each))
    return Logprob(token, float(wide[token]), {each: float(wide[each]) for each in best})


def not_finite(position: int) -> ValidationError:
    return ValidationError(
        f"the model's logits are NaN or infinite at position {position}, so the text ends here",
        "If it computes in f16, this prompt overflows it: convert with --dtype bf16.",
    )


@dataclass(eq=False)
class Continuation:
    prompt: Sequence[int]
    room: int
    """The most tokens that may follow."""
    how: Sampling
    draws: np.random.Generator
    top: int | None = field(default=None, init=False)
    """How many alternatives each of the `logprobs` has. None if those aren't wanted."""
    scores_prompt: bool = False
    resumes: bool = False
    """Whether it may go on from an earlier text's state, and leaves its own for a later one."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    """With `scores_prompt`, of all the prompt's tokens but the first."""
    reused: int = 0
    """The prompt's tokens that weren't computed again."""
    ended_by: Literal["stop", "max_new_tokens", "seq_len"] | None = None
    error: HloflowError | None = None
    cancelled: bool = False
    """Any thread may set it."""

    def __post_init__(self) -> None:
        self.needs_logits = not self.how.takes_the_likeliest

    def ask_logprobs(self, top: int | None) -> None:
        self.top, self.needs_logits = top, self.needs_logits or top is not None

    @property
    def is_over(self) -> bool:
        return bool(self.ended_by or self.error or self.cancelled)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        return self.ended_by and ("stop" if self.ended_by == "stop" else "length")

    def grow(self, made: Array) -> None:
        """Add a token, given the logits or else the device's choice. It may fail, in `error`."""
        try:
            if self.room:
                self._add(self._choose(made) if made.ndim else int(made), made)
        except HloflowError as error:
            self.error = error
        if self.tokens and self.tokens[-1] in self.how.eos_token_id:
            self.ended_by = "stop"
        elif len(self.tokens) == self.room:
            asked = self.room == self.how.most_after(len(self.prompt))
            self.ended_by = "max_new_tokens" if asked else "seq_len"

    def _choose(self, logits: Array) -> int:
        if not self.needs_logits:
            return int(argmax.on_host(logits))
        scores = logits.astype(np.float32, copy=False)
        if not np.isfinite(scores.max()):
            return argmax.NOT_FINITE
        return self.how.choose(penalised(scores, self.prompt, self.tokens, self.how), self.draws)

    def _add(self, token: int, logits: Array) -> None:
        if token == argmax.NOT_FINITE:
            raise not_finite(self.length)
        if self.top is not None:
            self.logprobs.append(logprob_of(token, logits, self.top, self.length))
        self.tokens.append(token)

    def score(self, start: int, logits: Array) -> None:
        """Take the logits after the prompt's tokens from `start` on. Some may come twice."""
        first = len(self.prompt_logprobs) + 1
        for at in range(first, min(len(self.prompt), start + len(logits) + 1)):
            own = logits[at - 1 - start]
            self.prompt_logprobs.append(logprob_of(self.prompt[at], own, self.top or 0, at))
