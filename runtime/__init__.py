"""Loading and running bundles with XLA. This layer needs no Prefect, Dask or framework."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hloflow.runtime.effects import Callbacks
    from hloflow.runtime.runner import LoadedBundle

__all__ = ["load"]


def load(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    executables: bool = True,
    callbacks: Callbacks | None = None,
    key: str | os.PathLike[str] | None = None,
) -> LoadedBundle:
    """Open a bundle to call it: `load(path)(input_ids=ids)` is a dict of arrays, by name.

    `target` picks the device; by default it is an accelerator that is present and that the
    bundle was compiled for, and otherwise the CPU. Executables are machine code: for a bundle
    that you don't trust, pass `executables=False` to compile from its portable programs.
    `callbacks` are the host's functions for the bundle's side effects, by name or channel.
    With `key`, a public key's file, every file is first checked against that key's signature.
    """
    from hloflow.runtime.effects import Bound
    from hloflow.runtime.runner import LoadedBundle
    from hloflow.storage.bundle.reader import Bundle

    host = Bound(callbacks)
    bundle = Bundle.open(path) if key is None else Bundle.open_signed(path, key)
    return LoadedBundle(bundle.for_serving(), target=target, executables=executables, host=host)
