"""An executable on its devices, and arrays on their way to and from it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.errors import JaxRuntimeError

from hloflow.ir import jax_internals
from hloflow.runtime.effects import Host
from hloflow.runtime.xla.devices import Device
from hloflow.runtime.xla.relay import Relay
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import first_line

Buffer = Any
DeviceArray = jax_internals.ArrayImpl
"""The class of every buffer. `isinstance` with `jax.Array` takes far longer."""
Index = tuple[slice, ...]


class Loaded:
    """An executable, which itself reports how its arguments and results are split."""

    def __init__(
        self,
        executable: Any,
        devices: Sequence[Device],
        relay: Relay | None = None,
        raw: bytes | None = None,
    ) -> None:
        self.executable, self.devices, self._relay = executable, tuple(devices), relay
        self.raw = raw
        """Its serialised form, from which it can be loaded again."""
        self._sharded = len(devices) > 1
        if self._sharded:
            self._parameter = self._shardings(executable.get_parameter_shardings())
            self._made = self._shardings(executable.get_output_shardings())

    def _shardings(self, protos: Sequence[Any] | None) -> Callable[[int], Any]:
        listed = [jax_internals.sharding(self.devices, proto) for proto in protos or ()]
        whole = jax_internals.sharding(self.devices, None)
        return lambda position: listed[position] if listed else whole

    def answered_by(self, host: Host) -> Loaded:
        """Have `host` answer its effects from now on. Until then, stand-ins do."""
        if self._relay:
            self._relay.host = host
        return self

    def __call__(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        """Each argument must be as `place` leaves it."""
        execute = self.executable.execute_sharded
        if self._relay:
            results = self._relay.run(lambda: execute(list(arguments), with_tokens=True))
        else:
            results = execute(list(arguments))
        parts = results.disassemble_into_single_device_arrays()
        if not self._sharded:
            return [shards[0] for shards in parts]
        return [_joined(shards, self._made(position)) for position, shards in enumerate(parts)]

    def place(self, position: int, array: Array | Buffer) -> Buffer:
        """An argument on the devices, split as the executable takes it."""
        if not self._sharded:
            return to_device(array, self.devices[0])
        sharding = self._parameter(position)
        if isinstance(array, jax.Array):
            if array.sharding == sharding:
                return array
            if _client(array) is self.devices[0].client:
                with jax.enable_x64(True):
                    return jax.device_put(array, sharding)
        whole = np.asarray(array)
        return self.place_parts(position, whole.shape, lambda index: np.asarray(whole[index]))

    def place_parts(
        self, position: int, shape: tuple[int, ...], read: Callable[[Index], Array]
    ) -> Buffer:
        """An argument of which each device gets only the part that `read` gives for it."""
        sharding = self._parameter(position)
        holders: dict[tuple[tuple[int, int], ...], list[Device]] = {}
        for device, index in sharding.devices_indices_map(shape).items():
            box = tuple(span.indices(size)[:2] for span, size in zip(index, shape, strict=True))
            holders.setdefault(box, []).append(device)
        shards = {}
        for box, devices in holders.items():
            part = read(tuple(slice(*ends) for ends in box))
            shards.update({device: to_device(part, device) for device in devices})
        return _joined([shards[device] for device in self.devices], sharding)

    def on_host(self, arguments: Sequence[Array]) -> list[Array]:
        """Call it with NumPy arrays, for NumPy arrays."""
        return [to_host(out) for out in self([self.place(*a) for a in enumerate(arguments)])]


class OnTrial(Loaded):
    """An executable that has yet to run. If its first call fails, another takes over.

    `replace` gives the other. Once that has succeeded where this failed, `blame` is told why.
    The arguments at the positions `donated` are used up by a call, even by one that fails.
    """

    def __init__(
        self,
        loaded: Loaded,
        donated: Collection[int],
        replace: Callable[[], Loaded],
        blame: Callable[[str], None],
    ) -> None:
        self._become(loaded)
        self._donated, self._replace, self._blame = donated, replace, blame
        self._proven = False

    def _become(self, other: Loaded) -> None:
        super().__init__(other.executable, other.devices, other._relay, other.raw)

    def __call__(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        if self._proven:
            return super().__call__(arguments)
        spares = [_copy(a) if p in self._donated else a for p, a in enumerate(arguments)]
        try:
            results = super().__call__(arguments)
            wait_for(results)  # A device reports a failure only when the call has run.
        except (JaxRuntimeError, ValueError) as error:
            if self._relay and self._relay.was_called:  # Its effects mustn't happen twice.
                raise
            other = self._replace()
            if self._relay:
                other.answered_by(self._relay.host)
            results = other([other.place(*spare) for spare in enumerate(spares)])
            wait_for(results)
            self._become(other)
            self._blame(first_line(error)[:400])
        self._proven = True
        return results


def _copy(buffer: Buffer) -> Buffer:
    with jax.enable_x64(True):
        return jax.device_put(buffer, buffer.sharding, may_alias=False)


def _joined(shards: Sequence[Buffer], sharding: Any) -> Buffer:
    shape = shards[0].shape
    if counts := jax_internals.tile_counts(sharding):
        shape = tuple(size * count for size, count in zip(shape, counts, strict=False))
    with jax.enable_x64(True):
        return jax.make_array_from_single_device_arrays(shape, sharding, list(shards))


def _client(buffer: Buffer) -> Any:
    return next(iter(buffer.sharding.device_set)).client


def to_device(array: Array | Buffer, device: Device) -> Buffer:
    """On a CPU, an array that is aligned to 64 bytes is shared and not copied."""
    if isinstance(array, jax.Array):
        if array.sharding.device_set == {device}:
            return array
        if _client(array) is not device.client:
            array = to_host(array)
    with jax.enable_x64(True):  # Otherwise 64-bit types are silently narrowed.
        return jax.device_put(array, device)


def to_host(buffer: Buffer) -> Array:
    """A token comes back as an empty bool array, which is also how one goes in."""
    try:
        return np.asarray(buffer)
    except JaxRuntimeError as error:
        if "token-shape" not in str(error):
            raise
        return np.zeros(0, bool)


def wait_for(buffers: Sequence[Buffer]) -> None:
    jax.block_until_ready(buffers)
