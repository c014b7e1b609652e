"""Which weights go in which shard."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from hloflow.storage.tensors.lazy import LazyTensor

_HEADER_PAGE = 4096
_ENTRY_BYTES = 100
_MOST_TENSORS = 50_000
"""Keeps a safetensors header far below the 100 MB that readers accept."""


def pack(
    weights: Mapping[str, LazyTensor], max_bytes: int, stacks: Iterable[Sequence[str]] = ()
) -> list[dict[str, LazyTensor]]:
    """Groups in order, each within `max_bytes` with its header, unless one tensor is larger.

    The weights of each of the `stacks` count as one tensor. The groups depend on nothing else, so
    that the files are the same on any cluster.
    """
    groups: list[dict[str, LazyTensor]] = []
    size, together = 0, {name: names for names in stacks for name in names}
    for first in dict.fromkeys(together.get(name, [name])[0] for name in weights):
        own = {name: weights[name] for name in together.get(first, [first])}
        more = sum(t.nbytes + _ENTRY_BYTES + 6 * len(n) + 21 * len(t.shape) for n, t in own.items())
        if not groups or size + more > max_bytes or len(groups[-1]) + len(own) > _MOST_TENSORS:
            groups.append({})
            size = _HEADER_PAGE + _ENTRY_BYTES
        groups[-1] |= own
        size += more
    return groups
