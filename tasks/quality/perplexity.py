"""A bundle's perplexity on a text. Many windows of it pass through one stage at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from hloflow.runtime.generate.tokenizer import Text
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.generation import FORWARD, IDS, LOGITS, TOKENIZER, generates
from hloflow.spec.manifest import Quality
from hloflow.spec.sizes import MIB
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.process import child, progress
from hloflow.tasks.quality.text import EvalText

if TYPE_CHECKING:
    from hloflow.runtime.runner import LoadedBundle

_HELD_BYTES = 256 * MIB
"""Of the values between two stages. The weights are read once for so many windows."""

_CAUSAL = ("ForCausalLM", "LMHeadModel")
_LARGEST_LOSS = 700


def require_measurable(
    what: str, functions: Mapping[str, StagedFunction], asset: Callable[[str], bytes | None]
) -> None:
    config = json.loads(asset("config.json") or b"{}")
    causal = any(str(name).endswith(_CAUSAL) for name in config.get("architectures") or ())
    outputs = functions[FORWARD].outputs if FORWARD in functions else ()
    if not generates(functions) and not (causal and any(s.name == LOGITS for s in outputs)):
        raise InputError(
            f"--eval-text needs a causal language model's checkpoint, and {what} isn't one",
            "Leave out --eval-text and --baseline.",
        )
    if not asset(TOKENIZER):
        raise InputError(
            f"--eval-text needs a tokenizer, and {what} has none",
            "Save one beside the checkpoint (tokenizer.save_pretrained), and convert it again.",
        )


def measure(bundle: Bundle, text: EvalText, window: int | None = None) -> Quality:
    """Measure a bundle's perplexity on the user's text."""
    require_measurable(bundle.root, bundle.manifest.functions, bundle.asset)
    return child.call(_measure, bundle, text, window, doing="measuring the perplexity")


def windows_of(tokens: Sequence[int], length: int) -> Iterator[Sequence[int]]:
    """A window's tokens, and then the one that follows. Every token but the first is told once."""
    return (tokens[start : start + length + 1] for start in range(0, len(tokens) - 1, length))


def _measure(bundle: Bundle, text: EvalText, length: int | None = None) -> Quality:
    from hloflow.runtime.runner import LoadedBundle

    function, tokenizer = bundle.manifest.functions[FORWARD], Text(bundle)
    batch, longest = next(s.static_shape or () for s in function.inputs if s.name == IDS)
    length = length or longest
    encoded = (tokenizer.encode(each, answered=True) for each in text.documents)
    windows = [window for tokens in encoded for window in windows_of(tokens, length)]
    if not windows:
        raise InputError("--eval-text has no text of two tokens or more", "Give a longer text.")
    calls = [windows[start : start + batch] for start in range(0, len(windows), batch)]
    made = (stage.outputs for stage in function.stages[:-1])
    sizes = [sum(dtypes.byte_size(s.dtype, s.static_shape or ()) for s in own) for own in made]
    together = max(_HELD_BYTES // (3 * max(sizes, default=1) or 1), 1)
    # A baseline may be anyone's, so its machine code isn't run. The cache has our own.
    loaded = LoadedBundle(bundle, target="cpu", executables=False, resident=False)
    with progress.aside(
        "evaluate", total=len(calls) * len(function.stages), unit="stage runs"
    ) as n:
        groups = (calls[start : start + together] for start in range(0, len(calls), together))
        nats = sum(_nats(loaded, group, batch, n) for group in groups)
    if not math.isfinite(nats):
        raise ValidationError(
            "the model's logits are NaN or infinite on --eval-text",
            "If it computes in f16, this text overflows it: convert with --dtype bf16.",
        )
    loss = nats / (tokens := sum(len(window) - 1 for window in windows))
    perplexity = math.exp(min(loss, _LARGEST_LOSS))
    return Quality(perplexity=perplexity, loss=loss, tokens=tokens, window=length, text=text.digest)


def _nats(
    loaded: LoadedBundle,
    calls: Sequence[Sequence[Sequence[int]]],
    batch: int,
    advance: Callable[[int], None],
) -> float:
    from hloflow.runtime import arguments, padding, xla
    from hloflow.runtime.evaluate import Run

    function, runs = loaded.manifest.functions[FORWARD], []
    for rows in calls:  # No token sees those after it, so what fills a row's end doesn't matter.
        ids = np.zeros((batch, max(map(len, rows)) - 1), np.int64)
        for row, window in enumerate(rows):
            ids[row, : len(window) - 1] = window[:-1]
        runs.append(Run(arguments.bind(function.inputs, padding.pad(function, {IDS: ids})[0])))
    last, total = len(function.stages) - 1, 0.0
    loaded.resident = False
    loaded.advance(FORWARD, runs, {}, lambda *_: advance(1), range(last))
    loaded.resident = True  # Logits are large, so the last stage keeps its weights and goes singly.
    for rows in calls:
        run = runs.pop(0)
        loaded.advance(FORWARD, [run], {}, stages=range(last, last + 1))
        logits = xla.to_host(run.results[[s.name for s in function.outputs].index(LOGITS)])
        total += sum(_cross_entropy(logits[row], window[1:]) for row, window in enumerate(rows))
        advance(1)
    return total


def _cross_entropy(logits: Array, told: Sequence[int]) -> float:
    if max(told) >= logits.shape[-1]:
        raise InputError(
            f"the tokenizer gives the id {max(told)}, and the model has {logits.shape[-1]} tokens",
            "Save the model's own tokenizer beside the checkpoint.",
        )
    total = 0.0
    with np.errstate(invalid="ignore"):
        for scores, token in zip(logits, told, strict=False):
            shifted = scores.astype(np.float32) - np.float32(scores.max())
            total += float(np.log(np.exp(shifted).sum(dtype=np.float64)) - shifted[token])
    return total
