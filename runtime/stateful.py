"""Calls that pass their state to one another, on the device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from hloflow.runtime import arguments, padding, sizes, xla
from hloflow.runtime.generate import context
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.errors import InputError, did_you_mean, some
from hloflow.spec.generation import long_steps
from hloflow.spec.manifest import Manifest
from hloflow.spec.wiring import StagedFunction, choose_function


class Runner(Protocol):
    """What is needed of a loaded bundle."""

    manifest: Manifest

    def sizes(self, function: str) -> sizes.Sizes: ...

    def with_only(self, function: str) -> Runner: ...

    def run(self, inputs: Mapping[str, Any], function: str) -> Arrays: ...

    def run_stored(self, inputs: Arrays, function: str, *, ready: Mapping[str, Any]) -> Arrays: ...


class Stateful:
    """One run of calls, such as one text's. Several may share a loaded bundle."""

    def __init__(self, loaded: Runner) -> None:
        self._loaded = loaded
        self._held: dict[str, tuple[xla.Buffer, tuple[int, ...]]] = {}
        """Each with the shape that it has for the caller, since it may have spare rows."""

    @property
    def names(self) -> list[str]:
        """The state that it holds, by the names of the inputs that take it."""
        return list(self._held)

    def read(self, name: str) -> Array:
        """A copy of one piece of state."""
        if name not in self._held:
            raise InputError(
                f"there is no state {name}",
                did_you_mean(name, self._held) or f"It holds {some(self._held) or 'none yet'}.",
            )
        buffer, shape = self._held[name]
        return np.array(xla.to_host(buffer)[tuple(map(slice, shape))])

    def reset(self) -> None:
        self._held.clear()

    def run(self, inputs: Mapping[str, Any], function: str | None = None) -> Arrays:
        """As the bundle's `run`, but state stays on the device, and needn't be given.

        State that is given replaces what is held. What a function updates starts as zeros.
        """
        name = choose_function(self._loaded.manifest.functions, function)
        staged = self._loaded.manifest.functions[name]
        named = arguments.by_name(inputs, staged.inputs, "input", staged.ignored)
        given = {key: arguments.as_array(key, value) for key, value in named.items()}
        for key in staged.state_inputs & self._held.keys() if staged.text else ():
            self._lengthen(key, self._loaded.sizes(name))
        shapes = {key: self._held[key][1] for key in staged.state_inputs & self._held.keys()}
        shapes |= {key: array.shape for key, array in given.items()}
        name = self._loaded.sizes(name).holding(shapes)
        loaded = self._loaded.with_only(name)
        if long_steps(loaded.manifest.functions) and staged.role in ("forward", "prefill"):
            return self._keep(staged, loaded.run(given, name), {})
        if long_steps(loaded.manifest.functions) and staged.role == "decode":
            blanks = {key: np.broadcast_to(False, shape) for key, shape in shapes.items()}
            name = context.decode_for(loaded.manifest.functions, blanks)
        staged, ready = loaded.manifest.functions[name], dict[str, Any]()
        wanted, updated = staged.state_inputs - given.keys(), {*staged.state_outputs.values()}
        for spec in (spec for spec in staged.inputs if spec.name in wanted):
            if (key := spec.name) in self._held and self._held[key][0].shape == spec.shape:
                ready[key] = self._held[key][0]
            elif key in self._held:
                given[key] = self.read(key)
            elif key in updated:
                ready[key] = np.zeros(spec.static_shape or (), dtypes.named(spec.dtype).numpy)
        padded, trims = sizes.pad(staged, given, shapes)
        return self._keep(staged, loaded.run_stored(padded, name, ready=ready), trims)

    def _lengthen(self, key: str, every: sizes.Sizes) -> None:
        """Zeros follow what a `prefill` made, up to the shortest cache that `decode` takes."""
        shape, rows = self._held[key][1], every.rows.inputs.get(key, ()) if every.rows else ()
        specs = (s for each in every.functions.values() for s in each.inputs if s.name == key)
        taken = (
            tuple(shape[n] if n in rows else size or 0 for n, size in enumerate(spec.shape))
            for spec in specs
        )
        roomy = min(
            (own for own in taken if min(np.subtract(own, shape), default=0) >= 0), default=shape
        )
        if roomy != shape:
            more = [(0, size) for size in np.subtract(roomy, shape)]
            self._held[key] = np.pad(self.read(key), more), roomy

    def _keep(self, staged: StagedFunction, made: Arrays, trims: padding.Trims) -> Arrays:
        """Only spare rows may stay in a piece of state. Other padding must be zeros again."""
        zeroed = {n for each in staged.dimensions if each.allows == "padding" for n in each.outputs}
        for name, key in staged.state_outputs.items():
            value, kept = made.pop(name), trims.pop(name, {})
            shape = tuple(kept.get(axis, size) for axis, size in enumerate(value.shape))
            self._held[key] = value, shape
            if kept and name in zeroed:
                self._held[key] = self.read(key), shape
        return padding.trim(made, trims)
