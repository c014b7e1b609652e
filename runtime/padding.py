"""Sequences shorter than the compiled length: padded on the way in, and trimmed on the way out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from hloflow.runtime.arguments import as_array
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError
from hloflow.spec.generation import IDS
from hloflow.spec.wiring import StagedFunction

Trims = dict[str, dict[int, int]]
"""By output and axis, the size to keep."""


def pad(function: StagedFunction, given: Mapping[str, Any]) -> tuple[dict[str, Any], Trims]:
    """What has a wrong shape in another way is left as it is, for `bind` to explain."""
    specs, padded = {spec.name: spec for spec in function.inputs}, dict(given)
    trims: Trims = {}
    if not function.lengths:
        _refuse_short(function, given)
    for length in function.lengths:
        arrays = {name: as_array(name, given[name]) for name in length.inputs if name in given}
        if not arrays or any(
            a.shape[:-1] != specs[name].shape[:-1] or a.dtype.kind not in "biuf"
            for name, a in arrays.items()
        ):
            continue
        leader, *others = arrays
        size, full = int(arrays[leader].shape[-1]), specs[leader].shape[-1] or 0
        if size > full:
            raise too_long(f"{leader} has {size} tokens", size, full)
        if odd := [name for name in others if arrays[name].shape[-1] != size]:
            raise InputError(
                f"{odd[0]} has {arrays[odd[0]].shape[-1]} positions, and {leader} has {size}",
                "Give them the same length.",
            )
        if not size:
            raise InputError(f"{leader} has no tokens", "Give at least one.")
        if size == full:
            continue
        for name, value in length.inputs.items():
            if name not in arrays and specs[name].fill is not None:
                arrays[name] = np.full(arrays[leader].shape, specs[name].fill)
            if name in arrays:
                tail = np.full((*arrays[name].shape[:-1], full - size), value)
                padded[name] = np.concatenate([arrays[name], tail], axis=-1)
        for name, axes in length.outputs.items():
            trims.setdefault(name, {}).update(dict.fromkeys(axes, size))
    return padded, trims


def _refuse_short(function: StagedFunction, given: Mapping[str, Any]) -> None:
    """A text model with no `lengths` is one for which padding wasn't shown to hold."""
    specs = {spec.name: spec for spec in function.inputs}
    if (
        not function.carried
        and IDS in given
        and IDS in specs
        and any(spec.mask for spec in function.inputs)
    ):
        shape, full = as_array(IDS, given[IDS]).shape, specs[IDS].shape
        if len(shape) == len(full) and shape[:-1] == full[:-1] and shape[-1] < (full[-1] or 0):
            raise InputError(
                f"{IDS} has {shape[-1]} tokens and must have {full[-1]}: padding it on the right "
                "could change this model's answer",
                f"Pad it as the model's tokenizer does, or convert with --seq-len {shape[-1]}.",
            )


def trim(outputs: Arrays, trims: Trims) -> Arrays:
    return outputs | {
        name: np.ascontiguousarray(
            outputs[name][tuple(slice(sizes.get(axis)) for axis in range(outputs[name].ndim))]
        )
        for name, sizes in trims.items()
    }


def too_long(what: str, needed: int, full: int, otherwise: str = "shorten it") -> InputError:
    return InputError(
        f"{what}, and the bundle was compiled for {full} (--seq-len)",
        f"Convert the source again with --seq-len {needed} or more, or {otherwise}.",
    )
