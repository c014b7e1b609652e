"""`prefill` and `decode` end to end. A token's truth is what `forward` has at its position."""

from __future__ import annotations

import numpy as np

from hloflow.runtime import xla
from hloflow.runtime.check.reference_values import ReferenceValues
from hloflow.runtime.check.stretch import Stretch
from hloflow.runtime.check.tolerance import Rule, as_rows
from hloflow.runtime.check.verdict import Findings
from hloflow.runtime.runner import LoadedBundle
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.generation import IDS, LOGITS, MASK, POSITIONS, with_role
from hloflow.spec.report import Measure
from hloflow.spec.wiring import State

_STEPS = 12
RUBBISH = 64
"""Far from any real key or value, and small enough that f16 scores stay finite."""


def step_inputs(inputs: Arrays, slots: Array) -> Arrays:
    """`decode`'s inputs, but for the cache, for the token at one slot of each sequence."""
    slots = slots.astype(inputs[IDS].dtype)[:, None]
    return {IDS: np.take_along_axis(inputs[IDS], slots, 1), POSITIONS: slots, MASK: inputs[MASK]}


def by_slot(tensor: Array, state: State) -> Array:
    """A view whose first two axes are the batch and the slots."""
    assert state.slot_axis is not None
    return np.moveaxis(tensor, (state.batch_axis, state.slot_axis), (0, 1))


def spoiled(tensor: Array, state: State, slots: Array) -> Array:
    """A copy with rubbish in each sequence's `slots`, so that a step must write them to pass."""
    view = by_slot(copy := np.array(tensor), state)
    view[np.arange(len(view)), slots] = RUBBISH
    return copy


def check_generation(
    loaded: LoadedBundle,
    case: str,
    inputs: Arrays,
    prefilled: Arrays,
    values: ReferenceValues,
    rule: Rule,
    findings: Findings,
    stretch: Stretch,
) -> None:
    """Decode tokens from all along the sequences, in order, into the cache that `prefill` gave.

    That cache holds the later tokens too, so a step that looks ahead fails.
    """
    functions, mask = loaded.manifest.functions, inputs[MASK]
    prefill, decode = with_role(functions, "prefill"), with_role(functions, "decode")
    held = values.rows.get(LOGITS, np.flatnonzero(mask if mask.any() else mask == 0))
    found = _decode(loaded, inputs, prefilled, held, stretch)
    if not found or not (LOGITS in values.truth or LOGITS in values.native):
        return
    # A few tokens say little about the framework's noise, so all of `forward`'s have their say.
    bounds = {
        c.metric: c.bound
        for c in findings.comparisons
        if (c.check, c.case, c.value) == ("chain", case, LOGITS)
    }

    def measured(name: str, ours: Array, rows: Array) -> Measure:
        truth, native = (
            group[LOGITS][np.searchsorted(held, rows)] if LOGITS in group else None
            for group in (values.truth, values.native)
        )
        measure = rule.shipped(ours, truth, native, len(functions[name].stages))
        return measure.replace(bound=max(measure.bound, bounds.get(measure.metric, 0)))

    rows, logits = found
    decoded = measured(decode, logits, rows)
    whole = measured(prefill, as_rows(prefilled[LOGITS])[rows], rows)
    for name, measure in ((prefill, whole), (decode, decoded)):
        findings.add(measure, "chain", name, case, functions[name].stages[-1].name, LOGITS)


def _decode(
    loaded: LoadedBundle,
    inputs: Arrays,
    prefilled: Arrays,
    held: Array,
    stretch: Stretch,
) -> tuple[Array, Array] | None:
    """Some of the rows in `held`, and `decode`'s logits for them, if the stretch reaches those."""
    name = with_role(loaded.manifest.functions, "decode")
    (batch, length), decode = inputs[MASK].shape, loaded.manifest.functions[name]
    slots, known = _choose(held, inputs[MASK], _STEPS)
    cache = {
        n: spoiled(prefilled[n], s, slots) for n, s in decode.carried.items() if n in prefilled
    }
    runs = stretch.run(loaded, name, [step_inputs(inputs, each) for each in slots], cache)
    if LOGITS not in prefilled:
        return None
    position = [spec.name for spec in decode.outputs].index(LOGITS)
    logits = np.stack([xla.to_host(run.results[position])[known, 0] for run in runs])
    rows, first = np.unique((slots + np.arange(batch) * length)[:, known], return_index=True)
    return rows, as_rows(logits)[first]


def _choose(held: Array, mask: Array, count: int) -> tuple[Array, Array]:
    """Each step's slot in each sequence, and the sequences that have reference values."""
    batch, length = mask.shape
    owned = [held[held // length == row] % length for row in range(batch)]
    count = min(count, max(map(len, owned)))
    slots = np.zeros((count, batch), int)
    for row, own in enumerate(owned):
        if len(own):  # Sequences are out of step with each other, as real ones are.
            slots[:, row] = own[np.linspace(row % 3 % len(own), len(own) - 1, count).astype(int)]
    return slots, np.flatnonzero(list(map(len, owned)))
