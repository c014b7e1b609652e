"""Which weights go in which shard."""

from __future__ import annotations

from collections.abc import Mapping

from hloflow.storage.tensors.lazy import LazyTensor

_HEADER_PAGE = 4096
_ENTRY_BYTES = 100
_MOST_TENSORS = 50_000
"""Keeps a safetensors header far below the 100 MB that readers accept."""


def pack(weights: Mapping[str, LazyTensor], max_bytes: int) -> list[dict[str, LazyTensor]]:
    """Groups in order, each within `max_bytes` with its header, unless one tensor is larger.

    They depend on nothing but the weights, so that the files are the same on any cluster.
    """
    groups: list[dict[str, LazyTensor]] = []
    size = 0
    for name, tensor in weights.items():
        more = tensor.nbytes + _ENTRY_BYTES + 6 * len(name) + 21 * len(tensor.shape)
        if not groups or size + more > max_bytes or len(groups[-1]) == _MOST_TENSORS:
            groups.append({})
            size = _HEADER_PAGE + _ENTRY_BYTES
        groups[-1][name] = tensor
        size += more
    return groups
