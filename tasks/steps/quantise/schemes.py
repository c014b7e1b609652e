"""Which weights `--quantize` packs, and in which codes. It depends on no weight's values."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from hloflow.spec.errors import InputError, did_you_mean
from hloflow.spec.generation import IDS, LOGITS
from hloflow.spec.options import Options, is_named
from hloflow.spec.packing import VALUES, Code, Packing, Role
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.tensors.lazy import LazyTensor

if TYPE_CHECKING:
    from hloflow.ir.rewrite.weight_products import Use

SMALL_ELEMENTS = 1 << 29
"""A model with no more weights than this loses most by rounding, and is quick to calibrate."""

_CODES: dict[str, Code] = {"int8": "int8", "fp8": "float8_e4m3fn", "int4": "uint4"}
_GROUPS = {"int8": 32, "fp8": sys.maxsize, "int4": 32}
"""An fp8 code has an exponent of its own, so one scale serves a whole row, as engines expect."""
_WIDER_GROUPS = {"fp8": 128, "int4": 64}
"""For the weights that these schemes keep in int8."""
_NARROWEST = 4
"""A scale takes as much room as a few weights."""

_HEAD = "lm_head.weight"
"""What users call the output head, even where it is stored as the embedding that it is tied to."""

_ROUTER = re.compile(r"[._](gate|router)(\.layer)?\.weight$")
"""It is tiny, and a small error in it sends a token to another expert."""
_VALUES = re.compile(r"\.(v_proj|v_lin|value|v)\.weight$")
_DOWN = re.compile(
    r"\.(down_proj|fc2|w2|wo|lin2|mlp\.c_proj|dense_4h_to_h|\d+\.output\.dense)(\.weight)?$"
)


def is_small(weights: Mapping[str, LazyTensor]) -> bool:
    return sum(math.prod(tensor.shape) for tensor in weights.values()) <= SMALL_ELEMENTS


def choose(
    function: StagedFunction,
    weights: Mapping[str, LazyTensor],
    uses: Mapping[str, Use],
    options: Options,
    named: bool,
) -> dict[str, Packing]:
    """If `named`, the model is one of transformers', whose names tell what a weight is for."""
    assert options.quantize
    _require_matches(options.unquantized, [*weights, *[_HEAD] * named])
    stages = {a.name: n for n, stage in enumerate(function.stages) for a in stage.weights.values()}
    stacked = {a.name for s in function.stages for a in s.weights.values() if a.index is not None}
    vocabulary = _vocabulary(function, weights, uses) if named else None
    small, last, chosen = is_small(weights), len(function.stages) - 1, {}
    for name, use in uses.items():
        tensor = weights[name]
        lead = sorted({*use.batch, *([0] if name in stacked else [])})
        free = [axis for axis in range(len(tensor.shape)) if axis not in (*lead, *use.summed)]
        height, width = (math.prod(tensor.shape[a] for a in own) for own in (free, use.summed))
        of_tokens = height == vocabulary and (use.lookup or stages[name] == last)
        unfit = not free or width < _NARROWEST or 0 in tensor.shape or {*lead} & {*use.summed}
        spared = (use.lookup and not of_tokens) or (named and _ROUTER.search(name))
        names = (name, _HEAD) if of_tokens and not use.lookup else (name,)
        if unfit or spared or any(is_named(each, options.unquantized) for each in names):
            continue
        at_an_end = not 1 / 8 < stages[name] / max(last, 1) < 7 / 8
        sensitive = named and (
            _VALUES.search(name) or (_DOWN.search(name) and (small or at_an_end))
        )
        code, group = _CODES[options.quantize], _GROUPS[options.quantize]
        if code != "int8" and (of_tokens or (sensitive and code == "uint4")):
            code, group = "int8", _WIDER_GROUPS[options.quantize]
        parts: tuple[Role, ...] = (VALUES, "scales")
        chosen[name] = Packing(
            dtype=tensor.dtype,
            shape=tensor.shape,
            code=code,
            grid=(*(tensor.shape[axis] for axis in lead), height, width),
            order=(*lead, *free, *use.summed),
            block=(*[1] * len(lead), 1, min(options.group_size or _dividing(group, width), width)),
            parts=(*parts, "zeros") if code == "uint4" else parts,
        )
    if not chosen:
        raise InputError(
            "--quantize finds no weight to quantise: no matmul takes one that is left",
            "Narrow --unquantized."
            if options.unquantized
            else "If the weights are arguments, bind them with --checkpoint. Or leave it out.",
        )
    return chosen


def _dividing(group: int, width: int) -> int:
    """Rows of whole groups are decoded faster, which is worth a few more scales."""
    return next((size for size in (group, group // 2) if size >= 32 and not width % size), group)


def _vocabulary(
    function: StagedFunction, weights: Mapping[str, LazyTensor], uses: Mapping[str, Use]
) -> int | None:
    """Tables of positions and the like are shorter, and stay as they are."""
    sizes = [weights[name].shape[0] for name, use in uses.items() if use.lookup]
    sizes += (spec.shape[-1] or 0 for spec in function.outputs if spec.name == LOGITS)
    limits = {spec.limit for spec in function.inputs if spec.name.endswith(IDS)}
    return next((size for size in sizes if size in limits), max(sizes, default=None))


def _require_matches(patterns: list[str], weights: list[str]) -> None:
    for pattern in patterns:
        if not any(is_named(name, [pattern]) for name in weights):
            inside = any(is_named(name, [f"*{pattern}*"]) for name in weights)
            raise InputError(
                f"--unquantized {pattern} matches no weight",
                f"To match a part of a name, write '*{pattern}*'."
                if inside
                else did_you_mean(pattern, weights),
                "`hloflow inspect SOURCE --json` lists them.",
            )
