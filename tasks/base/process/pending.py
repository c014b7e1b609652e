"""The result of a step that has been started."""

from collections.abc import Callable
from typing import Generic, TypeVar

R = TypeVar("R")


class Pending(Generic[R]):
    """Whoever started it calls `settle`, from within some `wait`, so no thread is involved."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait
        self._value: list[R] = []
        self._then: list[Callable[[R], None]] = []

    @classmethod
    def of(cls, compute: Callable[[], R]) -> "Pending[R]":
        """One that is computed in this process, when it is first asked for."""
        pending: Pending[R] = cls(lambda: pending.settle(compute()))
        return pending

    def then(self, callback: Callable[[R], None]) -> None:
        """Have it called as soon as the result is in, even while another is being waited for."""
        self._then.append(callback)

    def settle(self, value: R) -> None:
        self._value.append(value)
        for callback in self._then:
            callback(value)

    def wait(self) -> None:
        """Until some step that is under way has ended, which may be another one."""
        self._wait()

    def result(self) -> R:
        while not self._value:
            self._wait()
        return self._value[0]
