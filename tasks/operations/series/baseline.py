"""Whether a bundle is too much worse than its baseline to be promoted."""

from __future__ import annotations

import math
from typing import Protocol

from hloflow.spec.errors import InputError, did_you_mean, first_line
from hloflow.spec.manifest import Quality
from hloflow.spec.options import Options
from hloflow.spec.series import NAME, Ledger
from hloflow.storage.bundle import ledger
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files


class MeasureQuality(Protocol):
    def __call__(self, url: str, text: str, window: int | None = None) -> Quality:
        """A bundle's quality on the text in a file, by default in windows of its own length."""


def baseline_url(folder: str, options: Options) -> str:
    wanted = options.baseline or ""
    return files.join(folder, wanted) if NAME.fullmatch(wanted) else files.absolute(wanted)


def find_baseline(dest: str, options: Options, known: Ledger) -> str | None:
    """None on the first run, when the name that the job is to make isn't there yet."""
    folder = ledger.split(dest)[0]
    where, last = ledger.split(url := baseline_url(folder, options))
    if where == folder and last in known.names:
        return Bundle.named(url, known.names[last].now).root
    if where == folder and last in options.promote:
        return None
    try:
        return Bundle.open(url).root
    except InputError as error:
        raise InputError(
            f"--baseline {options.baseline} is no name or bundle: {first_line(error)}",
            did_you_mean(last, {*known.names, *options.promote})
            or "Promote a bundle to that name, or give the path of a name or bundle elsewhere.",
        ) from None


def regression(ours: Quality, theirs: Quality) -> float:
    """By how much our perplexity is higher. Over the whole text, so tokenizers may differ."""
    return math.expm1(min(ours.loss * ours.tokens / theirs.tokens - theirs.loss, 700))


def refusal(dest: str, options: Options, known: Ledger, measure: MeasureQuality) -> str | None:
    baseline = find_baseline(dest, options, known) if options.baseline else None
    if baseline is None or baseline == dest:
        return None
    text = options.eval_text or ""
    ours, theirs = measure(dest, text), measure(baseline, text)
    # Use one window for both, since a longer window gives a lower perplexity.
    if ours.window != theirs.window:
        window = min(ours.window, theirs.window)
        ours, theirs = measure(dest, text, window), measure(baseline, text, window)
    if (worse := regression(ours, theirs)) <= options.max_regression:
        return None
    how = f"{worse:.1%} higher" if worse < 9 else f"{worse + 1:.3g} times as high"
    return (
        f"its perplexity is {ours.perplexity:.4g}, against {theirs.perplexity:.4g} for "
        f"{ledger.split(baseline)[1]}: {how}, where {options.max_regression:.1%} more is allowed"
    )
