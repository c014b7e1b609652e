"""Following a name: its new bundle takes over only once it is checked, loaded and warm."""

from __future__ import annotations

import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable

from hloflow.runtime.endpoint.served import Served, log_bug
from hloflow.runtime.runner import LoadedBundle
from hloflow.spec.errors import DoesNotFitError, HloflowError, InputError, first_line
from hloflow.spec.manifest import MANIFEST
from hloflow.storage.bundle import ledger
from hloflow.storage.bundle.reader import Bundle, is_bundle
from hloflow.storage.fs import files

logger = logging.getLogger("hloflow")

POLL_SECONDS = 1.0
_RETRY_SECONDS = 15, 600
"""A bundle that was refused is tried again after the first, and then ever less often."""


class Following:
    def __init__(
        self,
        path: str,
        key: str | None = None,
        target: str | None = None,
        executables: bool = True,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.path, self._key, self._say = files.absolute(path), key, say
        self._target, self._executables = target, executables
        self._version = self._look()
        self.served = self._load(None)
        """Each request reads this once, and stays with that bundle."""
        self.problem: str | None = None
        """Why the bundle that the name now points to isn't served."""
        self._refused: tuple[object, float, float] = None, 0, 0
        """Its version, when to try it again, and the last wait."""
        self._earlier = weakref.WeakKeyDictionary[LoadedBundle, weakref.ref[Served]]()

    def _look(self) -> object:
        """It changes when the name moves, or when the bundle there is replaced."""
        root = self.path if is_bundle(self.path) else ledger.resolve(self.path)
        return files.stat(files.join(root, MANIFEST))

    def _load(self, old: Served | None) -> Served:
        opened = Bundle.open_signed(self.path, self._key) if self._key else Bundle.open(self.path)
        loaded = LoadedBundle(
            opened.for_serving(), target=self._target, executables=self._executables
        )
        if not loaded.resident:
            raise DoesNotFitError(
                f"the weights of {opened.root} don't fit in memory"
                + (f" beside those of {old.name}" if old else ""),
                "Restart the endpoint to serve it alone." if old else "Try --quantize int8.",
            )
        served = Served(loaded)
        if old and (lost := sorted(old.routes - served.routes)):
            raise InputError(
                f"{opened.root} can't answer /v1/{lost[0]}, as {old.name} does",
                "Restart the endpoint to serve it.",
            )
        served.warm()
        return served

    def follow(self, stop: threading.Event) -> None:
        while not stop.wait(POLL_SECONDS):
            self.poll()

    def poll(self) -> None:
        # A loaded bundle refers to itself, so only the collector, which pauses requests, frees it.
        if not all(map(_is_busy, self._earlier.values())):
            gc.collect()
        version: object = "unread"
        try:
            version = self._look()
            if version == self._version:
                self.problem = None
            elif version != self._refused[0] or time.monotonic() >= self._refused[1]:
                new, old = self._load(self.served), self.served
                self._earlier[old.loaded] = weakref.ref(old)
                # If the name has moved again meanwhile, either bundle may have been opened.
                self._version = version if version == self._look() else "unsure"
                self.served, self.problem, self._refused = new, None, (None, 0, 0)
                self._say(f"Now serving {new.name}, after {old.name}")
            return
        except HloflowError as error:
            problem, said = first_line(error), str(error)
        except Exception as error:  # Such as a device that is full.
            log_bug(error)
            problem = said = f"it failed to load ({type(error).__name__}: {first_line(error)})"
        if problem != self.problem:
            logger.warning("still serving %s, since %s", self.served.name, said)
        last = self._refused[2] if version == self._refused[0] else 0
        wait = min(max(2 * last, _RETRY_SECONDS[0]), _RETRY_SECONDS[1])
        self.problem, self._refused = problem, (version, time.monotonic() + wait, wait)
        gc.collect()


def _is_busy(earlier: weakref.ref[Served]) -> bool:
    served = earlier()
    return served is not None and served.engine.is_busy
