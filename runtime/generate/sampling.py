"""How the next token is chosen. The settings have transformers' names and meanings."""

from collections.abc import Callable, Iterator
from typing import Annotated, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat

from hloflow.spec.dtypes import Array
from hloflow.spec.signature import Record

T = TypeVar("T")

_Several = Annotated[
    tuple[T, ...], BeforeValidator(lambda v: [v] if isinstance(v, str | int) else v or ())
]
_Stop = Annotated[str, Field(min_length=1)]
_Phrase = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
_Share = Annotated[float, Field(ge=0, le=1)]

ONLY_FOR_SAMPLING = (
    *("temperature", "top_h", "top_k", "top_p", "min_p", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff"),
)
"""In the order in which they apply."""

_ENDINGS = (
    *("max_new_tokens", "default_new_tokens", "max_length"),
    *("eos_token_id", "stop", "stop_strings"),
)
_TOP_H_CANDIDATES = 100


class Sampling(Record):
    """Without `do_sample`, the likeliest token is taken. `penalties.py` applies to both ways."""

    max_new_tokens: NonNegativeInt | None = None
    """The caller's limit, which must fit in the context."""
    default_new_tokens: NonNegativeInt | None = None
    """The checkpoint's `max_new_tokens`, which needn't."""
    max_length: NonNegativeInt | None = None
    eos_token_id: _Several[int] = ()
    stop: _Several[_Stop] = ()
    """The text ends before any of these."""
    stop_strings: _Several[_Stop] = ()
    """The text ends with the token that completes any of these."""

    do_sample: bool = False
    seed: NonNegativeInt | None = None
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    top_h: float | None = Field(None, gt=0, le=1)
    top_k: NonNegativeInt | None = None
    top_p: float | None = Field(None, gt=0, le=1)
    min_p: _Share = 0
    typical_p: float = Field(1, gt=0, le=1)
    epsilon_cutoff: _Share = 0
    eta_cutoff: _Share = 0

    sequence_bias: tuple[tuple[_Phrase, float], ...] = ()
    encoder_repetition_penalty: PositiveFloat = 1
    repetition_penalty: PositiveFloat = 1
    no_repeat_ngram_size: NonNegativeInt = 0
    encoder_no_repeat_ngram_size: NonNegativeInt = 0
    bad_words_ids: tuple[_Phrase, ...] = ()
    min_length: int = 0
    min_new_tokens: int | None = None
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: _Several[NonNegativeInt] = ()
    exponential_decay_length_penalty: tuple[int, float] | None = None
    suppress_tokens: _Several[int] = ()
    begin_suppress_tokens: _Several[int] = ()

    @property
    def takes_the_likeliest(self) -> bool:
        """Whether nothing is drawn and no penalty applies, so that the device can choose."""
        changed = self.model_dump(exclude_defaults=True).keys()
        draws = self.do_sample and self.temperature != 0
        return not draws and changed <= {*_ENDINGS, *ONLY_FOR_SAMPLING, "do_sample", "seed"}

    def most_after(self, prompt: int) -> int | None:
        """How many tokens may follow a prompt of this length, however long the context is."""
        by_length = None if self.max_length is None else self.max_length - prompt
        limits = (self.max_new_tokens, self.default_new_tokens, by_length)
        return next((limit for limit in limits if limit is not None), None)

    def generator(self, prompt: int) -> np.random.Generator:
        """Each prompt of a call draws its own numbers, whatever shares its batch."""
        return np.random.default_rng(None if self.seed is None else [self.seed, prompt])

    def choose(self, logits: Array, generator: np.random.Generator) -> int:
        if not self.do_sample or self.temperature == 0:
            return int(logits.argmax())
        tokens, chances = self.chances(logits)
        return int(generator.choice(tokens, p=chances))

    def chances(self, logits: Array) -> tuple[Array, Array]:
        """The tokens that may be drawn, and their probabilities. The filters apply in turn."""
        tokens = np.arange(len(logits))
        if self.top_h:
            tokens = _likeliest(logits, tokens, _TOP_H_CANDIDATES, in_order=True)
            terms = _entropy_terms(self._softmax(logits[tokens]))
            tokens = tokens[: max(np.sum(terms.cumsum() <= self.top_h * terms.sum()), 1)]
        nucleus = self.top_p is not None
        tokens = _likeliest(logits, tokens, self.top_k or len(tokens), in_order=nucleus)
        for cut in self._cuts():
            tokens = tokens[cut(self._softmax(logits[tokens]))]
        return tokens, self._softmax(logits[tokens])

    def _softmax(self, logits: Array) -> Array:
        wide = logits.astype(np.float64)
        with np.errstate(over="ignore"):
            weights: Array = np.exp((wide - wide.max()) / (self.temperature or 1))
        return np.asarray(weights / weights.sum())

    def _cuts(self) -> Iterator[Callable[[Array], Array]]:
        """Each takes the probabilities, and says which tokens stay."""
        if mass := self.top_p:
            yield lambda chances: chances.cumsum() - chances < mass
        if self.min_p:
            yield lambda chances: chances >= self.min_p * chances.max()
        if self.typical_p < 1:
            yield lambda chances: _typical(chances, self.typical_p)
        if 0 < self.epsilon_cutoff < 1:
            yield lambda chances: chances >= min(self.epsilon_cutoff, chances.max())
        if 0 < (eta := self.eta_cutoff) < 1:
            yield (
                lambda chances: (
                    chances
                    >= min(eta, eta**0.5 / np.exp(_entropy_terms(chances).sum()), chances.max())
                )
            )


def _likeliest(logits: Array, tokens: Array, count: int, *, in_order: bool) -> Array:
    if count < len(tokens):
        tokens = tokens[np.argpartition(logits[tokens], -count)[-count:]]
    return tokens[np.argsort(-logits[tokens])] if in_order else tokens


def _entropy_terms(chances: Array) -> Array:
    return np.asarray(-chances * np.log(np.where(chances > 0, chances, 1)))


def _typical(chances: Array, mass: float) -> Array:
    """The tokens whose surprisal is nearest to the entropy, up to a probability of `mass`."""
    with np.errstate(divide="ignore"):
        distance = np.abs(np.log(chances) + _entropy_terms(chances).sum())
    order = np.argsort(distance)
    last = min(int(np.searchsorted(chances[order].cumsum(), mass)), len(order) - 1)
    return np.asarray(distance <= distance[order[last]])
