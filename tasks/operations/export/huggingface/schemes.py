"""Which scheme of compressed-tensors holds each packed weight exactly, and loads everywhere.

The rules are those of the loaders of vLLM 0.36 and transformers 5.27. A weight that no such scheme
holds is written plain, which changes no value either.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Literal

import numpy as np

from hloflow.spec import dtypes
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.tasks.operations.export.huggingface.outline import EXPERT, Outline

_GROUPS = (128, 64, 32)
"""The sizes that vLLM's Marlin kernels take, beside a whole row."""
_BLOCK = (128, 128)
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
"""Modules that vLLM loads as one matrix, where they are side by side."""
_FIRST_OF = {name: names[0] for names in _FUSED for name in names}


class Plain(Enum):
    """Why a packed weight is written as its values."""

    TABLE = "engines take the table of tokens and the output head only so"
    MODULE = "compressed-tensors packs only the weights of linear layers"
    CODES = "vLLM or transformers has no scheme for their codes"
    GROUPS = "vLLM takes no groups of their size"
    SCALES = "engines would round their scales to the model's type"
    FP8_EXPERTS = "vLLM takes fp8 experts only if it may round the activations too"
    FUSED = "they are loaded together with a weight that is plain"


@dataclass(frozen=True)
class Scheme:
    code: Literal["int4", "int8", "fp8"]
    block: tuple[int, int] | None
    """The codes that share a scale. None for a whole row."""
    zero_points: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.code == "int4" else 8

    @property
    def format(self) -> str:
        return "float-quantized" if self.code == "fp8" else "pack-quantized"

    def settings(self) -> dict[str, Any]:
        strategy = "channel" if not self.block else "group" if self.block[0] == 1 else "block"
        return {
            "num_bits": self.bits,
            "type": "float" if self.code == "fp8" else "int",
            "symmetric": not self.zero_points,
            "strategy": strategy,
            "group_size": self.block[1] if self.block and strategy == "group" else None,
            "block_structure": list(_BLOCK) if strategy == "block" else None,
            "dynamic": False,
        }


def choose(
    weights: Mapping[str, LazyTensor], outline: Outline, *, ours: bool
) -> dict[str, Scheme | Plain]:
    """For each packed weight. The zero points of codes that are `ours` needn't be read."""
    chosen: dict[str, Scheme | Plain] = {}
    for names in _loaded_together(weights):
        own = {n: _alone(n, weights[n], outline, ours) for n in names}
        found = [each for each in own.values() if isinstance(each, Scheme)]
        shared: Scheme | Plain = Plain.FUSED
        if len(found) == len(names):
            widths = [weights[name].shape[1] for name in names]
            shared = _common(found, widths, experts=bool(EXPERT.fullmatch(names[0])))
        chosen |= {n: shared if isinstance(s, Scheme) else s for n, s in own.items() if s}
    schemes = {name: each for name, each in chosen.items() if isinstance(each, Scheme)}
    # Beside integer codes alone, transformers drops the plain matrices that it should join.
    if outline.converted - schemes.keys() and all(s.code != "fp8" for s in schemes.values()):
        chosen |= dict.fromkeys(schemes, Plain.FUSED)
    return chosen


def _loaded_together(weights: Mapping[str, LazyTensor]) -> Iterator[list[str]]:
    """transformers takes one scheme for the experts of all layers."""
    groups: dict[object, list[str]] = defaultdict(list)
    for name in weights:
        parent, _, leaf = name.removesuffix(".weight").rpartition(".")
        groups[bool(EXPERT.fullmatch(name)) or (parent, _FIRST_OF.get(leaf, leaf))].append(name)
    return iter(groups.values())


def _alone(name: str, tensor: LazyTensor, outline: Outline, ours: bool) -> Scheme | Plain | None:
    if not isinstance(tensor, PackedTensor):
        return None
    packing, module = tensor.packing, outline.linear.get(name)
    is_expert = name in outline.converted and EXPERT.fullmatch(name)
    if not (module or is_expert) or packing.order != (0, 1) or packing.grid != packing.shape:
        return Plain.TABLE if re.search(r"emb|wte|shared\.", name) else Plain.MODULE
    if module and module == outline.head:
        return Plain.TABLE
    scheme = _for_codes(tensor, ours)
    if scheme is None:
        return Plain.CODES
    (rows, columns), width = packing.block, packing.shape[1]
    if scheme.code == "fp8" and is_expert:
        return Plain.FP8_EXPERTS
    if scheme.code == "fp8" and columns < width:
        if (rows, columns) != _BLOCK or math.gcd(*packing.shape) % _BLOCK[0]:
            return Plain.GROUPS
        scheme = replace(scheme, block=_BLOCK)
    elif columns < width:
        if not (size := _group_in([columns, width])):
            return Plain.GROUPS
        scheme = replace(scheme, block=(1, size))
    return scheme if _scales_fit(tensor) else Plain.SCALES


def _for_codes(tensor: PackedTensor, ours: bool) -> Scheme | None:
    packing = tensor.packing
    if {*packing.parts} - {"values", "scales", "zeros"} or packing.scales:
        return None
    width, zeros = packing.shape[1], {packing.zero}
    if "zeros" in packing.parts:
        zeros = {0, 15} if ours else {*np.unique(tensor.parts["zeros"].read()).tolist()}
    if tensor.parts["values"].shape[1] * (2 if packing.code == "uint4" else 1) != width:
        return None
    if packing.code == "float8_e4m3fn":
        return Scheme("fp8", None) if zeros == {0} else None
    if packing.code == "uint4" and zeros <= {*range(16)} and not width % 8:
        return Scheme("int4", None, zero_points=zeros != {8})
    symmetric = zeros == {{"int8": 0, "uint8": 128}.get(packing.code)}
    return Scheme("int8", None) if symmetric and not width % 4 else None


def _group_in(sizes: Sequence[int]) -> int | None:
    return next((group for group in _GROUPS if not math.gcd(*sizes) % group), None)


def _scales_fit(tensor: PackedTensor) -> bool:
    if (stored := tensor.parts["scales"]).dtype == tensor.dtype or tensor.dtype == "float32":
        return True
    scales = replace(tensor, packing=tensor.packing.replace(parts=("values", "scales")))
    wide = scales.small_parts()["scales"] if stored.nbytes else np.zeros(0, np.float32)
    with np.errstate(over="ignore"):
        return bool((wide.astype(dtypes.named(tensor.dtype).numpy) == wide).all())


def _common(schemes: Sequence[Scheme], widths: Sequence[int], *, experts: bool) -> Scheme | Plain:
    """A 4-bit code less its zero point is an 8-bit code, and a group can be cut into smaller ones.

    Experts need groups in vLLM, and can have no zero points in transformers.
    """
    first = schemes[0]
    if any(each.code == "fp8" for each in schemes):
        return first if len({*schemes}) == 1 else Plain.CODES
    sizes = [each.block[1] for each in schemes if each.block]
    size = _group_in([*sizes, *widths])
    if (sizes or experts) and not size:
        return Plain.GROUPS
    block = (1, size) if size and (sizes or experts) else None
    alike = len({(each.code, each.zero_points) for each in schemes}) == 1
    if alike and not (experts and first.zero_points):
        return replace(first, block=block)
    return Scheme("int8", block)


def quantization_config(
    schemes: Mapping[str, Scheme], plain: Sequence[str], outline: Outline
) -> dict[str, Any]:
    """`plain` are the keys of the other matrices. Engines name a module as its key does, or as
    transformers does, so both names are given."""

    def names(key: str) -> list[str]:
        return [key.removesuffix(".weight"), outline.linear.get(key, key).removesuffix(".weight")]

    targets: dict[Scheme, list[str]] = {}
    for key, scheme in sorted(schemes.items(), key=lambda item: item[1].code != "fp8"):
        own = [r"re:.*\.experts\.\d+\.\w+$"] if EXPERT.fullmatch(key) else names(key)
        targets.setdefault(scheme, []).extend(own)
    ignored = [outline.head] if outline.head else []
    for key in plain:
        expert = EXPERT.fullmatch(key)
        ignored += [rf"re:{re.escape(expert['layer'])}\.\d+\.\w+$"] if expert else names(key)
    formats = {scheme.format for scheme in targets}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{number}": {
                "targets": list(dict.fromkeys(own)),
                "format": scheme.format,
                "weights": scheme.settings(),
                "input_activations": None,
                "output_activations": None,
            }
            for number, (scheme, own) in enumerate(targets.items())
        },
        "ignore": list(dict.fromkeys(ignored)),
        "kv_cache_scheme": None,
    }
