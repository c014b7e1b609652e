"""The host's side of a program's effects: users' callbacks, or stand-ins for validation."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError, some
from hloflow.spec.manifest import Manifest
from hloflow.spec.signature import Effect, TensorSpec

Callbacks = Mapping[Any, Callable[..., Any]]
"""By an effect's name, channel or target."""

Host = Callable[[Effect, Sequence[Array]], Sequence[Array]]
"""Answers an effect with arrays of just the types that it gives."""


def stand_in(effect: Effect, arguments: Sequence[Array]) -> list[Array]:
    """Values that depend on the effect's name alone, so that a source and a bundle get the same
    ones in whatever pieces they are run. Every floating-point type holds them exactly."""
    rng = np.random.default_rng(zlib.crc32(effect.name.encode()))
    made = []
    for spec in effect.gives:
        dtype = dtypes.named(spec.dtype)
        choices = (0.5, 1, 1.5, 2) if dtype.inexact else (0, 1)
        made.append(np.asarray(rng.choice(choices, spec.static_shape or ())).astype(dtype.numpy))
    return made


class Recorder:
    """Stand-ins that record their calls."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, Sequence[Array]]] = []

    def __call__(self, effect: Effect, arguments: Sequence[Array]) -> list[Array]:
        self.calls.append((effect.name, arguments))
        return stand_in(effect, arguments)


class Bound:
    """A user's callbacks, checked against the types that the program declares."""

    def __init__(self, callbacks: Callbacks | None) -> None:
        callbacks = {} if callbacks is None else callbacks
        if not isinstance(callbacks, Mapping) or not all(map(callable, callbacks.values())):
            raise InputError(
                "callbacks must map names or channels to functions",
                'Pass them like callbacks={1: print, "outfeed": results.append}.',
            )
        self._callbacks = {str(key): function for key, function in callbacks.items()}

    def _find(self, effect: Effect) -> Callable[..., Any] | None:
        keys = (str(key) for key in (effect.name, effect.channel, effect.target) if key is not None)
        return next((self._callbacks[key] for key in keys if key in self._callbacks), None)

    def require(self, effects: Iterable[Effect]) -> None:
        missing = {e.name: e for e in effects if e.host and self._find(e) is None}
        if missing:
            given = f" Those given are {some(self._callbacks)}." if self._callbacks else ""
            raise InputError(
                "the bundle calls back to its host, and has no callback for "
                + some(map(str, missing.values())),
                f"In Python, pass load(path, callbacks={{{next(iter(missing))!r}: function}})."
                + given,
            )

    def __call__(self, effect: Effect, arguments: Sequence[Array]) -> list[Array]:
        self.require([effect])
        function = self._find(effect)
        assert function is not None
        returned, count = function(*arguments), len(effect.gives)
        if not count:
            return []
        several = isinstance(returned, tuple) or (count > 1 and isinstance(returned, list))
        values = returned if several else [] if returned is None else [returned]
        if len(values) != count:
            raise _wrong(effect, f"{len(values)} values")
        return [_conform(effect, *pair) for pair in zip(effect.gives, values, strict=True)]


def require_served(manifest: Manifest, function: str, target: str, host: Host) -> None:
    """Before a function runs, so that no effect happens in a call that can't finish."""
    calls = [effect for effect in manifest.effects if effect.function == function and effect.host]
    if calls and (target != "cpu" or manifest.layout.tensor_parallel > 1):
        raise InputError(
            f"the bundle calls back to its host ({some(effect.name for effect in calls)}), which "
            "we serve only for stages that each run on one CPU device",
            "Run it with the target cpu, and convert it without --tensor-parallel.",
        )
    if isinstance(host, Bound):
        host.require(calls)


def _wrong(effect: Effect, what: str) -> InputError:
    return InputError(
        f"the callback for {effect} returned {what}",
        "Return an array for each result, of its shape and kind; several go in a tuple.",
    )


def _conform(effect: Effect, spec: TensorSpec, value: Any) -> Array:
    """XLA would take any bytes. Floats are rounded to the declared type; integers must fit it."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        raise _wrong(effect, "something that isn't an array") from None
    wanted, given = dtypes.named(spec.dtype), dtypes.BY_NAME.get(array.dtype.name)
    if (
        given
        and array.shape == spec.shape
        and (given.kind != "complex" or wanted.kind == "complex")
    ):
        with np.errstate(all="ignore"):
            typed: Array = np.array(array, wanted.numpy, order="C")
        if wanted.inexact or (typed == array).all():
            return typed
    raise _wrong(effect, dtypes.describe(array.dtype.name, array.shape))
