"""Whether decoded values could be a trained weight's. This shares no formula with any decoder."""

from __future__ import annotations

from hloflow.spec.errors import InputError
from hloflow.spec.options import ODD_WEIGHTS
from hloflow.tasks.sources.calling.arrays import Tensor

_SAMPLE, _FEWEST = 1 << 16, 1 << 10

_LARGEST, _SMALLEST = 50.0, 1e-7
"""Root mean squares. Most weights' is near 0.02, and fp8 codes with no scale have 100 or more."""

_FURTHEST = 0.2
"""The mean over the root mean square. A 4-bit zero point that is off by one gives over 0.25."""


def require_plausible(name: str, rows: Tensor, url: str, *, has_zero_points: bool) -> None:
    """Values that aren't finite are left to the bundle's own screening."""
    sample = rows[:: max(rows.numel() // _SAMPLE, 1)].double()
    size, mean = float(sample.square().mean().sqrt()), float(sample.mean())
    # Weight decay takes an expert that is never chosen close to zero.
    if _LARGEST < size < float("inf") or (0 < size < _SMALLEST and "expert" not in name):
        cause = f"are typically {size:.3g} in size, so its scales"
    elif has_zero_points and sample.numel() >= _FEWEST and abs(mean) > _FURTHEST * size:
        cause = f"average {mean:.3g} and are typically {size:.3g} in size, so its zero points"
    else:
        return
    raise InputError(
        f"{name} in {url} doesn't decode to a trained weight: its values {cause} may mean "
        "something other than its quantization_config says",
        "Check that the config is the one that the quantiser wrote, or have its maker's tools "
        "dequantise it.",
        f"If the weights really are so, pass --allow {ODD_WEIGHTS}.",
        weight=name,
    )
