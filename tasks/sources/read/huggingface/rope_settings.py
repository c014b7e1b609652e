"""RoPE settings that a config states, and that transformers would silently drop.

A config may state them in `rope_parameters`, or in the older keys that model cards still advise.
Where it has both, transformers keeps one, and so would the bundle and its reference alike.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from hloflow.spec.errors import InputError

_CURRENT, _OLDER = "rope_parameters", "rope_scaling"
_SINGLE = {
    "rope_theta": "rope_theta",
    "rope_local_base_freq": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
}
"""Older keys that hold one setting, and its name in `rope_parameters`."""

_TYPE = "rope_type"
_SAME_TYPE = {"mrope": "default", "su": "longrope"}


def require_all_used(fields: Mapping[str, Any], config: Any, url: str, path: str = "") -> None:
    """`config` is what transformers made of `fields`. `path` leads to both, if they are nested."""
    for name in type(config).sub_configs:
        if isinstance(fields.get(name), dict) and getattr(config, name, None) is not None:
            require_all_used(fields[name], getattr(config, name), url, f"{path}{name}.")
    own = hasattr(type(config), _CURRENT)
    text = config if own else getattr(config, "text_config", None) or config
    used = list(_settings(getattr(text, _CURRENT, None)))
    inner = "text_config." if text is not config and "text_config" in fields else ""
    for key, name, value in _stated(fields) if used else ():
        kept = [each for setting, each in used if setting == name]
        if value in kept or (key in _SINGLE and not kept):
            continue
        # transformers renames some models' types, so only a type that was replaced is lost.
        if name == _TYPE and (value == "default" or not (inner or _has_both(fields))):
            continue
        other = _OLDER if key == _CURRENT and fields.get(_OLDER) else _CURRENT
        where = key if key in _SINGLE else f"{key}.{name}"
        cause = f"because of its {path}{inner}{other} " if inner or fields.get(other) else ""
        raise InputError(
            f"{url} sets {path}{where} to {json.dumps(value):.60}, and {cause}"
            f"transformers would use {json.dumps(kept[0]) if kept else 'none':.60}",
            f"Put all the RoPE settings in {path}{inner}{_CURRENT}, and delete "
            f"{path}{_OLDER if key == _CURRENT else key}.",
        )


def _has_both(fields: Mapping[str, Any]) -> bool:
    return bool(fields.get(_CURRENT) and fields.get(_OLDER))


def _stated(fields: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each setting's key in the config, its name and its value."""
    for key in (_CURRENT, _OLDER):
        yield from ((key, name, value) for name, value in _settings(fields.get(key)))
    for key, name in _SINGLE.items():
        if isinstance(fields.get(key), int | float):
            yield key, name, fields[key]


def _settings(block: object) -> Iterator[tuple[str, Any]]:
    """Those of a block, or of the blocks in it if there is one for each type of layer."""
    for name, value in block.items() if isinstance(block, dict) else ():
        if isinstance(value, dict):
            yield from _settings(value)
        elif name in (_TYPE, "type"):
            yield _TYPE, _SAME_TYPE.get(str(value), value)
        elif value is not None:
            yield name, list(value) if isinstance(value, tuple) else value
