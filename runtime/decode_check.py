"""`prefill` and `decode` end to end. The truth for a token is what `forward` has at its position."""

from __future__ import annotations

import numpy as np

from hloflow.runtime import xla
from hloflow.runtime.compare import Rule
from hloflow.runtime.reference_values import ReferenceValues
from hloflow.runtime.runner import LoadedBundle
from hloflow.runtime.verdict import Findings
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.generation import DECODE, IDS, LOGITS, MASK, POSITIONS, PREFILL
from hloflow.spec.sizes import GIB

_STEPS, _STEPS_OF_LARGE = 12, 5
_LARGE_BYTES = GIB
_RUBBISH = 64
"""Far from any real key or value, and small enough that f16 scores stay finite."""


def is_large(loaded: LoadedBundle) -> bool:
    return sum(weight.nbytes for weight in loaded.manifest.weights.values()) > _LARGE_BYTES


def step_inputs(inputs: Arrays, slots: Array) -> Arrays:
    """`decode`'s inputs, but for the cache, for the token at one slot of each sequence."""
    slots = slots.astype(inputs[IDS].dtype)[:, None]
    return {IDS: np.take_along_axis(inputs[IDS], slots, 1), POSITIONS: slots, MASK: inputs[MASK]}


def spoiled(tensor: Array, slots: Array) -> Array:
    """A copy with rubbish in each sequence's `slots`, so that only a step that writes them passes."""
    copy = np.array(tensor)
    copy[np.arange(len(copy)), :, slots] = _RUBBISH
    return copy


def check_generation(
    loaded: LoadedBundle,
    case: str,
    inputs: Arrays,
    prefilled: Arrays,
    values: ReferenceValues,
    rule: Rule,
    findings: Findings,
) -> None:
    """Decode tokens from all along the sequences, in order, into the cache that `prefill` gave.

    That cache holds the later tokens too, so a step that looks ahead fails.
    """
    mask, functions = inputs[MASK], loaded.manifest.functions
    held = values.rows.get(LOGITS, np.arange(mask.size))
    slots, known = _choose(held, mask, _STEPS_OF_LARGE if is_large(loaded) else _STEPS)
    flat = (slots + np.arange(len(mask)) * mask.shape[1])[:, known]
    rows, first = np.unique(flat, return_index=True)

    cache = {name: spoiled(prefilled.pop(name), slots) for name in functions[DECODE].cache}
    steps = loaded.call(DECODE, [step_inputs(inputs, each) for each in slots], cache)
    decoded = np.stack([xla.to_host(step[LOGITS])[known, 0] for step in steps])
    found = {
        PREFILL: prefilled[LOGITS].reshape(mask.size, -1)[rows],
        DECODE: decoded.reshape(flat.size, -1)[first],
    }
    at = np.searchsorted(held, rows)
    truth, native = (
        group[LOGITS][at] if LOGITS in group else None for group in (values.truth, values.native)
    )
    # A few tokens say little about the framework's noise, so all of `forward`'s have their say.
    bounds = {
        c.metric: c.bound
        for c in findings.comparisons
        if (c.check, c.case, c.value) == ("chain", case, LOGITS)
    }
    for name, ours in found.items():
        stages = functions[name].stages
        measure = rule.shipped(ours, truth, native, len(stages))
        bound = max(measure.bound, bounds.get(measure.metric, 0))
        measure = measure.model_copy(update={"bound": bound})
        findings.add(measure, "chain", name, case, stages[-1].name, LOGITS)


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
