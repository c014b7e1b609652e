"""The handlers that a CPU executable calls for its effects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.errors import JaxRuntimeError

from hloflow.ir.mlir import Module
from hloflow.ir.rewrite.host_calls import route_to_python
from hloflow.runtime.effects import Host, stand_in
from hloflow.spec.dtypes import Array
from hloflow.spec.signature import Effect


class Relay:
    """XLA segfaults on a missing handler, so each effect always has one, which asks `host`."""

    def __init__(self, effects: Sequence[Effect]) -> None:
        self.host: Host = stand_in
        self.handlers = [functools.partial(self._handle, effect) for effect in effects]
        self.was_called = False
        self._failure: BaseException | None = None

    def _handle(self, effect: Effect, token: Array, *views: Array) -> tuple[Array, ...]:
        self.was_called = True
        try:
            # The views are of XLA's buffers, which it reuses after the call.
            return (np.zeros(0, bool), *self.host(effect, [np.array(view) for view in views]))
        except BaseException as error:
            self._failure = self._failure or error
            raise

    def run(self, execute: Callable[[], Any]) -> Any:
        """Wait for an execution, so that the next one's effects follow its own.

        If a callback raised an exception, that is raised in place of XLA's error.
        """
        try:
            results = execute()
            results.consume_token().block_until_ready()
        except (JaxRuntimeError, ValueError):
            if self._failure is None:
                raise
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        return results


def relay_for(module: Module) -> Relay | None:
    """Route the module's host calls, if it has any, to the handlers of a new relay."""
    routed = route_to_python(module)
    return Relay(routed) if routed else None
