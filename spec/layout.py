"""How a bundle is spread over devices."""

from __future__ import annotations

from pydantic import Field, model_validator

from hloflow.spec.signature import Record

MOST_DEVICES = 1024


class Layout(Record):
    """The devices form equal groups. A stage runs on one group, split over its devices."""

    devices: int = Field(default=1, ge=1, le=MOST_DEVICES)
    tensor_parallel: int = Field(default=1, ge=1)
    """The devices in a group: group `g` has those from `g * tensor_parallel` on."""
    placement: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """For each function, the group of each stage. Empty where there is one group."""

    @model_validator(mode="after")
    def _consistent(self) -> Layout:
        placed = {group for groups in self.placement.values() for group in groups}
        if self.devices % self.tensor_parallel or not placed <= set(range(self.groups)):
            raise ValueError("the layout's groups don't match its devices")
        return self

    @property
    def groups(self) -> int:
        return self.devices // self.tensor_parallel

    def group_of(self, function: str, stage: int) -> int:
        return self.placement[function][stage] if function in self.placement else 0

    @property
    def flags(self) -> str:
        """The options that ask for it."""
        split = f" --tensor-parallel {self.tensor_parallel}" if self.tensor_parallel > 1 else ""
        return f"--devices {self.devices}{split}"
