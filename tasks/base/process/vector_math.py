"""Keeping PyTorch's first `cos`, `exp` or `sqrt` in a process accurate.

MKL picks its kernels at their first call. If several threads make that call at once, one can get a
kernel that is off by 1e-4, and a right bundle then fails against a wrong reference. It happens with
PyTorch 2.13 on Intel CPUs: https://github.com/pytorch/pytorch/issues/188792
"""

from __future__ import annotations

import sys

_FROM_MKL = "acos asin atan cos erf erfc erfinv exp log log10 log2 sin sqrt tan tanh trunc"


def settle() -> None:
    """If PyTorch is imported, call each with one element, which takes one thread."""
    if torch := sys.modules.get("torch"):
        for dtype in (torch.float32, torch.float64):
            for name in _FROM_MKL.split():
                getattr(torch, name)(torch.ones(1, dtype=dtype, device="cpu"))
