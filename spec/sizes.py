"""Byte counts as people write them."""

from __future__ import annotations

import re

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes in `4GiB`, `500 MB` or `1024`. `GB` and `G` are decimal, as in Dask.

    pydantic's `ByteSize` ignores what follows a size, and so takes `4,5GB` for 4 bytes.
    """
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} isn't a size; write it like 4GiB or 500MB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
