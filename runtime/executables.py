"""Where a program's executable comes from: the bundle, else the cache, else the compiler."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from contextlib import suppress

from hloflow.runtime import xla
from hloflow.runtime.compile_cache import CacheEntry
from hloflow.runtime.hosting import Hosting
from hloflow.runtime.targets.target import CPU
from hloflow.spec.errors import first_line
from hloflow.spec.manifest import Executable
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.cache import Cache, default_root

logger = logging.getLogger("hloflow")

Devices = tuple[xla.Device, ...]


class Executables:
    """One bundle's, for one target. The cache holds only what our own compiler made."""

    def __init__(self, bundle: Bundle, hosting: Hosting, *, use_stored: bool) -> None:
        self._bundle, self._use_stored = bundle, use_stored
        self._target, self._first_group = hosting.target, hosting.groups[0]
        self._products = bundle.manifest.job.products
        self._warned: set[str] = set()
        self.in_use: set[str] = set()
        """The paths of the stored executables in use. Other programs were compiled here."""
        self.foreign: dict[str, str] = {}
        """By path, why each stored executable that was built for other machines is passed over."""
        self.broken: dict[str, str] = {}
        """The same for each that should work here, and doesn't load or fails on its first call."""

    @property
    def paths(self) -> list[str]:
        """The bundle's files that `load` may read."""
        manifest, name = self._bundle.manifest, self._target.name
        stored = (e.path for e in manifest.executables if self._use_stored and e.target == name)
        return [*manifest.programs.values(), *stored]

    def load(self, key: str, devices: Devices) -> xla.Loaded:
        def compiled() -> xla.Loaded:
            return self.compiled(key, self._bundle.program(key), devices)

        stored = self._usable(key, devices) if self._use_stored else None
        if stored is None:
            return compiled()
        raw = self._bundle.read(stored.path)
        portable = self._bundle.program(key) if self._bundle.manifest.effects else None
        try:
            loaded = xla.load_executable(raw, self._target, devices, portable)
        except xla.XlaError as error:
            self._blame(stored, "XLA refused it", first_line(error))
            return compiled()
        self.in_use.add(stored.path)
        blame = functools.partial(self._blame, stored, "it failed on its first call")
        return self._on_trial(key, loaded, compiled, blame)

    def again(self, loaded: xla.Loaded) -> xla.Loaded:
        """Another instance of an executable that has no effects, or itself if there can be none."""
        with suppress(xla.XlaError):
            if loaded.raw:
                return xla.load_executable(loaded.raw, self._target, loaded.devices)
        return loaded

    def _usable(self, key: str, devices: Devices) -> Executable | None:
        manifest, target, wanted = self._bundle.manifest, self._target, (self._target.name, key)
        stored = next((e for e in manifest.executables if (e.target, e.program) == wanted), None)
        if stored is None:
            if all((e.target, e.program) != wanted for e in manifest.compiled_on_device):
                self._warn("the bundle has none")
            return None
        reason = target.mismatch(stored.build)
        if not reason and target != CPU and stored.build.products != self._products:
            reason = "it isn't known to compute f32 products as the bundle asks"
        if reason:
            self.foreign[stored.path] = reason
        elif target.tpu and len(devices) > 1 and devices != self._first_group:
            reason = "its collectives are routed for the first group's chips"
        if reason:
            self._warn(reason)
        return None if reason else stored

    def compiled(self, key: str, program: bytes, devices: Devices) -> xla.Loaded:
        """`program`, which is the bundle's `key` or a variant of it, by way of the cache."""
        target = self._target
        entry = CacheEntry.of(
            Cache(default_root()), program, target, self._products, self._described(devices)
        )

        def afresh() -> xla.Loaded:
            with xla.compile_errors(target, f"program {key[:12]}"):
                loaded = xla.compile_and_load(program, target, devices, self._products)
            with suppress(xla.XlaError):  # What XLA can't serialise still runs.
                built = xla.serialised(loaded.executable)
                loaded.raw = built.raw
                entry.put(built)
            return loaded

        # The machine code in the cache isn't signed.
        if not self._bundle.is_signed and (cached := entry.get()):
            with suppress(xla.XlaError):
                loaded = xla.load_executable(cached.raw, target, devices, program)
                return self._on_trial(key, loaded, afresh, lambda cause: None)
        return afresh()

    def _described(self, devices: Devices) -> tuple[object, ...]:
        """A conversion compiles for the first CPUs too. An accelerator's compiler tunes for it."""
        numbers = [device.id for device in devices]
        if self._target == CPU and numbers == list(range(len(devices))):
            return ()
        return numbers, devices[0].device_kind, devices[0].client.platform_version

    def _on_trial(
        self,
        key: str,
        loaded: xla.Loaded,
        replace: Callable[[], xla.Loaded],
        blame: Callable[[str], None],
    ) -> xla.Loaded:
        donated = {
            position
            for function in self._bundle.manifest.functions.values()
            for stage in function.stages
            if stage.program == key
            for position in function.updates(stage)
        }
        return xla.OnTrial(loaded, donated, replace, blame)

    def _blame(self, stored: Executable, what: str, cause: str) -> None:
        self.in_use.discard(stored.path)
        self.broken[stored.path] = reason = f"{what} ({cause})"
        self._warn(reason)

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            message = "can't use a stored %s executable: %s. Compiling the portable program."
            logger.warning(message, self._target.name, reason)
