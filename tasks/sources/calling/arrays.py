"""Between PyTorch's tensors and NumPy's arrays, for the types that only ml_dtypes has too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.tasks.base.process import vector_math

Tensor = Any
Module = Any
HALVES = (torch.bfloat16, torch.float16)

vector_math.settle()  # Every reader and reference that runs PyTorch imports this module first.


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_numpy(tensor: Tensor) -> Array:
    """Shares the tensor's memory where that is contiguous."""
    flat = tensor.detach().resolve_conj().contiguous().reshape(-1)
    raw: Array = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
    return raw.view(dtypes.named(dtype_name(tensor)).numpy).reshape(tuple(tensor.shape))


def to_torch(array: Array) -> Tensor:
    """A copy."""
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
    np.copyto(to_numpy(tensor), array)
    return tensor


def names_of_each(state: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """For each name, all the names of that tensor."""
    tied: dict[int, list[str]] = {}
    for name, tensor in state.items():
        tied.setdefault(id(tensor), []).append(name)
    return {name: names for names in tied.values() for name in names}
