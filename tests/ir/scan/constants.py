"""Modules that hold a constant, in each encoding."""

import re
from pathlib import Path

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import mlir
from hloflow.ir.read.load import scan
from hloflow.ir.scan.skeleton import Skeleton, type_text
from hloflow.spec import dtypes
from hloflow.storage.fs import files
from hloflow.storage.fs.byte_ranges import ByteRange
from tests import exports


def random_bytes(dtype: dtypes.DType, count: int, seed: int = 0) -> bytes:
    top = 1 << min(dtype.bits, 8)
    return np.random.default_rng(seed).integers(0, top, count * dtype.itemsize, np.uint8).tobytes()


def returning(value: str, tensor: str, after: str = "") -> str:
    return (
        f"func.func @main() -> {tensor} {{\n%0 = stablehlo.constant {value} : {tensor}\n"
        f"return %0 : {tensor}\n}}\n{after}"
    )


def as_list(data: bytes, dtype: dtypes.DType, shape: tuple[int, ...]) -> str:
    """The elements as MLIR itself prints them, which it does for at most 100 at a time."""
    words: list[str] = []
    with mlir.context():
        for start in range(0, len(data), 50 * dtype.itemsize):
            part = data[start : start + 50 * dtype.itemsize]
            count = len(part) // dtype.itemsize
            text = returning(f'dense<"0x{part.hex()}">', type_text(dtype.name, (count,)))
            printed = re.findall(r"dense<\[?([^>\]]*)", str(ir.Module.parse(text)))[0].split(", ")
            words += printed * (count // len(printed))
    return "dense<" + str(np.array(words).reshape(shape).tolist()).replace("'", "") + ">"


def encoded(data: bytes, dtype: dtypes.DType, shape: tuple[int, ...], kind: str) -> bytes:
    tensor = type_text(dtype.name, shape)
    if kind == "list":
        return returning(as_list(data, dtype, shape), tensor).encode()
    if not kind.startswith("resource"):
        return exports.encode(returning(f'dense<"0x{data.hex()}">', tensor), kind)
    blob = f'{{-# dialect_resources: {{ builtin: {{ w: "0x40000000{data.hex()}" }} }} #-}}'
    text = returning("dense_resource<w>", tensor, blob)
    return exports.encode(text, "text" if kind == "resource" else "bytecode")


def scanned(path: Path, content: bytes) -> Skeleton:
    path.write_bytes(content)
    return scan(ByteRange.whole(files.require(str(path))), "m", stablehlo.get_current_version())


KINDS = ("text", "list", "generic", "bytecode", "portable", "resource", "resource in bytecode")
