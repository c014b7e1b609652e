"""What the source gave for one set of inputs: whole while converting, sampled in a bundle."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from hloflow.runtime.check.tolerance import as_rows
from hloflow.spec.dtypes import Array, Arrays, under
from hloflow.spec.signature import TensorSpec
from hloflow.spec.sizes import KIB, MIB

UNLUCKY = ":unlucky"
"""Ends the name, among native values, of the worst that the same noise could make of an output."""

_OUTPUT_SAMPLE_BYTES = 2 * MIB
_INNER_SAMPLE_BYTES = 64 * KIB
_FEWEST_ROWS = 8
_GROUPS = ("truth", "native", "expected", "rows")


def real_rows(array: Array, specs: Sequence[TensorSpec], inputs: Arrays) -> Array | None:
    """The rows that aren't padding, or None for all. What a model gives at padding is undefined."""
    for mask in (inputs[spec.name] for spec in specs if spec.mask):
        if mask.shape in (array.shape[:-1], array.shape[:-2]) and mask.any() and not mask.all():
            return np.flatnonzero(mask.repeat(len(as_rows(array)) // mask.size))
    return None


@dataclass(frozen=True)
class ReferenceValues:
    """Arrays by the name of the stage output that should equal them."""

    truth: Arrays
    """Computed in f32."""
    native: Arrays
    """Computed by the source at the shipped precision, where that is lower."""
    expected: Arrays = field(default_factory=dict)
    """The user's own."""
    rows: Arrays = field(default_factory=dict)
    """Where an array is listed here, the others hold only these rows of it."""

    def to_arrays(self) -> Arrays:
        return {f"{g}/{name}": a for g in _GROUPS for name, a in getattr(self, g).items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> ReferenceValues:
        return cls(*(under(group, arrays) for group in _GROUPS))

    def pick(self, name: str, ours: Array) -> Array:
        """Our rows that correspond to those held here."""
        rows = as_rows(ours)
        return rows[self.rows[name]] if name in self.rows else rows

    def reduced(
        self, specs: Sequence[TensorSpec], inputs: Arrays, sample: Collection[str] | None = None
    ) -> ReferenceValues:
        """As rows, without padding. With `sample`, the outputs' names, large arrays are thinned."""
        reduced = ReferenceValues({}, {})
        for name, array in {**self.expected, **self.native, **self.truth}.items():
            rows = real_rows(array, specs, inputs)
            if sample is not None:
                every = np.arange(len(as_rows(array))) if rows is None else rows
                budget = _OUTPUT_SAMPLE_BYTES if name in sample else _INNER_SAMPLE_BYTES
                count = max(budget // (4 * as_rows(array).shape[1]), _FEWEST_ROWS)
                if count < len(every):
                    rows = every[np.linspace(0, len(every) - 1, count).astype(int)]
            if rows is not None:
                reduced.rows[name] = rows
            for group in _GROUPS[:3]:
                if name in getattr(self, group):
                    getattr(reduced, group)[name] = reduced.pick(name, getattr(self, group)[name])
        return reduced
