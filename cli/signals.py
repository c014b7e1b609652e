"""Ctrl-C, SIGTERM and a closed terminal all unwind the command, so that it cleans up."""

from __future__ import annotations

import os
import signal
from contextlib import suppress

_USUAL = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
}


class Signals:
    """Records signals from the start. Inside a `with` block, they raise `KeyboardInterrupt`."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._raising = False
        # Keep a handler that our caller set: `nohup`, for one, has SIGHUP ignored.
        found = {number: signal.getsignal(number) for number in _USUAL}
        self._ours = {number: was for number, was in found.items() if was == _USUAL[number]}
        try:
            for number in self._ours:
                signal.signal(number, self._receive)
        except ValueError:  # This isn't the main thread.
            self._ours = {}
        # In a flow, Prefect's handler takes SIGTERM from ours. Python notes each signal here too.
        self._noted, self._noting = os.pipe()
        for end in (self._noted, self._noting):
            os.set_blocking(end, False)
        if self._ours:
            self._earlier = signal.set_wakeup_fd(self._noting, warn_on_full_buffer=False)

    @property
    def first(self) -> int:
        return self._received[0] if self._received else signal.SIGINT

    def restore(self) -> None:
        for number, was in self._ours.items():
            signal.signal(number, was)
        if self._ours:
            signal.set_wakeup_fd(self._earlier)
        os.close(self._noted)
        os.close(self._noting)

    def _receive(self, number: int, frame: object) -> None:
        self._received.append(number)
        # `timeout` sends SIGTERM twice, and the second mustn't cut the cleaning up short.
        if self._raising and (number == signal.SIGINT or len(self._received) == 1):
            raise KeyboardInterrupt

    def __enter__(self) -> None:
        if self._received:
            raise KeyboardInterrupt
        self._raising = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._raising = False
        with suppress(BlockingIOError):
            self._received += (n for n in os.read(self._noted, 1 << 16) if n in self._ours)
        # A library may turn an interrupt that lands inside it into an error of its own.
        if self._received and error:
            raise KeyboardInterrupt from None
