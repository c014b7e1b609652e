"""What a program does besides computing its results."""

from __future__ import annotations

from hloflow.spec import dtypes
from hloflow.spec.signature import Record, TensorSpec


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
