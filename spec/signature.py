"""The names and types of a function's inputs and outputs."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict

TOKEN = "token"


class Record(BaseModel):
    """Frozen data that is stored as JSON. Unknown fields are ignored, so formats can grow."""

    model_config = ConfigDict(frozen=True)


class TensorSpec(Record):
    """An input or output. A token has the dtype `token` and no dimensions."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    """None is a dynamic dimension."""
    fill: int | None = None
    """The value of every element when the caller leaves this input out."""
    limit: int | None = None
    """Valid values of this integer input are 0 <= value < limit, where that is known."""
    strict: bool = False
    """Whether values beyond `limit` are refused, as the source would; XLA clamps them silently."""
    mask: bool = False
    """Whether this input marks real positions with 1 and padding with 0, along its last axis."""

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        sizes = tuple(size for size in self.shape if size is not None)
        return sizes if len(sizes) == len(self.shape) else None
