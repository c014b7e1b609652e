"""A mapping to offer for arguments without meaningful names, such as the items of a list.

None is ever used unless the user passes it back with `--mapping`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hloflow.spec.signature import TensorSpec, path_of
from hloflow.storage.checkpoints.hdf5 import Hdf5Tensor
from hloflow.storage.checkpoints.npz import NpzTensor
from hloflow.storage.tensors.lazy import LazyTensor

Scopes = Mapping[str, Sequence[tuple[str, ...]]]
"""By argument, the named scopes of the ops that use it."""

_NUMBER = re.compile(r"\d+")


class Proposal(NamedTuple):
    keys: dict[str, str]
    evidence: str


def propose(
    specs: Sequence[TensorSpec], tensors: Mapping[str, LazyTensor], scopes: Scopes
) -> Proposal | None:
    """It gives each of the `tensors` an argument of just its shape and type."""
    specs = [spec for spec in specs if _NUMBER.search(spec.name)]
    keys = _by_scope(specs, tensors, scopes)
    if sorted(keys.values()) == sorted(tensors):
        return Proposal(keys, "each is used in the layer that its weight is named after")
    order = _own_order(tensors)
    kinds = [(tensors[key].dtype, tensors[key].shape) for key in order]
    taken = [(spec.dtype, spec.shape) for spec in specs]
    starts = [n for n in range(len(specs)) if taken[n : n + len(order)] == kinds]
    if len(order) < 2 or len(starts) != 1:
        return None
    in_order = {spec.name: key for spec, key in zip(specs[starts[0] :], order, strict=False)}
    if not keys.items() <= in_order.items():
        return None
    return Proposal(in_order, "every shape and type agrees in the checkpoint's own order")


def _own_order(tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Nothing for a format that only sorts by name, unless the names just count."""
    if len({_NUMBER.sub("", key) for key in tensors}) == 1:
        return sorted(tensors, key=lambda key: [int(each) for each in _NUMBER.findall(key)])
    keeps_order = all(isinstance(each, NpzTensor | Hdf5Tensor) for each in tensors.values())
    by_type = defaultdict(list)
    for key, tensor in tensors.items():
        by_type[tensor.dtype].append(key)
    is_sorted = all(own == sorted(own) for own in by_type.values())
    return list(tensors) if keeps_order or not is_sorted else []


def _by_scope(
    specs: Sequence[TensorSpec], tensors: Mapping[str, LazyTensor], scopes: Scopes
) -> dict[str, str]:
    """Keras runs each layer in a scope of its name, and saves its weights under that name."""
    held: dict[object, list[str]] = defaultdict(list)
    for key, tensor in tensors.items():
        layer = tensor.scope if isinstance(tensor, Hdf5Tensor) else path_of(key)[:-1]
        held[layer, tensor.dtype, tensor.shape].append(key)
        if isinstance(tensor, Hdf5Tensor):  # A backbone's embedding is also called from outside it.
            held[layer[1:], tensor.dtype, tensor.shape].append(key)
    takers: dict[object, list[str]] = defaultdict(list)
    for spec in specs:
        runs = {
            scope[start:stop]
            for scope in scopes.get(spec.name, ())
            for stop in range(len(scope) + 1)
            for start in range(stop)
            if (scope[start:stop], spec.dtype, spec.shape) in held
        }
        if len(longest := [run for run in runs if len(run) == max(map(len, runs))]) == 1:
            takers[longest[0], spec.dtype, spec.shape].append(spec.name)
    found: dict[str, str] = {}
    for kind, names in takers.items():
        # A layer's like weights, such as a scale and a bias, are told apart only by their order.
        keys = held[kind] if len(names) == 1 else _own_order({k: tensors[k] for k in held[kind]})
        found |= dict(zip(names, keys, strict=True)) if len(keys) == len(names) else {}
    return found
