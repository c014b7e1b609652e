"""How far a bundle's predictions are from the original model's. This is pure arithmetic."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from hloflow.runtime.check.tolerance import log_softmax
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError

_ROWS_AT_ONCE = 8
_LARGEST_LOSS = 700


@dataclass
class Scores:
    """For each token that was predicted."""

    losses: list[float] = field(default_factory=list)
    source_losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    agreements: list[bool] = field(default_factory=list)

    def add(self, targets: Array, logits: Array, source: Array | None) -> None:
        """A row of logits for each token in `targets`. Any further rows are padding."""
        if targets.max() >= logits.shape[-1]:
            raise InputError(
                f"the tokenizer gives the id {targets.max()}, and the model has "
                f"{logits.shape[-1]} tokens",
                "Save the model's own tokenizer beside the checkpoint.",
            )
        for first in range(0, len(targets), _ROWS_AT_ONCE):
            rows = np.arange(first, min(first + _ROWS_AT_ONCE, len(targets)))
            ours, places = log_softmax(logits[rows]), (rows - first, targets[rows])
            self.losses += (-ours[places]).tolist()
            if source is not None:
                theirs = log_softmax(source[rows])
                self.source_losses += (-theirs[places]).tolist()
                apart = np.einsum("tv,tv->t", np.exp(theirs), theirs - ours)
                self.divergences += np.maximum(apart, 0).tolist()
                self.agreements += (ours.argmax(1) == theirs.argmax(1)).tolist()

    @property
    def finite(self) -> bool:
        return math.isfinite(sum(self.losses) + sum(self.divergences))

    def figures(self) -> dict[str, float]:
        """By their names in `Quality`."""
        loss = float(np.mean(self.losses))
        own = {"loss": loss, "perplexity": _perplexity(loss), "tokens": len(self.losses)}
        if not self.divergences:
            return own
        return own | {
            "mean_kl": float(np.mean(self.divergences)),
            "p99_kl": float(np.percentile(self.divergences, 99)),
            "top1": float(np.mean(self.agreements)),
            "source_perplexity": _perplexity(float(np.mean(self.source_losses))),
        }


def relative_error(ours: Array, theirs: Array, *, logits: bool) -> float:
    """The root mean square over the rows. Adding one number to a row of logits changes nothing."""
    a, b = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (ours, theirs))
    if logits:
        a, b = (each - each.mean(axis=-1, keepdims=True) for each in (a, b))
    apart, size = np.square(a - b).sum(axis=-1), np.square(b).sum(axis=-1)
    return math.sqrt(np.mean(apart / np.where(size > 0, size, 1)))


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_LOSS))
