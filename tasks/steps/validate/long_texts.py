"""Texts that go through the runtime's loop from their first token: the user's, or a whole context.

Each side needs every layer's cache at once, so each runs on one worker.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.generation import IDS, LOGITS, MASK, context_length, generates
from hloflow.spec.manifest import LONG_TEXT
from hloflow.spec.sizes import GIB, MIB
from hloflow.storage.formats.tensor_files import encode_arrays
from hloflow.tasks.base.model import Query
from hloflow.tasks.base.process import progress
from hloflow.tasks.steps.plan.coverage import WHOLE
from hloflow.tasks.steps.plan.graph import SOURCE
from hloflow.tasks.steps.validate.cases import USER, InputCase
from hloflow.tasks.steps.validate.results import SourceFindings
from hloflow.tasks.steps.validate.running import RunningTask

if TYPE_CHECKING:
    from hloflow.runtime.check.verdict import Findings
    from hloflow.runtime.runner import LoadedBundle

_LONG_BYTES = 64 * MIB
"""Of the logits that are compared for one text."""
_STORED, _STORED_ROWS = "stored", 16
_SAMPLE_TOKENS, _SMALL_BYTES = 64, GIB
"""Another RoPE base shows in so many tokens. Two more passes are cheap only for a small model."""


def long_answers(task: RunningTask) -> dict[str, Arrays]:
    """The logits at evenly spread positions of each long text. It takes the whole model's cache."""
    found, name, function = {}, task.route.main_name, task.route.main
    half = bool(task.plan.rule.precision)
    for case in task.cases(WHOLE, long=True):
        batch, count = case.inputs[IDS].shape
        room = _LONG_BYTES // (4 * batch * (function.outputs[0].shape[-1] or 1))
        filled = case.inputs[MASK].any(axis=0)
        real = np.flatnonzero(filled) if filled.any() else np.arange(count)
        rows = real[np.unique(np.linspace(0, len(real) - 1, max(room, 8)).astype(int))]
        found[case.name] = {"rows": rows}
        for group in ("truth", "native")[: 1 + half]:
            query = Query(name, case.inputs, half and group == "truth")
            found[case.name][group] = task.opened.oracle.read_through(query, rows)
        if case.name != USER:
            own, some = found[case.name], _spread(len(rows))
            logits: Arrays = {g: own[g][0, some] for g in ("truth", "native") if g in own}
            found[_STORED] = {IDS: case.inputs[IDS][0], "rows": rows[some], **logits}
    return found if _STORED in found else found | _sample(task)


def _spread(count: int) -> Array:
    return np.unique(np.linspace(0, count - 1, _STORED_ROWS + 1)[1:].astype(int))


def _sample(task: RunningTask) -> dict[str, Arrays]:
    """The source alone, on a longer text than the one that validation takes through every layer."""
    whole, half = task.coverage.routes[WHOLE], bool(task.plan.rule.precision)
    small = sum(span.nbytes for span in whole.spans) <= _SMALL_BYTES
    if task.plan.part or not (small and task.coverage.repeated and generates(whole.functions)):
        return {}
    if (context_length(whole.functions) or 0) <= _SAMPLE_TOKENS:
        return {}
    draws = np.random.default_rng([task.plan.options.seed, 4])
    ids = draws.integers(whole.main.inputs[0].limit or 1, size=(1, _SAMPLE_TOKENS))
    found = {IDS: ids[0], "rows": _spread(_SAMPLE_TOKENS)}
    for group in ("truth", "native")[: 1 + half]:
        query = Query(
            whole.main_name, {IDS: ids, MASK: np.ones_like(ids)}, half and group == "truth"
        )
        found[group] = task.opened.oracle.answer([query])[0][LOGITS][0, found["rows"]]
    return {_STORED: found}


def stored_sample(task: RunningTask) -> dict[str, bytes]:
    """For `validate --endpoint`: the longest generated text, and a few rows of its logits."""
    arrays = task.result(SOURCE, SourceFindings).long_texts.open().get(_STORED)
    usable = arrays and all(np.isfinite(array).all() for array in arrays.values())
    return {LONG_TEXT: encode_arrays(arrays, ".npz")} if arrays and usable else {}


def check_long(task: RunningTask, findings: Findings) -> None:
    """Only this side imports XLA."""
    from hloflow.runtime.check.chain import measure_end_to_end
    from hloflow.runtime.check.reference_values import ReferenceValues
    from hloflow.runtime.check.rounding import rounds, with_rounding

    name, function, rule, loaded = (
        task.route.main_name,
        task.route.main,
        task.plan.rule,
        task.opened.loaded,
    )
    answers = task.result(SOURCE, SourceFindings).long_texts.open()
    rule = replace(rule, rounds_products=rounds(loaded, rule))
    for case in task.cases(WHOLE, long=True):
        found, keys = answers[case.name], ("truth", "native")
        rows = found["rows"]
        truth, native = ({LOGITS: _real(case, rows, found[k])} if k in found else {} for k in keys)
        expected = {n: _real(case, rows, given[:, rows]) for n, given in case.expected.items()}
        values = ReferenceValues(truth, native, expected)
        run = functools.partial(_logits, case, rows)
        values = with_rounding(loaded, run, values) if rule.rounds_products else values
        given = LOGITS, run(loaded)[LOGITS][None], values, len(function.stages)
        measures, agreement = measure_end_to_end(rule, case.name, *given)
        findings.agreement += [agreement] if agreement else []
        for check, measure in measures:
            findings.add(measure, check, name, case.name, function.stages[-1].name, LOGITS)


def _logits(case: InputCase, rows: Array, loaded: LoadedBundle) -> Arrays:
    from hloflow.runtime.generate.context import Context

    found: dict[int, Array] = {}  # The last chunk may give a position again.
    for start, own in Context(loaded).read(case.inputs[IDS], case.inputs[MASK]):
        progress.report("validate", doing=f"at token {start} of a long text")
        found |= {
            row: own[:, row - start].copy() for row in rows if 0 <= row - start < own.shape[1]
        }
    return {LOGITS: _real(case, rows, np.stack(list(found.values()), axis=1))}


def _real(case: InputCase, rows: Array, logits: Array) -> Array:
    mask = case.inputs[MASK][:, rows]
    real: Array = logits[mask == mask.max()]
    return real
