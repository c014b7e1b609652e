"""A module as other compilers need it: plain StableHLO, at a version that they read."""

from __future__ import annotations

from collections import Counter

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Module
from hloflow.spec.errors import InputError

_STRUCTURE = ("func.func", "func.return", "stablehlo.return")


def op_counts(module: Module) -> Counter[str]:
    """How often each op is written, in regions and decompositions too."""
    return Counter(op.name for op in mlir.walk(module.operation) if op.name not in _STRUCTURE)


def custom_calls(module: Module) -> list[str]:
    return sorted(set(map(mlir.call_target, mlir.find(module.operation, mlir.CUSTOM_CALL))))


def modernise(module: Module) -> None:
    """Replace deprecated ops, such as `dot` and `broadcast`, by those that took their place."""
    stablehlo.register_stablehlo_passes()
    mlir.run_passes(module, "func.func(stablehlo-legalize-deprecated-ops{fail-on-unused=false})")


def as_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def serialise(module: Module, version: str | None) -> tuple[bytes, str]:
    """A portable artifact and its version: by default the usual one, or else the newest."""
    oldest, newest = stablehlo.get_minimum_version(), stablehlo.get_current_version()
    if version and not as_numbers(oldest) <= as_numbers(version) <= as_numbers(newest):
        raise InputError(
            f"we can't write StableHLO {version}", f"Choose a version from {oldest} to {newest}."
        )
    try:
        return mlir.serialise(module, version, mixed=False)
    except ValueError as cause:
        raise InputError(
            f"the program can't be written as StableHLO {version or newest}: {cause}",
            "It uses a newer op or type. Ask for a newer version, or export the source without it.",
        ) from None


def mark(module: Module, text: str) -> None:
    """Put a string in the module's own location, which bytecode keeps and compilers ignore."""
    module.operation.location = ir.Location.name(text)


def drop_hints(module: Module) -> None:
    """Remove what is only a hint to XLA: barriers, and the tokens of a module with no effects."""
    for op in mlir.find(module.operation, "stablehlo.optimization_barrier"):
        edits.replace(op, list(op.operands))
    mlir.run_passes(module, "cse")
