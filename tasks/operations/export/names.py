"""Names for formats that allow fewer than a bundle does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from hloflow.ir.read.names import UniqueNames
from hloflow.spec.errors import some


def renamed(wanted: Iterable[tuple[str, str]], allowed: Callable[[str], str]) -> dict[str, str]:
    """By `KIND/NAME`, a distinct allowed name for each (kind, name) that can't keep its own."""
    pairs = list(wanted)
    keepers = {name: kind for kind, name in reversed(pairs) if allowed(name) == name}
    unique = UniqueNames(keepers)
    changed = ((kind, name) for kind, name in pairs if keepers.get(name) != kind)
    return {f"{kind}/{name}": unique.claim(allowed(name)) for kind, name in changed}


def renaming_notes(names: Mapping[str, str], title: str) -> list[str]:
    changes = some(f"{old.partition('/')[2]} is {new}" for old, new in names.items())
    return [f"{title} doesn't allow some names, so {changes}."] if names else []
