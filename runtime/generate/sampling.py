"""Choosing the next token from logits."""

from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field

from hloflow.spec.dtypes import Array
from hloflow.spec.signature import Record

_Stop = Annotated[str, Field(min_length=1)]


class Sampling(Record):
    """With no temperature, `top_k` or `top_p`, the likeliest token is taken."""

    max_new_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    top_k: int | None = Field(None, ge=1)
    top_p: float | None = Field(None, gt=0, le=1)
    seed: int | None = Field(None, ge=0)
    stop: Annotated[
        tuple[_Stop, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v or ())
    ] = ()

    def generator(self, prompt: int) -> np.random.Generator:
        """Each prompt of a call draws its own numbers, whatever shares its batch."""
        return np.random.default_rng(None if self.seed is None else [self.seed, prompt])

    def choose(self, logits: Array, generator: np.random.Generator) -> int:
        if self.temperature == 0 or not (self.temperature or self.top_k or self.top_p):
            return int(logits.argmax())
        tokens, chances = self.chances(logits)
        return int(generator.choice(tokens, p=chances))

    def chances(self, logits: Array) -> tuple[Array, Array]:
        """The temperature applies first, then `top_k`, and `top_p` to what that leaves."""
        tokens = np.arange(len(logits))
        if self.top_k and self.top_k < len(logits):
            tokens = np.argpartition(logits, -self.top_k)[-self.top_k :]
        if self.top_p:
            tokens = tokens[np.argsort(-logits[tokens])]
        kept = logits[tokens].astype(np.float64)
        with np.errstate(over="ignore"):
            chances = np.exp((kept - kept.max()) / (self.temperature or 1))
        if self.top_p:
            count = np.searchsorted(chances.cumsum(), self.top_p * chances.sum()) + 1
            tokens, chances = tokens[:count], chances[:count]
        return tokens, chances / chances.sum()
