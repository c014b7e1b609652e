"""From a file to a StableHLO module: with placeholders for its large constants, or else whole."""

from __future__ import annotations

import functools
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.errors import JaxRuntimeError
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import constants, jax_internals, limits, mlir
from hloflow.ir.mlir import Module, Op
from hloflow.ir.scan.bytecode import BytecodeScanner
from hloflow.ir.scan.bytecode_format import MAGIC, Malformed
from hloflow.ir.scan.skeleton import MARKER, Payload, Skeleton, literal, type_text
from hloflow.ir.scan.text import TextScanner
from hloflow.spec.errors import InputError
from hloflow.storage.fs.byte_ranges import ByteRange

_LINE = re.compile(r'"-":(\d+):\d+')
_TYPED_MARKER = re.compile(MARKER.pattern + r" : tensor<[\dx]*(?:complex<\w+>|\w+)>")
_METADATA = "\n{-#\n"
_KEY = r'("(?:[^"\\]|\\.)*"|[\w$.-]+)'
_BLOB = re.compile(rf'^\s*{_KEY}: "0x[0-9A-F]{{8}}([0-9A-F]*)"', re.MULTILINE)
_RESOURCE = re.compile(rf"dense_resource<{_KEY}>")
_FIXES = {
    "hex data size is invalid": "The constant's length doesn't match its type. Export it again.",
    "inferred shape of elements": "The constant's length doesn't match its type. Export it again.",
    "nregistered dialect": "Lower it to StableHLO first.",
    "not found for custom op": "Lower it to StableHLO first.",
    "vhlo": "It may come from a newer StableHLO than we read. Export it for an older version.",
}


@dataclass(frozen=True)
class ScannedModule:
    kind: str
    module: Module
    payloads: tuple[Payload, ...]
    origins: dict[int, int]
    """For each payload, its place among the file's constants, in the order they are written."""


@functools.lru_cache(1)  # A file is read again for each of its functions and sizes.
def _scanned(span: ByteRange, name: str) -> Skeleton:
    return scan(span, name, stablehlo.get_current_version())


def scan(span: ByteRange, name: str, newest: str) -> Skeleton:
    """Text or bytecode, which messages call `name`. `newest` is the last StableHLO we read."""
    try:
        with span.without_bom().open() as reader:
            if reader.read(0, len(MAGIC)) == MAGIC:
                return BytecodeScanner(reader, name).run(newest)
            return TextScanner(reader, name).run()
    except Malformed as error:
        cause = f"{name}, byte {error.offset}: the bytecode is damaged: {error}"
    except UnicodeDecodeError:
        cause = f"{name} has a name that isn't UTF-8 text"
    raise InputError(cause, "Fetch or export it again.")


def load(span: ByteRange, name: str, *, again: bool = False) -> ScannedModule:
    """Scan and parse a module, in the current context. Messages call it `name`.

    If it is loaded `again` in one job, the last scan is reused.
    """
    if not again:
        _scanned.cache_clear()
    skeleton = _scanned(span, name)
    module = _parse_as_written(skeleton.data, name)
    _count_ops(module.operation, name, 0)
    origins: dict[int, int] = {}
    if skeleton.payloads:
        for place, op in enumerate(constants_of(module)):
            marker = MARKER.search(constants.text_of(op))
            if marker and _holds(op, skeleton, int(marker[1])):
                origins.setdefault(int(marker[1]), place)
                constants.set_aside(op, int(marker[1]))
        module = _fill_other_markers(module, skeleton, name)
    return ScannedModule(skeleton.kind, as_stablehlo(module, name), skeleton.payloads, origins)


def parse_whole(span: ByteRange, name: str) -> Module:
    """As MLIR's own parser reads it, with no scan: what a reference compares our reading with.

    It is as it was written, but with its resources inline, because XLA refuses those.
    """
    # Only a file is aligned in memory as bytecode's resources need.
    with tempfile.NamedTemporaryFile() as copy:
        for chunk in span.without_bom().chunks():
            copy.write(chunk)
        copy.flush()
        head = span.part(0, len(MAGIC)).read()
        module = _explained(lambda: ir.Module.parseFile(copy.name), head, name)
    # Printed so, large inline constants become resources with this one name, and blobs vanish.
    outline = module.operation.get_asm(large_elements_limit=16, large_resource_limit=0)
    if not set(_RESOURCE.findall(outline)) - {"__elided__"}:
        return module
    text = module.operation.get_asm(enable_debug_info=True)
    code, _, metadata = text.rpartition(_METADATA)
    blobs = dict(_BLOB.findall(metadata))

    def inline(found: re.Match[str]) -> str:
        return f'dense<"0x{blobs[found[1]]}">' if blobs.get(found[1]) else "dense<>"

    return _parse_as_written(_RESOURCE.sub(inline, code).encode(), name)


def constants_of(module: Module) -> list[Op]:
    return mlir.find(module.operation, *constants.CONSTANTS)


def _parse_as_written(data: bytes, name: str) -> Module:
    """Text or bytecode, in whichever dialects it uses: a portable artifact stays VHLO."""
    return _explained(lambda: ir.Module.parse(data), data, name)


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
    if not fix and data.count(b"{") > data.count(b"}"):
        cause += " (a brace is never closed, so the file looks truncated)"
        fix = "Finish the download or the copy, or export it again."
    fix = fix or "Correct it, or export the module again."
    raise InputError(f"{_where(name, location)}: {cause}", fix)


def _where(name: str, location: object) -> str:
    line = _LINE.search(str(location))
    return f"{name}, line {line[1]}" if line else name


def _diagnosis(diagnostic: Any) -> tuple[str, str]:
    try:
        return str(diagnostic.message), str(diagnostic.location)
    except UnicodeDecodeError:
        return "it holds bytes that aren't text", ""


def _count_ops(op: Op, name: str, depth: int) -> int:
    """Enforces the limits."""
    if depth > limits.MAX_NESTING + 1:
        raise limits.too_deep(_where(name, op.location), "regions", limits.MAX_NESTING)
    ops = [inner for block in mlir.blocks(op) for inner in mlir.operations(block)]
    count = len(ops) + sum(_count_ops(each, name, depth + 1) for each in ops if len(each.regions))
    if count > limits.MAX_OPS:
        raise limits.too_many_ops(name)
    return count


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
    return _parse_as_written(_TYPED_MARKER.sub(filled, text).encode(), name)
