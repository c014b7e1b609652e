"""A bundle's weights on their devices, in the form that each executable takes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from hloflow.runtime import xla
from hloflow.runtime.executables import Devices
from hloflow.spec.dtypes import Array
from hloflow.spec.wiring import Operand, Stage
from hloflow.storage.bundle.weights import StoredWeights


@dataclass(frozen=True, slots=True)
class BoundStage:
    """A stage with its executable and its weights, so that a call only fills in the rest."""

    loaded: xla.Loaded
    arguments: list[xla.Buffer | None]
    others: list[tuple[int, str]]
    """The position and name of each argument that isn't a weight."""
    makes: list[str]


class PlacedWeights:
    """Each is read and checked when it is first needed, and kept if they are `resident`."""

    def __init__(self, stored: StoredWeights, resident: bool) -> None:
        self._stored, self._resident = stored, resident
        self._held: dict[tuple[Hashable, Devices], xla.Buffer] = {}
        self._unplaced: dict[tuple[Hashable, Devices], Array] = {}

    def keep(self, operand: Operand, devices: Devices) -> None:
        """Read a weight now, and place it when it is needed."""
        if (operand.key, devices) not in self._unplaced:
            self._unplaced[operand.key, devices] = self._stored.read(operand)

    def bind(self, stage: Stage, loaded: xla.Loaded) -> BoundStage:
        weights = stage.weights
        taken = list(enumerate(stage.arguments))
        arguments = [self.place(a, loaded, p) if p in weights else None for p, a in taken]
        others = [(position, a.name) for position, a in taken if position not in weights]
        return BoundStage(loaded, arguments, others, stage.makes)

    def place(self, operand: Operand, loaded: xla.Loaded, position: int) -> xla.Buffer:
        key = (operand.key, loaded.devices)
        if key in self._held:
            return loaded.place(position, self._held[key])
        tensor = self._stored[operand.names[0]]
        whole = operand.index is None and operand.count is None
        chunked = whole and tensor.record.split and tensor.record.chunks
        if chunked and key not in self._unplaced:
            # Each chunk has its own digest, and lies within one device's part.
            buffer = loaded.place_parts(position, tensor.shape, tensor.__getitem__)
        else:  # The whole tensor is checked on the host, and a device copies only its part.
            buffer = loaded.place(position, self._read(operand, loaded.devices))
        if self._resident:
            self._held[key] = buffer
        return buffer

    def _read(self, operand: Operand, devices: Devices) -> Array:
        kept = self._unplaced.pop((operand.key, devices), None)
        return self._stored.read(operand) if kept is None else kept
