"""Write a LLaMA-shaped StableHLO export with seeded bf16 weights inline, at any size.

    python -m benchmarks.export_files out.mlirbc --size 7b
    python -m benchmarks.export_files out.mlir --size 1b --format text --scanned

JAX traces the model without weights. They are then streamed into the file in place of markers,
so writing takes the same memory at every size.
"""

from __future__ import annotations

import argparse
import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from hloflow.ir import constants, edits, mlir
from hloflow.ir.read import names
from hloflow.ir.scan import bytecode
from hloflow.ir.scan.bytecode_format import Cursor, section, tensor_type, varint
from hloflow.spec.sizes import format_size


@dataclass(frozen=True)
class Dimensions:
    width: int
    inner: int
    heads: int
    kv_heads: int
    layers: int
    vocabulary: int = 32_000
    tokens: int = 128


SIZES = {
    "tiny": Dimensions(64, 160, 4, 2, 4, vocabulary=256, tokens=16),
    "100m": Dimensions(768, 2048, 12, 12, 8),
    "1b": Dimensions(2048, 5632, 32, 4, 22),
    "7b": Dimensions(4096, 11008, 32, 32, 32),
}
_POOL_ELEMENTS = 1 << 22
_CHUNK_ELEMENTS = 1 << 20
_RESOURCE_CODE = 16


def _norm(hidden: Any, scale: Any) -> Any:
    wide = hidden.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)
    return wide.astype(hidden.dtype) * scale


def _layer(hidden: Any, weights: dict[str, Any], tables: tuple[Any, ...], size: Dimensions) -> Any:
    cos, sin, causal = tables
    head = size.width // size.heads

    def rotated(x: Any) -> Any:
        first, second = jnp.split(x, 2, -1)
        return x * cos + jnp.concatenate([-second, first], -1) * sin

    normed = _norm(hidden, weights["attention_norm"])
    q, k, v = ((normed @ weights[name]).reshape(1, size.tokens, -1, head) for name in "qkv")
    k, v = (jnp.repeat(x, size.heads // size.kv_heads, 2) for x in (rotated(k), v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", rotated(q), k).astype(jnp.float32) / math.sqrt(head)
    shares = jax.nn.softmax(jnp.where(causal, scores, -1e30)).astype(hidden.dtype)
    hidden += jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(hidden.shape) @ weights["o"]
    normed = _norm(hidden, weights["mlp_norm"])
    gated = jax.nn.silu(normed @ weights["gate"]) * (normed @ weights["up"])
    return hidden + gated @ weights["down"]


def _traced(size: Dimensions, scanned: bool) -> str:
    width, head = size.width, size.width // size.heads

    def forward(params: dict[str, Any], input_ids: Any) -> dict[str, Any]:
        positions = jnp.arange(size.tokens)
        angles = positions[:, None, None] * 10_000.0 ** (-jnp.arange(0, head, 2) / head)
        cos, sin = (jnp.tile(f(angles), 2).astype(jnp.bfloat16) for f in (jnp.cos, jnp.sin))
        tables = cos, sin, positions[:, None] >= positions
        hidden = params["embed"][input_ids]
        if scanned:
            hidden, _ = jax.lax.scan(
                lambda h, weights: (_layer(h, weights, tables, size), None),
                hidden,
                params["layers"],
            )
        else:
            for weights in params["layers"]:
                hidden = _layer(hidden, weights, tables, size)
        return {"logits": _norm(hidden, params["norm"]) @ params["head"]}

    def weight(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    shapes = {
        **dict.fromkeys(("attention_norm", "mlp_norm"), (width,)),
        **dict.fromkeys("qo", (width, width)),
        **dict.fromkeys("kv", (width, head * size.kv_heads)),
        **dict.fromkeys(("gate", "up"), (width, size.inner)),
        "down": (size.inner, width),
    }
    layer = {name: weight(*[size.layers] * scanned, *shape) for name, shape in shapes.items()}
    params = {
        "embed": weight(size.vocabulary, width),
        "layers": layer if scanned else [layer] * size.layers,
        "norm": weight(width),
        "head": weight(width, size.vocabulary),
    }
    ids = jax.ShapeDtypeStruct((1, size.tokens), jnp.int32)
    return str(jax.jit(forward).lower(params, ids).as_text(debug_info=True))


def _with_markers(text: str) -> Any:
    """The module with a dataless resource, named as the weight is, for each weight argument."""
    module = ir.Module.parse(text)
    main = mlir.functions(module)[mlir.ENTRY]
    block = mlir.body(main)
    first = block.operations[0].operation
    for name in names.argument_names(module)[:-1]:
        key, argument = ".".join(names.path_of(str(name))[1:]), block.arguments[0]
        constant = constants.insert_constant(first, f"dense_resource<{key}> : {argument.type}")
        constant.location = ir.Location.name(key)
        argument.replace_all_uses_with(constant.result)
        block.erase_argument(0)
    edits.refresh_signature(main, [])
    return module


class _Weights:
    """Windows at seeded places in one pool of normal values: drawing each value is too slow."""

    def __init__(self, width: int, seed: int, hexadecimal: bool) -> None:
        normal = np.random.default_rng(seed).standard_normal(_POOL_ELEMENTS, np.float32)
        pools = (normal / math.sqrt(width), 1 + normal / 10)
        raw = [pool.astype(jnp.bfloat16).tobytes() for pool in pools]
        self._pools = [
            memoryview(data.hex().upper().encode() if hexadecimal else data) for data in raw
        ]
        self._element_bytes = 4 if hexadecimal else 2
        self._seed = seed

    def chunks(self, name: str, count: int) -> Iterator[memoryview]:
        random = np.random.default_rng([self._seed, *name.encode()])
        pool, size = self._pools[name.endswith("norm")], self._element_bytes
        for done in range(0, count, _CHUNK_ELEMENTS):
            start = int(random.integers(_POOL_ELEMENTS - _CHUNK_ELEMENTS))
            yield pool[start * size : (start + min(count - done, _CHUNK_ELEMENTS)) * size]


def _write_text(file: BinaryIO, module: Any, weights: _Weights) -> None:
    text = module.operation.get_asm(enable_debug_info=True).partition("\n{-#")[0]
    position = 0
    for found in re.finditer(r"dense_resource<([\w.]+)>(?= : tensor<([\dx]+)xbf16>)", text):
        file.write(text[position : found.start()].encode() + b'dense<"0x')
        file.writelines(weights.chunks(found[1], math.prod(map(int, found[2].split("x")))))
        file.write(b'">')
        position = found.end()
    file.write(text[position:].encode())


def _write_bytecode(file: BinaryIO, module: Any, weights: _Weights) -> None:
    data = mlir.to_bytecode(module)
    cursor = Cursor(data, 0)
    file.write(cursor.take(data.index(b"\0") + 1))
    sections = {}
    while cursor.left:
        code, start, size = cursor.section_header()
        cursor.index = start
        sections[code] = Cursor(cursor.take(size), 0)
    table = sections[bytecode.STRINGS]
    lengths = [table.varint() for _ in range(table.varint())]
    strings = [table.take(length)[:-1].decode() for length in reversed(lengths)]
    table = sections.pop(bytecode.RESOURCE_SIZES)
    resources = [table.varint() for _ in range(3)][-1]
    keys = [strings[(table.varint(), table.varint(), table.byte())[0]] for _ in range(resources)]
    del sections[bytecode.RESOURCES]
    table = sections[bytecode.DIALECTS]
    dialects = [strings[table.varint() >> 1] for _ in range(table.varint())]

    table, stored = sections.pop(bytecode.ENTRY_SIZES), sections.pop(bytecode.ENTRIES)
    attributes, types = table.varint(), table.varint()
    entries = []
    while table.left:
        dialect = table.varint()
        for _ in range(table.varint()):
            size, encoded = divmod(table.varint(), 2)
            entries.append((dialect, encoded, stored.take(size)))
    sizes, parts = varint(attributes) + varint(types), []
    for index, (dialect, encoded, entry) in enumerate(entries):
        fields, key, count = Cursor(entry, 0), "", 0
        builtin = index < attributes and encoded and dialects[dialect] == "builtin"
        if builtin and fields.varint() == _RESOURCE_CODE:
            typed, key = fields.varint(), keys[fields.varint()]
            found = tensor_type(lambda n: ("builtin", Cursor(entries[attributes + n][2], 0)), typed)
            assert found
            count = math.prod(found[1])
            entry = varint(bytecode.DENSE_CODES["builtin"]) + varint(typed) + varint(2 * count)
        sizes += varint(dialect) + varint(1) + varint((len(entry) + 2 * count) << 1 | encoded)
        parts.append((entry, key, count))
    file.write(section(bytecode.ENTRY_SIZES, sizes) + bytes([bytecode.ENTRIES]))
    file.write(varint(sum(len(entry) + 2 * count for entry, _, count in parts)))
    for entry, key, count in parts:
        file.write(entry)
        file.writelines(weights.chunks(key, count) if count else ())
    file.writelines(section(code, table.data) for code, table in sections.items())


def write_export(
    path: Path, size: Dimensions, *, text: bool = False, scanned: bool = False, seed: int = 0
) -> Path:
    """Its input is `input_ids` and its output `logits`. Both formats hold the same weights."""
    jax.config.update("jax_platforms", "cpu")
    traced = _traced(size, scanned)
    with mlir.context(), path.open("wb") as file:
        write = _write_text if text else _write_bytecode
        write(file, _with_markers(traced), _Weights(size.width, seed, text))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a LLaMA-shaped export with inline weights.")
    parser.add_argument("path", type=Path)
    parser.add_argument("--size", choices=SIZES, default="100m")
    parser.add_argument("--format", choices=["bytecode", "text"], default="bytecode")
    parser.add_argument("--scanned", action="store_true", help="one loop over stacked weights")
    parser.add_argument("--seed", type=int, default=0)
    for name in vars(SIZES["7b"]):
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help="in place of the size's")
    given = parser.parse_args()
    changes = {name: value for name in vars(SIZES["7b"]) if (value := getattr(given, name))}
    size, start = replace(SIZES[given.size], **changes), time.perf_counter()
    write_export(
        given.path, size, text=given.format == "text", scanned=given.scanned, seed=given.seed
    )
    written = format_size(given.path.stat().st_size)
    print(f"wrote {written} to {given.path} in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
