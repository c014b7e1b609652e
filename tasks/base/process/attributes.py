"""A library's attributes, swapped for a while. This is only for where it offers no hook."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def swapped(owner: object, **attributes: object) -> Iterator[None]:
    """A name that `owner` lacks is an error, so a library that drops one can't go unnoticed."""
    with ExitStack() as undo:
        for name, value in attributes.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
