"""Where a source's module is, and what its container says about calling it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from hloflow.storage.fs.spans import Span
from hloflow.storage.tensors.lazy import LazyTensor


@dataclass(frozen=True)
class Source:
    """Positions count the module's arguments after the platform index and JAX's tokens."""

    span: Span
    name: str
    """What messages call it."""
    container: str | None = None
    platforms: tuple[str, ...] = ()
    positions: tuple[int, ...] | None = None
    """Each argument's place in the exported function, which may have had others that it ignored."""
    inputs: Mapping[int, str] = field(default_factory=dict)
    shapes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    bound: Mapping[int, str] = field(default_factory=dict)
    """The arguments that take one of `variables`."""
    variables: Mapping[str, LazyTensor] = field(default_factory=dict)
    outputs: Mapping[int, str] = field(default_factory=dict)
    checkpoint_keys: Mapping[str, str] = field(default_factory=dict)
    """For a SavedModel: what its checkpoint calls each variable."""
    captured: Mapping[str, Span] = field(default_factory=dict)
    """For a SavedModel: the `TensorProto` of each weight that is a constant of its graph."""
    assigned: Mapping[int, int] = field(default_factory=dict)
    """The results that are stored in a variable after the call, and that variable's argument."""
    unused: Mapping[str, str | None] = field(default_factory=dict)
    """The variables that the module doesn't take, and what each is, where that is known."""
