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
from hloflow.spec.generation import IDS, LOGITS, MASK, POSITIONS, cache_values, with_role
from hloflow.spec.report import Measure
from hloflow.spec.wiring import Stage, State

_STEPS, _FEWEST_HELD = 12, 5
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


def resumable(mask: Array) -> Array:
    """The real tokens that don't follow padding, so that a text cut before one gives its state."""
    usable: Array = mask * np.pad(mask[:, :-1], ((0, 0), (1, 0)), constant_values=1)
    return usable


def after_gaps(mask: Array) -> Array:
    """The real tokens that no gap follows. A later gap may change a token's answer in `forward`."""
    starts = np.diff(mask, prepend=0) > 0
    usable: Array = mask * (starts.cumsum(1) == starts.sum(1, keepdims=True))
    return usable


def cut_before(inputs: Arrays, slots: Array) -> Arrays:
    """Each sequence's tokens from its slot on become padding."""
    return inputs | {MASK: inputs[MASK] * (np.arange(inputs[MASK].shape[1]) < slots[:, None])}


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

    That cache holds the later tokens too, so a step that looks ahead fails. A sequential state
    comes from a `prefill` of the text's beginning, and the tokens follow that one by one.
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
    slots, known = (_in_a_row if decode.sequential else _choose)(held, inputs[MASK], _STEPS)
    state = [each for each in decode.state if each.name in prefilled]
    cache = _after(loaded, cut_before(inputs, slots[0]), stretch) if decode.sequential else {}
    cache = {
        s.name: spoiled(prefilled[s.name], s, slots) if s.by_token else cache[s.name] for s in state
    }
    runs = stretch.run(loaded, name, [step_inputs(inputs, each) for each in slots], cache)
    if LOGITS not in prefilled:
        return None
    position = [spec.name for spec in decode.outputs].index(LOGITS)
    logits = np.stack([xla.to_host(run.results[position])[known, 0] for run in runs])
    rows, first = np.unique((slots + np.arange(batch) * length)[:, known], return_index=True)
    kept = np.isin(rows, held)
    return (rows[kept], as_rows(logits)[first[kept]]) if kept.any() else None


def _after(loaded: LoadedBundle, inputs: Arrays, stretch: Stretch) -> Arrays:
    """The state that the stretch's stages of `prefill` make. They are those of `forward`."""
    functions, made = loaded.manifest.functions, Arrays()
    name, stages = (
        with_role(functions, "prefill"),
        stretch.stages.get(with_role(functions, "forward")),
    )
    state = {value: n for n, value in cache_values(functions).items()}

    def observe(_: Stage, values: Arrays) -> None:
        made.update({state[value]: values[value] for value in values.keys() & state})

    own = Stretch({} if stages is None else {name: stages}, stretch.before, stretch.after)
    own.run(loaded, name, [inputs], {}, observe)
    return made


def _in_a_row(held: Array, mask: Array, count: int) -> tuple[Array, Array]:
    """As `_choose`, for consecutive real tokens, going back far enough to meet some of `held`."""
    (batch, length), usable = mask.shape, resumable(mask)
    ends, wanted, most = np.full(batch, -1), count, length
    for row in range(batch):
        own = held[held // length == row] % length
        if len(own := own[usable[row, own] > 0]):
            ends[row] = end = own[max(len(own) - 1 - row % 3, 0)]
            wanted = max(wanted, end + 1 - own[own <= end][-_FEWEST_HELD:][0])
            most = min(most, end - np.flatnonzero(np.append(0, usable[row, :end]) == 0)[-1] + 1)
    slots = ends - np.arange(min(wanted, most))[::-1, None]
    return slots.clip(0), np.flatnonzero(ends >= 0)


def _choose(held: Array, mask: Array, count: int) -> tuple[Array, Array]:
    """Each step's slot in each sequence, and the sequences that have reference values."""
    batch, length = mask.shape
    held = held[after_gaps(mask).ravel()[held] > 0] if mask.any() else held
    owned = [held[held // length == row] % length for row in range(batch)]
    count = min(count, max(map(len, owned)))
    slots = np.zeros((count, batch), int)
    for row, own in enumerate(owned):
        if len(own):  # Sequences are out of step with each other, as real ones are.
            slots[:, row] = own[np.linspace(row % 3 % len(own), len(own) - 1, count).astype(int)]
    return slots, np.flatnonzero(list(map(len, owned)))
