"""Inputs for what shows only far into a context. `runtime/check/late.py` says how they are run."""

from collections.abc import Collection, Mapping

import numpy as np

from hloflow.spec.dtypes import Array
from hloflow.spec.generation import GAINS, IDS, MASK, POSITIONS, SEEDS, SHORT_TOKENS, long_steps
from hloflow.spec.wiring import StagedFunction
from hloflow.tasks.base.model import Oracle
from hloflow.tasks.steps.validate.cases import InputCase

BORDER, END = "border", "end"

_SCATTERED, _MARGIN, _LOUD = 48, 3, 8
_ONE_BY_ONE = 8
"""The tokens of a case for a sequential state, all of which `decode` must take in turn."""
_GAINS = (1, 0.5, -0.5)
_STEPS = 64
"""Of the gains' sizes, each exact in half precision.

A long sum of a few numbers, repeated, rounds the same way again and again. In f32, at 131,072 keys,
that alone put the source and the bundle 2e-4 from the truth.
"""


def late_cases(
    functions: Mapping[str, StagedFunction], source: Oracle, seed: int
) -> list[InputCase]:
    """Two for each length of cache.

    At the `border`, the tokens open a chunk, and the mask leaves only the slots around each edge
    and a few others, so one key too many is one in a hundred at any length. At the `end`, they
    close a chunk in the cache's last slots, and see all that came before it.
    """
    cases = []
    for step in {step.slots: step for step in long_steps(functions)[::-1]}.values():
        spec, rng = functions[step.name].inputs[0], np.random.default_rng([seed, step.slots])
        batch, last_start = spec.shape[0] or 0, step.slots - step.tokens
        sequential = functions[step.name].sequential
        count = _ONE_BY_ONE if sequential else SHORT_TOKENS
        # An indexer may score the keys of masked filling, which the source's cache doesn't have.
        end = last_start if source.has_indexer() and not sequential else step.slots - count
        for name, first in ((BORDER, max(last_start - _MARGIN, 1)), (END, end)):
            mask, gains = np.ones(step.slots, np.int64), rng.choice(_GAINS, step.slots)
            gains *= 1 - rng.integers(0, _STEPS, step.slots) / (2 * _STEPS)
            if name == BORDER:
                edges = _edges(first, source.windows())
                mask[:first], gains[edges] = 0, gains[edges] * _LOUD
                mask[edges] = mask[rng.integers(0, first, _SCATTERED)] = 1
            elif not sequential:  # The chunk starts earlier, with filling.
                mask[last_start:first] = 0
            inputs = {
                IDS: rng.integers(0, spec.limit, (batch, count)),
                POSITIONS: np.full((batch, 1), first),
                MASK: np.tile(mask, (batch, 1)),
                SEEDS: rng.integers(0, count, step.slots),
                GAINS: gains.astype(np.float32),
            }
            cases.append(
                InputCase(step.name, f"{name} of {step.slots}", inputs, shipped=name == END)
            )
    return cases


def _edges(first: int, windows: Collection[int]) -> Array:
    """The earlier slots where some token's view ends: by a sliding window, or by a fixed one."""
    sliding = [first - window + offset for window in windows for offset in range(SHORT_TOKENS)]
    near = np.add.outer(
        [0, first, *sliding, *(first - first % w for w in windows)], range(-_MARGIN, _MARGIN + 1)
    )
    return np.unique(near[(near >= 0) & (near < first)])
