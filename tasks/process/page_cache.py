"""Keeping a source and its bundle from pushing each other out of the page cache.

Each is read several times over, the source by the reference and then the bundle by validation.
"""

from __future__ import annotations

from collections.abc import Iterable

from hloflow.spec.sizes import MIB
from hloflow.storage.fs import files, local
from hloflow.tasks.process.memory import total_bytes

_ROOM_FOR_BOTH = 0.4
"""The largest share of memory that a model's weights may be for two copies to stay cached."""


_SURELY_FITS = 256 * MIB


def make_room(urls: Iterable[str], weight_bytes: int) -> None:
    """Evict the files of the copy that isn't read next, unless there is room for both."""
    if weight_bytes > _SURELY_FITS and weight_bytes > _ROOM_FOR_BOTH * total_bytes():
        for url in urls:
            if files.scheme(url) == "hf":
                from hloflow.storage.fs import hub_backend

                url = hub_backend.cached_path(url) or url
            if not files.is_remote(url):
                local.evict(url)
