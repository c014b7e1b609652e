"""Rows of a weight as codes and scales. This is pure arithmetic.

With no `ErrorFeedback`, each value goes to its nearest code. With it, the columns are rounded one
after another, and each makes up for the errors of earlier ones, as far as their inputs are alike.
That is the method of GPTQ (Frantar et al., 2022), with the scales chosen beforehand.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.packing import VALUES, Code, Packing

_TOP = {"int8": 127, "float8_e4m3fn": 448, "uint4": 15}
_SHRINKS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8)
"""At 4 bits, a finer step for most of a group may be worth clipping its extremes."""

_DAMPING = 0.25
"""Added to the diagonal, as a few thousand tokens estimate a wide layer's inputs only roughly."""

_COLUMNS_AT_ONCE = 64
_CACHED_ELEMENTS = 1 << 16
_BF16_STEP = 1 << 16


@dataclass(frozen=True)
class ErrorFeedback:
    """What GPTQ derives from a weight's inputs, to weigh and compensate its rounding errors."""

    importance: Array
    """For each column."""
    blocks: Sequence[tuple[Array, Array]]
    """Columns in the order of their rounding, and how much of each earlier error each takes on."""

    @classmethod
    def of(cls, moments: Sequence[Array]) -> ErrorFeedback | None:
        """From `x.T @ x` for each run of columns. None if that is all zero, or overflowed."""
        energy = np.concatenate([np.diag(each) for each in moments]).astype(np.float64)
        if not np.isfinite(energy).all() or not energy.any():
            return None
        usual, blocks, start = np.median(energy[energy > 0]), [], 0
        for moment in moments:
            own = energy[start : start + len(moment)]
            backwards = np.argsort(-own, kind="stable")[::-1]
            damped = moment[np.ix_(backwards, backwards)].astype(np.float64)
            damped[np.diag_indices_from(damped)] += _DAMPING * (own[backwards] + usual)
            upper = np.linalg.cholesky(damped)[::-1, ::-1]
            shares = np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)
            blocks.append((start + backwards[::-1], shares))
            start += len(moment)
        importance = energy + _DAMPING * usual
        return cls((importance / importance.max()).astype(np.float32), blocks)


def quantise(rows: Array, packing: Packing, feedback: ErrorFeedback | None) -> Arrays:
    """The parts of these finite f32 rows, by role, with a byte for each code."""
    code, group, width = packing.code, packing.block[-1], rows.shape[1]
    kind = ml_dtypes.finfo(dtypes.named(packing.dtype).numpy)
    importance = _grouped(
        (feedback.importance if feedback else np.ones(width, np.float32))[None], group
    )
    grouped, pieces = _grouped(rows, group), max(rows.size // _CACHED_ELEMENTS, 1)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        found = [_grid(each, code, importance, kind) for each in np.array_split(grouped, pieces)]
        scales, zeros = (np.concatenate(each) for each in zip(*found, strict=True))
        if feedback:
            levels = _with_feedback(rows, scales, zeros, code, group, feedback)
        else:
            levels = _nearest(grouped / scales[..., None], zeros[..., None], code)
            levels = levels.reshape(len(rows), -1)[:, :width]
    if code == "uint4":
        levels = levels + np.repeat(zeros, group, axis=1)[:, :width]
    codes = levels.astype(dtypes.named("uint8" if code == "uint4" else code).numpy, order="C")
    parts = {VALUES: codes, "scales": scales.astype(ml_dtypes.bfloat16)}
    return parts | ({"zeros": zeros.astype(np.uint8)} if code == "uint4" else {})


def _grouped(rows: Array, group: int) -> Array:
    if spare := -rows.shape[1] % group:
        rows = np.pad(rows, ((0, 0), (0, spare)))
    return rows.reshape(len(rows), -1, group)


def _nearest(steps: Array, zeros: Array, code: Code) -> Array:
    """The nearest that `code - zero` can be. It may overwrite `steps`."""
    top = _TOP[code]
    np.minimum(steps, top - zeros if code == "uint4" else top, out=steps)
    np.maximum(steps, -zeros if code == "uint4" else -top, out=steps)
    if code == "float8_e4m3fn":
        return steps.astype(dtypes.named(code).numpy).astype(np.float32)
    return np.rint(steps, out=steps)


def _as_scales(wanted: Array, *, up: bool) -> Array:
    """In f32, of values that bf16 holds. None is so small that a device would take it for zero."""
    bits = np.maximum(wanted, np.finfo(np.float32).tiny, dtype=np.float32).view(np.uint32)
    scales: Array = ((bits + up * (_BF16_STEP - 1)) // _BF16_STEP * _BF16_STEP).view(np.float32)
    return scales


def _largest(grouped: Array) -> Array:
    """Of each group. NumPy is several times as slow along a short last axis."""
    largest: Array = np.ascontiguousarray(grouped.reshape(-1, grouped.shape[-1]).T).max(axis=0)
    return largest.reshape(grouped.shape[:-1])


def _grid(grouped: Array, code: Code, importance: Array, kind: Any) -> tuple[Array, Array]:
    """Each group's scale and zero point. The weight's type, whose limits are `kind`, then holds
    every scale and what every code stands for."""
    top, limit = _TOP[code], float(kind.max)

    def rounded_up(wanted: Array) -> Array:
        if kind.dtype == np.float16:  # Engines keep scales in the weight's type.
            least = np.float32(kind.smallest_subnormal)
            wanted = np.maximum(np.ceil(wanted / least), 1) * least
        return _as_scales(wanted, up=True)

    if code != "uint4":
        scales = rounded_up(_largest(np.abs(grouped)) / top)
        most = _as_scales(np.array([limit / top]), up=False)
        return np.minimum(scales, most), np.zeros(scales.shape, np.float32)
    above, below = (np.maximum(_largest(side), 0) / top for side in (grouped, -grouped))
    full = rounded_up(above + below)
    best: list[Array] = []
    for shrink in _SHRINKS:
        scales = rounded_up((above + below) * shrink)
        zeros = np.rint((1 + (below - above) / scales) * (top / 2)).clip(0, top)
        scales = np.minimum(scales, _as_scales(limit / np.maximum(zeros, top - zeros), up=False))
        steps = grouped / scales[..., None]
        errors = steps - _nearest(steps.copy(), zeros[..., None], code)
        cost = np.einsum("rgk,rgk->rg", errors, errors * importance) * np.square(scales / full)
        tried = [cost, scales, zeros]
        best = [np.where(cost < best[0], *pair) for pair in zip(tried, best, strict=False)] or tried
    return best[1], best[2]


def _with_feedback(
    rows: Array, scales: Array, zeros: Array, code: Code, group: int, feedback: ErrorFeedback
) -> Array:
    levels = np.empty(rows.shape[::-1], np.float32)
    scales, zeros = np.ascontiguousarray(scales.T), np.ascontiguousarray(zeros.T)
    for columns, shares in feedback.blocks:
        # Each row holds its weights until it is rounded, and then its error.
        errors = np.ascontiguousarray(rows[:, columns].T)
        for first in range(0, len(columns), _COLUMNS_AT_ONCE):
            some = slice(first, first + _COLUMNS_AT_ONCE)
            aims = errors[some] + shares[some, :first] @ errors[:first]
            for at, (aim, column) in enumerate(zip(aims, columns[some], strict=True), first):
                scale, zero = scales[column // group], zeros[column // group]
                aim += shares[at, first:at] @ errors[first:at]
                levels[column] = level = _nearest(aim / scale, zero, code)
                errors[at] -= level * scale
    if (lost := np.isnan(levels).any(axis=0)).any():  # The errors of huge weights overflow.
        own = np.arange(rows.shape[1]) // group
        steps = rows[lost].T / scales[own][:, lost]
        levels[:, lost] = _nearest(steps, zeros[own][:, lost], code)
    return levels.T
