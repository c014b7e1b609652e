"""Generations of TPU, and how libtpu names a slice of each."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tpu:
    generation: str
    host_chips: tuple[int, int, int]
    """The most chips on one host, as a grid."""
    dimensions: int = 3
    """Of the grid that chips are wired in."""
    devices_per_chip: int = 1
    megacore: bool = False
    """Whether a chip's two cores act as one device."""

    def topology(self, devices: int) -> tuple[str, dict[str, object]]:
        """The smallest slice with that many devices: its name, and libtpu's settings for it."""
        grid, chips = [1, 1, 1], 1
        # There is no slice of two chips.
        while chips * self.devices_per_chip < devices or chips == 2:
            axis = min(reversed(range(self.dimensions if chips > 2 else 2)), key=grid.__getitem__)
            grid[axis] *= 2
            chips *= 2
        one_host = all(size <= most for size, most in zip(grid, self.host_chips, strict=True))
        settings: dict[str, object] = {"chips_per_host_bounds": grid if one_host else [2, 2, 1]}
        if self.megacore:
            settings["chip_config_name"] = "megacore"
        return f"{self.generation}:{'x'.join(map(str, grid[: self.dimensions]))}", settings


V4 = Tpu("v4", (2, 2, 1), megacore=True)
V5E = Tpu("v5e", (2, 4, 1), dimensions=2)
V5P = Tpu("v5p", (2, 2, 1), megacore=True)
V6E = Tpu("v6e", (2, 4, 1), dimensions=2)
V7X = Tpu("tpu7x", (2, 2, 1), devices_per_chip=2)
