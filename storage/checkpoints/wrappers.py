"""The names that `torch.compile`, DDP, FSDP and activation checkpointing add to a model's keys."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeVar

from hloflow.spec.errors import InputError

T = TypeVar("T")

WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
"""These may stand anywhere in a key."""

_DDP = "module"
"""A model may have a part of that name, so it counts only where every key starts with it."""


def plain_names(keys: Collection[str]) -> dict[str, str]:
    """For each key, the name that the model itself has for it."""
    paths = {key: [p for p in key.split(".") if p not in WRAPPERS] for key in keys}
    while paths and all(len(path) > 1 and path[0] == _DDP for path in paths.values()):
        paths = {key: path[1:] for key, path in paths.items()}
    return {key: ".".join(path) for key, path in paths.items()}


def unwrapped(tensors: Mapping[str, T], url: str) -> dict[str, T]:
    keys: dict[str, str] = {}
    for key, name in plain_names(tensors).items():
        if keys.setdefault(name, key) != key:
            raise InputError(
                f"{url} has both {keys[name]} and {key}, and either could be {name}",
                "Save the checkpoint again with only one of them.",
            )
    return {name: tensors[key] for name, key in keys.items()}


def wrapper_notes(keys: Collection[str]) -> list[str]:
    changed = ((key, name) for key, name in plain_names(keys).items() if key != name)
    pair = next(changed, None)
    return [f"Wrappers' prefixes are seen through: {pair[0]} is read as {pair[1]}."] if pair else []
