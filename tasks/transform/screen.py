"""Trained weights are looked at as they stream, so that a diverged checkpoint is named as such."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.storage.tensors.lazy import AbsentTensor, Elementwise, LazyTensor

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


def screened(tensor: LazyTensor, name: str, *, only_nan: bool = False) -> LazyTensor:
    if tensor.dtype not in dtypes.CASTABLE or isinstance(tensor, AbsentTensor | Screened):
        return tensor
    return Screened(
        tensor.dtype, tensor.shape, tensor, name, only_nan or bool(_MAY_BE_INFINITE.search(name))
    )
