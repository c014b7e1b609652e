"""Keeping a bundle that is being written from pushing its source out of the page cache."""

from __future__ import annotations

from collections.abc import Iterable

from hloflow.spec.sizes import MIB
from hloflow.storage.fs import files, local
from hloflow.tasks.base.process.memory import total_bytes

_ROOM_FOR_BOTH = 0.4
"""The largest share of memory that a model's weights may be for two copies to stay cached."""


_SURELY_FITS = 256 * MIB


def make_room(urls: Iterable[str], weight_bytes: int) -> None:
    """Evict a shard's files, unless there is room for both copies."""
    if weight_bytes > _SURELY_FITS and weight_bytes > _ROOM_FOR_BOTH * total_bytes():
        for url in urls:
            if not files.is_remote(url):
                local.evict(url)
