"""What the text so far changes in the next token's logits, in the order of transformers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hloflow.runtime.generate.sampling import Sampling
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError


def penalised(logits: Array, prompt: Sequence[int], new: Sequence[int], how: Sampling) -> Array:
    """A copy of the logits. A token that may not come next has minus infinity."""
    scores, text = logits.astype(np.float32), [*prompt, *new]
    ends = _among(how.eos_token_id, scores)
    for phrase, bias in dict(how.sequence_bias).items():
        if _leads_to(text, phrase):
            scores[_token(phrase[-1], scores, "sequence_bias")] += np.float32(bias)
    _discourage(scores, prompt, 1 / how.encoder_repetition_penalty)
    _discourage(scores, text, how.repetition_penalty)
    _ban_repeats(scores, text, text, how.no_repeat_ngram_size)
    _ban_repeats(scores, text, prompt, how.encoder_no_repeat_ngram_size)
    for phrase in how.bad_words_ids:
        if _leads_to(text, phrase) and (phrase[1:] or phrase[0] not in ends):
            scores[_token(phrase[-1], scores, "bad_words_ids")] = -np.inf
    least = how.min_length - len(prompt) if how.min_new_tokens is None else how.min_new_tokens
    if len(new) < least:
        scores[ends] = -np.inf
    opens = len(prompt) == 1 and how.forced_bos_token_id is not None
    if how.forced_bos_token_id is not None and len(text) == 1:
        _force(scores, [how.forced_bos_token_id], "forced_bos_token_id")
    if how.forced_eos_token_id and len(new) + 1 == how.most_after(len(prompt)):
        _force(scores, how.forced_eos_token_id, "forced_eos_token_id")
    if decay := how.exponential_decay_length_penalty:
        _encourage(scores, ends, decay[1], len(new) - decay[0])
    scores[_among(how.suppress_tokens, scores)] = -np.inf
    if len(new) == opens:
        scores[_among(how.begin_suppress_tokens, scores)] = -np.inf
    if scores.max() == -np.inf:
        raise InputError(
            f"the generation settings allow no token at position {len(text)}",
            "Override those that forbid tokens, as in --set no_repeat_ngram_size=0.",
        )
    return scores


def _among(tokens: Iterable[int], scores: Array) -> list[int]:
    """Banning a token that the model doesn't have changes nothing."""
    return [token for token in tokens if 0 <= token < len(scores)]


def _token(token: int, scores: Array, setting: str) -> int:
    if token >= len(scores):
        raise InputError(
            f"{setting} names the token {token}, and the model has only {len(scores)}",
            f"Correct it, or pass --set {setting}=null.",
        )
    return token


def _leads_to(text: Sequence[int], phrase: tuple[int, ...]) -> bool:
    """Whether the text ends with all of a phrase but its last token."""
    return len(phrase) == 1 or tuple(text[1 - len(phrase) :]) == phrase[:-1]


def _discourage(scores: Array, tokens: Sequence[int], penalty: float) -> None:
    if penalty != 1:
        own = scores[seen := np.asarray(tokens)]
        scores[seen] = np.where(own < 0, own * penalty, own / penalty)


def _encourage(scores: Array, tokens: list[int], factor: float, steps: int) -> None:
    if steps > 0:
        own = scores[tokens].astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            raised = own + np.abs(own) * (np.float64(factor) ** steps - 1)
        scores[tokens] = np.where(np.isfinite(own), np.fmin(raised, np.finfo(np.float32).max), own)


def _ban_repeats(scores: Array, text: Sequence[int], earlier: Sequence[int], size: int) -> None:
    """Ban each token that would end the text with `size` tokens that `earlier` has in a row."""
    if 0 < size <= len(earlier):
        runs = sliding_window_view(np.asarray(earlier), size)
        scores[runs[(runs[:, :-1] == text[len(text) - size + 1 :]).all(1), -1]] = -np.inf


def _force(scores: Array, tokens: Iterable[int], setting: str) -> None:
    scores[:] = -np.inf
    scores[[_token(token, scores, setting) for token in tokens]] = 0
