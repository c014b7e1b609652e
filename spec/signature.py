"""The names and types of a function's inputs and outputs, and what else it does."""

from __future__ import annotations

import re
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from hloflow.spec import dtypes

TOKEN = "token"

_PATH_PART = re.compile(r"""[^\[\]'"./]+""")

Content = Literal["positions", "segments"]


def path_of(name: str) -> tuple[str, ...]:
    """The parts of `a['b'][0]`, `a.b.0` or `a/b/0`."""
    return tuple(_PATH_PART.findall(name))


def plain_name(name: str) -> str:
    """`cache.k0` for JAX's `cache['k0']`."""
    return ".".join(path_of(name)) or name if "[" in name else name


class Record(BaseModel):
    """Frozen data that is stored as JSON. Unknown fields are ignored, so formats can grow."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def if_whole(cls, stored: bytes | None) -> Self | None:
        """None for one that isn't there, or is damaged."""
        try:
            return cls.model_validate_json(stored or b"")
        except ValueError:
            return None

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


def optional(default: Any = None) -> Any:
    """A field that isn't stored while it has its default, so that records without it stay alike."""
    return Field(default, exclude_if=lambda value: value == default)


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
    holds: Content | None = optional()
    """What the program shows this integer input to be, for the sake of generating one."""
    errors: tuple[str, ...] = optional(())
    """For the output that reports the program's own checks, which callers aren't given.

    It is 0 if they all held. Otherwise it is the number, from 1, of the error that ends the call.
    """

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        sizes = tuple(size for size in self.shape if size is not None)
        return sizes if len(sizes) == len(self.shape) else None

    @property
    def nbytes(self) -> int:
        return 0 if self.dtype == TOKEN else dtypes.byte_size(self.dtype, self.static_shape or ())


class Effect(Record):
    """One op that talks to the world outside its program."""

    op: str
    """`send`, `recv`, `infeed`, `outfeed` or `custom_call`."""
    name: str
    """What binds a callback to it: `send:1`, `outfeed`, `callback0`, or a custom call's target."""
    channel: int | None = None
    """Binds one too. For a JAX callback, this is its index."""
    target: str | None = None
    """Binds one too: a custom call's target, or a transfer's rendezvous."""
    host: bool = True
    """Whether the host answers it. If not, the compiler or another device does."""
    takes: tuple[TensorSpec, ...] = ()
    gives: tuple[TensorSpec, ...] = ()
    """Neither includes tokens."""

    def __str__(self) -> str:
        takes, gives = (
            ", ".join(dtypes.describe(spec.dtype, spec.shape) for spec in specs)
            for specs in (self.takes, self.gives)
        )
        return f"{self.name}({takes})" + (f" -> {gives}" if gives else "")


class StagedEffect(Effect):
    """An effect, and where in a bundle it is."""

    function: str
    stage: str
