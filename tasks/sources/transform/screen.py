"""Trained weights are checked for NaN as they stream, so that a diverged checkpoint is reported."""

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
class FiniteChecked(Elementwise):
    """Another tensor, unchanged. Reading it raises if it holds NaN or an unexpected infinity."""

    name: str
    most: tuple[tuple[str, int], ...]
    """Integer types to read its elements as, and the largest of each that is allowed."""

    def chunks(self) -> Iterator[memoryview]:
        for chunk in self.source.chunks():
            # As integers, the largest of either sign takes one vectorised pass and no temporary.
            if any(np.frombuffer(chunk, kind).max(initial=0) > most for kind, most in self.most):
                raise self._refusal(chunk)
            yield chunk

    def _refusal(self, chunk: memoryview) -> InputError:
        what = "a group that it lacks" if self.dtype == "int32" else "NaN or infinity"
        fix = "It is damaged, or was quantised from a run that diverged."
        if self.dtype in dtypes.CASTABLE:
            with np.errstate(invalid="ignore"):
                nan = np.isnan(np.frombuffer(chunk, dtypes.named(self.dtype).numpy)).any()
            what = "NaN" if nan else "infinity"
            fix = "Its training diverged, or it is damaged. Convert an earlier checkpoint."
        return InputError(f"the weight {self.name} holds {what}", fix, weight=self.name)


def screened(tensor: LazyTensor, name: str, *, only_nan: bool = False) -> LazyTensor:
    """A packed weight stays as it is, since `screened_parts` has checked it."""
    if tensor.dtype not in dtypes.CASTABLE or isinstance(tensor, AbsentTensor | PackedTensor):
        return tensor
    kind = dtypes.named(tensor.dtype).numpy
    signed, unsigned = f"i{kind.itemsize}", f"u{kind.itemsize}"
    edges = np.array([np.inf, -np.inf], kind).view(unsigned)
    may_be_infinite = only_nan or _MAY_BE_INFINITE.search(name)
    positive, negative = (edges if may_be_infinite else edges - 1).tolist()
    most = (signed, positive), (unsigned, negative)
    return FiniteChecked(tensor.dtype, tensor.shape, tensor, name, most)


def screened_parts(tensor: PackedTensor, name: str) -> PackedTensor:
    parts = {path: screened(part, name) for path, part in tensor.parts.items()}
    exponents = "scales" in parts and parts["scales"].dtype == "uint8"
    inner = tensor.packing.scales
    bounds = {
        "values": _FINITE_CODES.get(tensor.packing.code),
        "scales.values": (("u1", 0x7E),) if inner and inner.code == "float8_e4m3fn" else None,
        "scales": (("u1", 254),) if exponents else None,
        "groups": (("u4", tensor.packing.scale_shape[-1] - 1),),
    }
    for path, part in parts.items():
        if (most := bounds.get(path)) and not isinstance(part, AbsentTensor):
            parts[path] = FiniteChecked(part.dtype, part.shape, part, name, most)
    return replace(tensor, parts=parts)
