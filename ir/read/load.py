"""From a file's skeleton to a StableHLO module with placeholders for its large constants."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.errors import JaxRuntimeError
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import constants, jax_internals, limits, mlir
from hloflow.ir.mlir import Module, Op
from hloflow.ir.scan import scan
from hloflow.ir.scan.bytecode import MAGIC
from hloflow.ir.scan.skeleton import MARKER, Payload, Skeleton, literal, type_text
from hloflow.spec.errors import InputError
from hloflow.storage.fs.spans import Span

_LINE = re.compile(r'"-":(\d+):\d+')
_TYPED_MARKER = re.compile(MARKER.pattern + r" : tensor<[\dx]*(?:complex<\w+>|\w+)>")
_FIXES = {
    "hex data size is invalid": "The constant's length doesn't match its type. Export it again.",
    "inferred shape of elements": "The constant's length doesn't match its type. Export it again.",
    "nregistered dialect": "Lower it to StableHLO first.",
    "not found for custom op": "Lower it to StableHLO first.",
    "vhlo": "It may come from a newer StableHLO than we read. Export it for an older version.",
}


@dataclass(frozen=True)
class Loaded:
    kind: str
    module: Module
    payloads: tuple[Payload, ...]
    origins: dict[int, int]
    """For each payload, its place among the file's constants, in the order they are written."""


def load(span: Span, name: str) -> Loaded:
    """Scan and parse a module, in the current context. Messages call it `name`."""
    skeleton = scan(span, name, stablehlo.get_current_version())
    module = parse_as_written(skeleton.data, name)
    _check_size(module.operation, name, 0, [0])
    origins: dict[int, int] = {}
    if skeleton.payloads:
        for place, op in enumerate(constants_of(module)):
            marker = MARKER.search(constants.text_of(op))
            if marker and _holds(op, skeleton, int(marker[1])):
                origins.setdefault(int(marker[1]), place)
                constants.set_aside(op, int(marker[1]))
        module = _fill_other_markers(module, skeleton, name)
    return Loaded(skeleton.kind, as_stablehlo(module, name), skeleton.payloads, origins)


def constants_of(module: Module) -> list[Op]:
    return [op for op in mlir.walk(module.operation) if op.name in constants.CONSTANTS]


def parse_as_written(data: bytes, name: str) -> Module:
    """Text or bytecode, in whichever dialects it uses: a portable artifact stays VHLO."""
    return _explained(lambda: ir.Module.parse(data), data, name)


def parse_file(path: str, name: str) -> Module:
    with open(path, "rb") as file:
        head = file.read(len(MAGIC))
    return _explained(lambda: ir.Module.parseFile(path), head, name)


def as_stablehlo(module: Module, name: str) -> Module:
    if _is_vhlo(module):
        data = mlir.to_bytecode(module)
        return _explained(lambda: mlir.parse(data), data, name)
    if any(op.name.startswith("mhlo.") for op in mlir.walk(module.operation)):
        data = mlir.to_bytecode(module)
        return _explained(lambda: mlir.parse(jax_internals.mhlo_to_stablehlo(data)), data, name)
    return module


def _is_vhlo(module: Module) -> bool:
    return any(op.name.startswith("vhlo.") for op in mlir.operations(module.body))


def _explained(parse: Callable[[], Module], data: bytes, name: str) -> Module:
    try:
        return parse()
    except ir.MLIRError as error:
        first = next(iter(error.error_diagnostics), None)
        cause, location = _diagnosis(first) if first else (str(error), "")
    except (ValueError, JaxRuntimeError) as error:
        cause, location = str(error), ""
    cause = " ".join(cause.split())[:400]
    fix = next((fix for sign, fix in _FIXES.items() if sign in cause), None)
    if data.startswith(MAGIC):
        raise InputError(
            f"{name} isn't valid StableHLO bytecode: {cause}",
            fix or "It is damaged, or uses ops newer than we read. Fetch or export it again.",
        )
    line = _LINE.search(location)
    if not fix and data.count(b"{") > data.count(b"}"):
        cause += " (a brace is never closed, so the file looks truncated)"
        fix = "Finish the download or the copy, or export it again."
    where = f"{name}, line {line[1]}" if line else name
    raise InputError(f"{where}: {cause}", fix or "Correct it, or export the module again.")


def _diagnosis(diagnostic: Any) -> tuple[str, str]:
    try:
        return str(diagnostic.message), str(diagnostic.location)
    except UnicodeDecodeError:
        return "it holds bytes that aren't text", ""


def _check_size(op: Op, name: str, depth: int, count: list[int]) -> None:
    if depth > limits.MAX_NESTING + 1:
        line = _LINE.search(str(op.location))
        where = f"{name}, line {line[1]}" if line else name
        raise limits.too_deep(where, "regions", limits.MAX_NESTING)
    for region in op.regions:
        for block in region.blocks:
            for inner in mlir.operations(block):
                count[0] += 1
                if len(inner.regions):
                    _check_size(inner, name, depth + 1, count)
    if count[0] > limits.MAX_OPS:
        raise limits.too_many_ops(name)


def _holds(constant: Op, skeleton: Skeleton, index: int) -> bool:
    """Whether the payload is just the constant's result, as it isn't for a quantised one."""
    if index >= len(skeleton.payloads) or "quant" in str(constant.result.type):
        return False
    try:
        return bool(MARKER.match(str(constant.attributes["value"])))
    except (TypeError, ValueError):  # The bindings can't show an inline complex value.
        return False


def _fill_other_markers(module: Module, skeleton: Skeleton, name: str) -> Module:
    """Give back their data to attributes that aren't a constant's value."""
    if not MARKER.search(
        module.operation.get_asm(binary=True, assume_verified=True).decode("latin1")
    ):
        return module
    portable = _is_vhlo(module)

    def filled(marker: re.Match[str]) -> str:
        tensor = skeleton.payloads[int(marker[1])].tensor
        text = f"{literal(tensor)} : {type_text(tensor.dtype, tensor.shape)}"
        return f"#vhlo.tensor_v1<{text}>" if portable else text

    text = module.operation.get_asm(enable_debug_info=True, print_generic_op_form=True)
    return parse_as_written(_TYPED_MARKER.sub(filled, text).encode(), name)
