"""A bundle's predictions of a text, and the original's. Many windows pass one stage at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING

import numpy as np

from hloflow.runtime.generate.tokenizer import Text
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.generation import FORWARD, IDS, LOGITS
from hloflow.spec.manifest import Quality
from hloflow.spec.sizes import MIB
from hloflow.spec.timeline import News
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.base.model import Oracle, Query
from hloflow.tasks.base.process import child, progress
from hloflow.tasks.base.text.documents import EVALUATION, EvalText
from hloflow.tasks.base.text.tokens import require_measurable
from hloflow.tasks.steps.plan.projection import LOGITS_BYTES
from hloflow.tasks.steps.quality.divergence import Scores, relative_error

if TYPE_CHECKING:
    from hloflow.runtime.runner import LoadedBundle

_HELD_BYTES = 256 * MIB
"""Of the values between two stages. The weights are read once for so many windows."""

Windows = Sequence[Sequence[int]]


def measure(
    bundle: Bundle,
    text: EvalText,
    window: int | None = None,
    original: Callable[[], Oracle] | None = None,
) -> Quality:
    """Measure a bundle's perplexity on a text, and how far it is from the original."""
    require_measurable(bundle.manifest.functions, bundle)
    return child.call(_measure, bundle, text, window, original, doing="measuring the quality")


def windows_of(tokens: Sequence[int], length: int) -> Iterator[Sequence[int]]:
    """A window's tokens, and the one that follows. Every token but the first is predicted once."""
    return (tokens[start : start + length + 1] for start in range(0, len(tokens) - 1, length))


def _measure(
    bundle: Bundle,
    text: EvalText,
    length: int | None = None,
    original: Callable[[], Oracle] | None = None,
) -> Quality:
    from hloflow.runtime.runner import LoadedBundle

    function, tokenizer = bundle.manifest.main, Text(bundle)
    batch, longest = next(s.static_shape or () for s in function.inputs if s.name == IDS)
    length = length or longest
    encoded = (tokenizer.encode(each, answered=True) for each in text.documents)
    windows = [window for tokens in encoded for window in windows_of(tokens, length)]
    if not windows:
        raise InputError("--eval-text has no text of two tokens or more", "Give a longer text.")
    calls = [windows[start : start + batch] for start in range(0, len(windows), batch)]
    sizes = [sum(spec.nbytes for spec in stage.outputs) for stage in function.stages[:-1]]
    together = max(_HELD_BYTES // (3 * max(sizes, default=1) or 1), 1)
    if original:
        logits = next(spec for spec in function.outputs if spec.name == LOGITS)
        together = min(together, max(LOGITS_BYTES // logits.replace(dtype="float32").nbytes, 1))
    # A baseline may be anyone's, so its machine code isn't run. The cache has our own.
    loaded = LoadedBundle(bundle, target="cpu", executables=False, resident=False)
    scores, layers, total = Scores(), None, len(calls) * len(function.stages)
    with (
        progress.aside("evaluate", total=total, unit="stage runs") as advance,
        closing(original()) if original else nullcontext() as oracle,
    ):
        for group in (calls[start : start + together] for start in range(0, len(calls), together)):
            inputs = [_inputs(function, rows, batch) for rows in group]
            theirs = _answers(oracle, function, inputs, probed=not layers) if oracle else []
            if theirs and not layers:
                layers = _layer_errors(loaded, inputs[0], theirs[0], len(group[0][0]) - 1)
            for rows, ours in zip(group, _logits(loaded, inputs, advance), strict=True):
                source = theirs.pop(0)[LOGITS] if theirs else [None] * batch
                for row, window in enumerate(rows):
                    scores.add(np.array(window[1:]), ours[row], source[row])
    if not scores.finite:
        where = "the built-in text" if text.built_in else EVALUATION
        raise ValidationError(
            f"the model's logits are NaN or infinite on {where}",
            "If it computes in f16, this text overflows it: convert with --dtype bf16.",
        )
    known = {"window": length, "text": text.digest, "built_in_text": text.built_in}
    return Quality.model_validate({**scores.figures(), **known, "layers": layers})


def _inputs(function: StagedFunction, rows: Windows, batch: int) -> Arrays:
    """No token sees those after it, so what fills a row's end doesn't matter."""
    from hloflow.runtime import arguments, padding

    ids = np.zeros((batch, max(map(len, rows)) - 1), np.int64)
    for row, window in enumerate(rows):
        ids[row, : len(window) - 1] = window[:-1]
    return arguments.bind(function.inputs, padding.pad(function, {IDS: ids})[0])


def _answers(
    oracle: Oracle, function: StagedFunction, inputs: Sequence[Arrays], probed: bool
) -> list[Arrays]:
    """If `probed`, the first also has what each layer gave."""
    made = (name for stage in function.stages for name in stage.makes)
    probes = frozenset(name for name in made if probed and name.endswith((":in", ":out")))
    queries = [
        Query(FORWARD, own, True, frozenset() if n else probes) for n, own in enumerate(inputs)
    ]
    outer = progress.current_listener()

    def as_ours(news: News) -> None:
        outer(News("evaluate", doing=f"the original {news.doing}".strip()))

    with progress.listening(as_ours):
        answers = oracle.answer(queries)
    progress.report("evaluate", doing="the bundle")
    return answers


def _logits(
    loaded: LoadedBundle, inputs: Sequence[Arrays], advance: Callable[[int], None]
) -> Iterator[Array]:
    from hloflow.runtime import xla
    from hloflow.runtime.evaluate import Run

    function, runs = loaded.manifest.main, list(map(Run, inputs))
    last = len(function.stages) - 1
    loaded.resident = False
    loaded.advance(
        next(iter(loaded.manifest.functions)), runs, {}, lambda *_: advance(1), range(last)
    )
    loaded.resident = True  # Logits are large, so the last stage keeps its weights and goes singly.
    while runs:
        loaded.advance(
            next(iter(loaded.manifest.functions)),
            [run := runs.pop(0)],
            {},
            stages=range(last, last + 1),
        )
        advance(1)
        yield xla.to_host(run.results[list(function.values).index(LOGITS)])


def _layer_errors(
    loaded: LoadedBundle, inputs: Arrays, theirs: Arrays, count: int
) -> dict[str, float]:
    """Each stage alone, on the original's input for the first `count` tokens of a window."""
    from hloflow.runtime import xla
    from hloflow.runtime.evaluate import Run

    function, run, errors = loaded.manifest.main, Run(inputs), dict[str, float]()
    logits = function.values[LOGITS]
    theirs = theirs | {logits: theirs[LOGITS]}
    for number, stage in enumerate(function.stages):
        loaded.advance(
            next(iter(loaded.manifest.functions)), [run], {}, stages=range(number, number + 1)
        )
        for name in (name for name in stage.makes if name in theirs and name in run.values):
            ours = xla.to_host(run.values[name])
            pair = (each[0, :count] for each in (ours, theirs[name]))
            error = float(f"{relative_error(*pair, logits=name == logits):.3g}")
            errors[stage.name] = max(errors.get(stage.name, 0), error)
            run.values[name] = theirs[name].astype(ours.dtype)
    return errors
