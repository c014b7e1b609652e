"""A function op by op, and the result of compiling each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from hloflow.spec.dataflow import Dataflow
from hloflow.spec.signature import Record, TensorSpec

Status = Literal["ok", "failed", "crashed", "timeout", "mismatch"]


@dataclass(frozen=True)
class Variant:
    """The ops that have one name, the same types and attributes, and the same regions."""

    name: str
    signature: str
    module: str = field(repr=False)
    """Text whose `main` is just this op, with the constants that it must see."""
    inner: frozenset[tuple[str, str]]
    """The names and signatures of the ops in its regions or its decomposition."""
    arguments: tuple[TensorSpec, ...]
    runs: bool
    """Whether it maps plain tensors to plain tensors, the same ones each time."""
    count: int = 0


@dataclass(frozen=True)
class Ops:
    variants: tuple[Variant, ...]
    dataflow: Dataflow[tuple[int, Any]]
    """Each op of `main` calls a variant. A constant brings its own lazy tensor too, since those
    of one type share a variant."""


class Trial(Record):
    """The result of compiling and running one variant."""

    signature: str
    count: int
    status: Status = "ok"
    detail: str = ""
    compared_on: Literal["real inputs", "generated inputs"] | None = None
    """None if its numbers weren't compared."""
    worst_share: float | None = None


class OpResult(Record):
    """All the variants of an op that passed, or one that didn't."""

    name: str
    count: int
    status: Status
    variants: tuple[Trial, ...]
    module: str | None = None
    """For a failure, the path of its stand-alone module."""


class OpsReport(Record):
    status: Literal["passed", "failed"]
    compiler: str
    numerics: str
    """What the results were compared with, or why they weren't."""
    ops: tuple[OpResult, ...]
