"""Integer inputs that describe a sequence: its positions, its segments and its length.

Random numbers there would mask most of the attention, and leave rotary angles near zero. The first
variant is one text from its start. The second packs two texts into each row, as training does, and
the first of those is the continuation of a long one.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.signature import TensorSpec, path_of

_LATE_POSITION = 500
"""An angle's rounding error grows with it, and must stay far below the tolerance."""

_NAMES = {
    "positions": re.compile(r"(\w+_)?pos(itions?)?(_ids?)?"),
    "segments": re.compile(r"(\w+_)?segment(s|ation|_ids?)"),
    "length": re.compile(r"(true|seq|sequence|input|prompt)_len(gths?)?"),
}


def content_of(spec: TensorSpec) -> str | None:
    if dtypes.named(spec.dtype).kind not in ("int", "uint"):
        return None
    name = "".join(path_of(spec.name)[-1:]).lower()
    content = next((kind for kind, form in _NAMES.items() if form.fullmatch(name)), spec.holds)
    # BERT's segment ids are looked up in a table, and any of its rows will do.
    return None if content != "positions" and spec.limit else content


def draw(spec: TensorSpec, variant: int, inputs: Sequence[TensorSpec]) -> Array | None:
    """None for an input that is none of these."""
    content, shape, dtype = content_of(spec), spec.static_shape or (), dtypes.named(spec.dtype)
    most = min(spec.limit or 1 << 30, 2 ** (dtype.bits - 1) - 1)
    if content == "length":
        longest = max((s.shape[-1] or 0 for s in inputs if s.shape and s.limit), default=0)
        return np.full(shape, min(longest - variant * (longest // 4), most)) if longest else None
    if content is None:
        return None
    count = shape[-1] if shape else 1
    steps, second = np.arange(count), count - variant * (count // 3)
    if content == "segments":
        return np.broadcast_to(1 + (steps >= second), shape)
    # A single position is that of a step of decoding, which follows a prompt.
    start = max(min(_LATE_POSITION, most - count), 0) // (1 if variant else 2)
    start *= bool(variant or count == 1)
    return np.broadcast_to(np.where(steps < second, start + steps, steps - second) % most, shape)
