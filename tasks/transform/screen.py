"""Trained weights are looked at as they stream, so that a diverged checkpoint is named as such."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.storage.tensors.lazy import AbsentTensor, Elementwise, LazyTensor
from hloflow.storage.tensors.packed import PackedTensor

_FINITE_CODES = {
    "float8_e4m3fn": (("i1", 0x7E), ("u1", 0xFE)),
    "float8_e5m2": (("i1", 0x7B), ("u1", 0xFB)),
}
_MAY_BE_INFINITE = re.compile(r"bias|mask|(?<![a-z])(min|max)(?![a-z])", re.IGNORECASE)
"""An infinite bias or mask rules a choice out, and an infinite bound is no bound."""


@dataclass(frozen=True)
class Screened(Elementwise):
    """Another tensor, unchanged, unless it holds NaN or an infinity that can't be meant."""

    name: str
    may_be_infinite: bool

    def chunks(self) -> Iterator[memoryview]:
        kind = dtypes.named(self.dtype).numpy
        signed, unsigned = (np.dtype(f"{sign}{kind.itemsize}") for sign in "iu")
        infinity, negative = (int(np.array(x, kind).view(unsigned)) for x in (np.inf, -np.inf))
        for chunk in self.source.chunks():
            # As integers, the largest of either sign takes one vectorised pass and no temporary.
            past = max(
                int(np.frombuffer(chunk, signed).max(initial=0)) - infinity,
                int(np.frombuffer(chunk, unsigned).max(initial=0)) - negative,
            )
            if past > 0 or (past == 0 and not self.may_be_infinite):
                raise InputError(
                    f"the weight {self.name} holds {'NaN' if past else 'infinity'}",
                    "Its training diverged, or it is damaged. Convert an earlier checkpoint.",
                    weight=self.name,
                )
            yield chunk


@dataclass(frozen=True)
class Bounded(Elementwise):
    """A packed weight's part, unchanged, unless it holds a number that has no meaning there."""

    name: str
    most: tuple[tuple[str, int], ...]
    """Integer types to read its elements as, and the largest of each that is allowed."""

    def chunks(self) -> Iterator[memoryview]:
        for chunk in self.source.chunks():
            if any(np.frombuffer(chunk, kind).max(initial=0) > most for kind, most in self.most):
                what = "a group that it lacks" if self.dtype == "int32" else "NaN or infinity"
                raise InputError(
                    f"the weight {self.name} holds {what}",
                    "It is damaged, or was quantised from a run that diverged.",
                    weight=self.name,
                )
            yield chunk


def screened_parts(tensor: PackedTensor, name: str) -> PackedTensor:
    parts = {path: screened(part, name) for path, part in tensor.parts.items()}
    exponents = "scales" in parts and parts["scales"].dtype == "uint8"
    bounds = {
        "values": _FINITE_CODES.get(tensor.packing.code),
        "scales": (("u1", 254),) if exponents else None,
        "groups": (("u4", tensor.packing.scale_shape[-1] - 1),),
    }
    for path, part in parts.items():
        if (most := bounds.get(path)) and not isinstance(part, Bounded | AbsentTensor):
            parts[path] = Bounded(part.dtype, part.shape, part, name, most)
    return replace(tensor, parts=parts)


def screened(tensor: LazyTensor, name: str, *, only_nan: bool = False) -> LazyTensor:
    if isinstance(tensor, PackedTensor):
        return screened_parts(tensor, name)
    if tensor.dtype not in dtypes.CASTABLE or isinstance(tensor, AbsentTensor | Screened):
        return tensor
    return Screened(
        tensor.dtype, tensor.shape, tensor, name, only_nan or bool(_MAY_BE_INFINITE.search(name))
    )
