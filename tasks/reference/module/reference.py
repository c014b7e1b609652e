"""The truth about a StableHLO source: what stock XLA makes of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hloflow.ir.scan.skeleton import Payload
from hloflow.spec.dtypes import Arrays
from hloflow.spec.sizes import GIB, MIB, format_size
from hloflow.spec.wiring import Operand
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.model import Query, Reference
from hloflow.tasks.read.stablehlo.source import Source

WHOLE_BYTES = 2 * GIB
"""The most memory that running a source whole may take."""

PIECE_BYTES = 160 * MIB
"""The weights of one piece, unless a single op has more."""

# Bytes of memory for a byte of weights: to parse and compile it inline, to parse it from a decimal
# list, and to hold it beside its f32 copy and the compiler's.
_INLINE_COST, _DECIMAL_COST, _ARGUMENT_COST = 7, 24, 4


@dataclass(frozen=True)
class Calling:
    """How the module is called: the choices that our reading and the reference's must share."""

    entry: str
    platform: int | None
    """The value of the first argument, in a module that was exported for several platforms."""
    shapes: Mapping[int, tuple[int, ...]]
    """The shapes given to dynamic arguments, by position."""
    dropped: frozenset[int] = frozenset()
    """The results that only hand a variable back unchanged, by position."""


@dataclass(frozen=True)
class ModuleReference(Reference):
    source: Source
    calling: Calling
    module: bytes = field(repr=False)
    """With its constants lifted and its ops named, but neither unrolled nor cut."""
    arguments: tuple[Operand, ...]
    declared: int
    """How many of `arguments` the source itself has."""
    outputs: tuple[str, ...]
    loops: frozenset[str]
    """The probes of the loops whose iterations have probes of their own."""
    conversions: Mapping[str, tuple[Operand, str]]
    """The probes that are just a weight in another type."""
    weights: Mapping[str, LazyTensor]
    payloads: tuple[Payload, ...]
    """The constants that our scanner found, lifted or not."""
    lifted: Mapping[str, int]
    """The weights that are one of those, and which."""
    origins: Mapping[int, int]
    """For a payload that is a constant op, its place among the file's constants."""
    checkpoint: str | None
    bound: frozenset[str]
    """The weights that come from a checkpoint."""
    rounded: bool
    """Whether `--dtype` changed a weight, so that the untouched module computes something else."""
    largest_argument: int
    """The bytes of the largest weight, or layer of a stacked one, that an op takes."""

    @property
    def _whole_bytes(self) -> int:
        inline = sum(
            payload.tensor.nbytes * (_DECIMAL_COST if payload.encoding == "list" else _INLINE_COST)
            for payload in self.payloads
        )
        bound = sum(self.weights[name].nbytes for name in self.bound)
        return self.source.span.size + inline + _ARGUMENT_COST * bound

    @property
    def fits_whole(self) -> bool:
        return self._whole_bytes <= WHOLE_BYTES

    @property
    def description(self) -> str:
        if not self.fits_whole:
            return (
                "the module on stock XLA, evaluated piecewise as it is too large to run whole: "
                f"in pieces of {format_size(PIECE_BYTES)} of weights that share no cut with the "
                "bundle, and with the weights compared with stock libraries' reading of each"
            )
        if self.rounded:
            return (
                "the module on stock XLA, with its weights read by the stock parser and rounded "
                "for --dtype"
            )
        return (
            "the untouched module, read by the stock parser and run whole on stock XLA; "
            "inner values come from an instrumented copy"
        )

    @property
    def peak_bytes(self) -> int:
        if self.fits_whole:
            return self._whole_bytes
        return _ARGUMENT_COST * max(PIECE_BYTES, self.largest_argument)

    def answer(self, queries: Sequence[Query]) -> list[Arrays]:
        from hloflow.tasks.reference.module.evaluation import answer

        return answer(self, queries)

    def checksums(self) -> dict[str, str]:
        from hloflow.tasks.reference.module.evaluation import checksums

        return checksums(self)
