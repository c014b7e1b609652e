"""A source that we can't use gets one error that says where, why and what to do."""

from __future__ import annotations

import gzip
from pathlib import Path

import numpy as np
import pytest
from jaxlib.mlir.dialects import stablehlo
from safetensors.numpy import save

from hloflow.ir import limits
from hloflow.spec.errors import InputError
from tests import exports
from tests.exports import read_model

WEIGHT = np.random.default_rng(0).standard_normal((32, 32), np.float32)
DIGITS = WEIGHT.tobytes().hex()
SCALAR = "(tensor<f32>) -> tensor<f32>"


def constant(value: str, tensor: str = "tensor<32x32xf32>") -> str:
    return (
        f"module {{\nfunc.func @main() -> {tensor} {{\n%0 = stablehlo.constant {value} : {tensor}\n"
        f"return %0 : {tensor}\n}}\n}}\n"
    )


def function(name: str, *callees: str) -> str:
    calls = "".join(f"%v{n + 1} = call @{c}(%v{n}) : {SCALAR}\n" for n, c in enumerate(callees))
    return (
        f"func.func @{name}(%v0: tensor<f32>) -> tensor<f32> {{\n{calls}"
        f"return %v{len(callees)} : tensor<f32>\n}}\n"
    )


def nested(depth: int) -> str:
    opening = "".join(f'%v{n} = "stablehlo.case"(%i) ({{\n' for n in range(depth))
    closing = "".join(
        f"stablehlo.return %v{n} : tensor<i32>\n}}) : (tensor<i32>) -> tensor<i32>\n"
        for n in range(depth, 0, -1)
    )
    return (
        f"func.func @main(%i: tensor<i32>) -> tensor<i32> {{\n{opening}"
        f"%v{depth} = stablehlo.abs %i : tensor<i32>\n{closing}return %v0 : tensor<i32>\n}}"
    )


GOOD = constant(f'dense<"0x{DIGITS}">')
ROW = str([1.5] * 32)
CASES: dict[str, tuple[str | bytes, str]] = {
    "empty": ("", "is empty"),
    "blank": (" \r\n", "is empty"),
    "prose": ("Dear reader", "isn't a StableHLO module"),
    "noise": (WEIGHT.tobytes(), "isn't a StableHLO module"),
    "safetensors": (save({"w": WEIGHT}), "(?s)a safetensors file.*--checkpoint"),
    "hlo": ("HloModule m\nENTRY e {}", "XLA's HLO text"),
    "lfs": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "other dialect": ('module {\n"tosa.nothing"() : () -> ()\n}', "(?s)line 2.*Lower it"),
    "elided": (constant("dense_resource<__elided__>"), "line 3: a constant was elided"),
    "elided long ago": (constant('opaque<"elided_large_const", "0xDEADBEEF">'), "line 3.*elided"),
    "dots": (constant("dense<...>"), "line 3.*elided"),
    "no blob": (constant("dense_resource<w>"), "line 3: the resource w has no data"),
    "short hex": (constant(f'dense<"0x{DIGITS[8:]}">'), "line 3.*4092 bytes.*needs 4096"),
    "odd hex": (constant(f'dense<"0x{DIGITS[1:]}">'), "line 3.*8191 hex digits"),
    "short small hex": (constant('dense<"0x0000">'), "(?s)line 3.*doesn't match its type"),
    "short list": (constant(f"dense<[{', '.join([ROW] * 31)}]>"), "line 3.*992 numbers"),
    "misshapen list": (
        constant(f"dense<[{', '.join([ROW] * 32)}]>", "tensor<16x64xf32>"),
        "line 3.*33 lists",
    ),
    "cut in a constant": (GOOD[:3000], "line 3: the file is truncated"),
    "cut after it": (GOOD[:-20], "truncated"),
    "cut gzip": (gzip.compress(GOOD.encode())[:2000], "truncated gzip file"),
    "bytes for a name": (function('"\\FF"'), "a name that isn't UTF-8"),
    "no function": ("module {}", "defines no function"),
    "many entries": ("".join(function(f"f{n}") for n in range(33)), "(?s)33 functions.*--entry"),
    "recursion": (function("main", "main"), "calls itself"),
    "no body": (function("main", "f") + f"func.func private @f{SCALAR}", "has no body"),
    "call bomb": (
        function("main", "f0")
        + "".join(function(f"f{n}", f"f{n + 1}", f"f{n + 1}") for n in range(40))
        + function("f40"),
        "more than 1,000,000 ops once its calls are inlined",
    ),
    "call chain": (
        function("main", "f0")
        + "".join(function(f"f{n}", f"f{n + 1}") for n in range(2000))
        + function("f2000"),
        "nested more than 100 deep",
    ),
    "deep regions": (nested(150), "line 10[0-9]: regions are nested"),
    "deep brackets": ("module attributes {a.b =\n" + "[" * 100_000, "line 2: brackets are nested"),
}


@pytest.mark.parametrize("case", CASES)
def test_bad_file_is_refused_with_its_cause(case: str, tmp_path: Path) -> None:
    content, cause = CASES[case]
    (tmp_path / "m").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(InputError, match=cause) as raised:
        read_model(tmp_path / "m")
    assert str(tmp_path / "m") in str(raised.value) and "\n" in str(raised.value)


@pytest.mark.parametrize(
    "kind", ["bytecode", "portable", "resource-bytecode", "resource-text", "jax.export"]
)
def test_file_cut_anywhere_is_refused(kind: str, tmp_path: Path) -> None:
    path = exports.write_module(tmp_path / "m", lambda x: x @ WEIGHT, WEIGHT, kind=kind)
    whole = path.read_bytes()
    for length in (2, 9, 40, *range(300, len(whole) - 200, 487)):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated" if length > 40 else None):
            read_model(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (constant("dense_resource<__elided__>"), "byte [0-9]+: a constant was elided"),
        (nested(150), "byte [0-9]+: regions are nested"),
    ],
    ids=["elided", "deep"],
)
def test_bad_bytecode_is_refused_with_its_offset(text: str, cause: str, tmp_path: Path) -> None:
    (tmp_path / "m").write_bytes(exports.encode(text, "bytecode"))
    with pytest.raises(InputError, match=cause):
        read_model(tmp_path / "m")


def test_newer_versions_are_refused(tmp_path: Path) -> None:
    artifact = exports.encode(GOOD, "portable")
    (tmp_path / "m").write_bytes(
        artifact.replace(stablehlo.get_current_version().encode(), b"9.0.0")
    )
    with pytest.raises(InputError, match=r"StableHLO 9\.0\.0, which is newer"):
        read_model(tmp_path / "m")
    (tmp_path / "m").write_bytes(artifact[:4] + bytes([99 << 1 | 1]) + artifact[5:])
    with pytest.raises(InputError, match="bytecode version 99, which is newer"):
        read_model(tmp_path / "m")


@pytest.mark.parametrize("kind", ["text", "bytecode"])
def test_too_many_ops_are_refused(
    kind: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "m").write_bytes(
        exports.encode(function("main", *["f"] * 60) + function("f"), kind)
    )
    monkeypatch.setattr(limits, "MAX_OPS", 50)
    with pytest.raises(InputError, match="more than 50 ops,"):
        read_model(tmp_path / "m")


def test_damage_inside_a_payload_is_found_when_it_is_decoded(tmp_path: Path) -> None:
    position = GOOD.index(DIGITS) + 5000
    (tmp_path / "m").write_text(GOOD[:position] + "z" + GOOD[position + 1 :])
    (weight,) = read_model(tmp_path / "m").weights.values()
    with pytest.raises(InputError, match=f"damaged at byte {position}"):
        weight.read()


def test_folders_and_wrong_names_are_explained(tmp_path: Path) -> None:
    with pytest.raises(InputError, match="doesn't exist"):
        read_model(tmp_path / "absent")
    with pytest.raises(InputError, match="empty folder"):
        read_model(tmp_path)
    (tmp_path / "model.mlir.txt").write_text(GOOD)
    with pytest.raises(InputError, match=r"Name the module itself.*model\.mlir"):
        read_model(tmp_path)
    (tmp_path / "model.mlir").write_text(GOOD)
    assert list(read_model(tmp_path).functions) == ["model"]
    with pytest.raises(InputError, match="Did you mean main"):
        read_model(tmp_path / "model.mlir", entry="mian")


def test_constants_that_jax_kept_to_itself_never_become_inputs(tmp_path):
    (tmp_path / "m.mlir").write_text(
        "func.func @main(%w: tensor<f32> {jax.const = true}, %x: tensor<f32>) -> tensor<f32> {\n"
        "%0 = stablehlo.add %w, %x : tensor<f32>\nreturn %0 : tensor<f32>\n}"
    )
    with pytest.raises(InputError, match=r"jax\.export"):
        read_model(tmp_path / "m.mlir")
