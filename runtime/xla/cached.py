"""Programs that only checks run, on the CPU, compiled once for all the checkpoints of a model."""

from contextlib import suppress

from hloflow.ir import effects
from hloflow.runtime.compile_cache import CacheEntry
from hloflow.runtime.targets.target import CPU
from hloflow.runtime.xla.compiler import XlaError, load_executable, load_on_cpu, serialised
from hloflow.runtime.xla.devices import devices_of
from hloflow.runtime.xla.loaded import Loaded
from hloflow.spec.sizes import MIB
from hloflow.storage.cache import Cache, default_root

_MOST_BYTES = 4 * MIB
"""A larger module holds weights, so the next checkpoint has no use for it."""


def load_cached(module: bytes, *, exact_rounding: bool = False, stock: bool = True) -> Loaded:
    """`load_on_cpu`, by way of the cache."""
    how = {"exact_rounding": exact_rounding, "stock": stock}
    if len(module) > _MOST_BYTES or effects.may_have_effects(module):
        return load_on_cpu(module, **how)
    entry = CacheEntry.of(Cache(default_root()), module, CPU, "full", how)
    if cached := entry.get():
        with suppress(XlaError):
            return load_executable(cached.raw, CPU, devices_of(CPU)[:1])
    loaded = load_on_cpu(module, **how)
    if len(loaded.devices) == 1:
        with suppress(XlaError):  # What XLA can't serialise still runs.
            entry.put(serialised(loaded.executable))
    return loaded
