"""The scanners find what the stock parser finds, bit for bit."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hloflow.ir import mlir
from hloflow.ir.scan.skeleton import type_text
from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from tests import exports
from tests.ir.scan.constants import KINDS, as_list, encoded, random_bytes, returning, scanned


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=lambda dtype: dtype.name)
def test_every_element_type_survives_every_encoding(dtype: dtypes.DType, tmp_path: Path) -> None:
    large = {"bool": (97, 91), "int64": (7, 1, 31)}.get(dtype.name, (35, 33))
    for shape in (large, (3, 2)):
        data = random_bytes(dtype, int(np.prod(shape)))
        for kind in KINDS:
            skeleton = scanned(tmp_path / "m", encoded(data, dtype, shape, kind))
            assert skeleton.payloads or shape != large, f"{kind} was left to the stock parser"
            (weight,) = exports.read_model(tmp_path / "m", min_lift_bytes=0).weights.values()
            assert (weight.dtype, weight.shape) == (dtype.name, shape)
            assert weight.read().tobytes() == data, kind


def test_every_readable_portable_version_is_scanned(tmp_path: Path) -> None:
    newest = int(stablehlo.get_current_version().split(".")[1])
    versions = [f"0.{n}.0" for n in range(9, 21)] + [f"1.{n}.0" for n in range(newest + 1)]
    assert versions[0] == stablehlo.get_minimum_version()
    weight = np.random.default_rng(0).standard_normal((20, 20), np.float32)
    mask = np.random.default_rng(0).random((500, 20)) < 0.5
    text = exports.text_of(lambda x: (x @ weight) * mask, weight[0])
    for version in versions:
        assert len(scanned(tmp_path / "m", exports.encode(text, version)).payloads) == 2
        weights = exports.read_model(tmp_path / "m").weights.values()
        assert {w.read().tobytes() for w in weights} == {weight.tobytes(), mask.tobytes()}


_DECOYS = (
    '// dense<"0x00"> : tensor<9999xf32> {-# \n',
    '// an open " quote\n',
    "\n" * 40,
    "//" + "x" * 16_300 + "\n",
    "",
)


@settings(
    max_examples=80,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    constants=st.lists(
        st.tuples(
            st.sampled_from(["float32", "float64", "float16", "int8", "uint32", "int64", "bool"]),
            st.lists(st.integers(1, 24), min_size=1, max_size=3).map(tuple),
            st.booleans(),
            st.sampled_from(_DECOYS),
        ),
        min_size=1,
        max_size=4,
    ),
    kind=st.sampled_from(["text", "windows", "generic", "bytecode", "portable"]),
    seed=st.integers(0, 99),
)
def test_scanner_agrees_with_the_stock_parser(
    tmp_path: Path, constants: list[tuple[str, tuple[int, ...], bool, str]], kind: str, seed: int
) -> None:
    lines, types = [], []
    for index, (name, shape, listed, decoy) in enumerate(constants):
        dtype = dtypes.named(name)
        data = random_bytes(dtype, int(np.prod(shape)), seed + index)
        value = as_list(data, dtype, shape) if listed else f'dense<"0x{data.hex()}">'
        types.append(type_text(name, shape))
        location = f'loc("dense<\\"0x{index}\\"> // not a comment")'
        lines.append(f"{decoy}%{index} = stablehlo.constant {value} : {types[-1]} {location}\n")
    results = ", ".join(f"%{index}" for index in range(len(types)))
    signature = ", ".join(types)
    text = (
        f"func.func @main() -> ({signature}) {{\n{''.join(lines)}return {results} : {signature}\n}}"
    )
    (tmp_path / "m").write_bytes(exports.encode(text, kind))
    with mlir.context():
        module = ir.Module.parse(text)
        ops = mlir.operations(mlir.body(mlir.functions(module)["main"]))[:-1]
        stock = {np.array(op.attributes["value"]).tobytes() for op in ops}
    ours = exports.read_model(tmp_path / "m", min_lift_bytes=0).weights.values()
    assert {weight.read().tobytes() for weight in ours} == stock


@pytest.mark.parametrize("element", ["bf16", "f16", "f8E4M3FN", "f8E5M2", "f4E2M1FN", "f32"])
def test_long_decimals_round_as_the_stock_parser_rounds_them(element: str, tmp_path: Path) -> None:
    ties = np.arange(1, 2, 2.0**-11)
    values = np.concatenate([ties + 1e-12, ties, -ties + 1e-12, [1e-45, 1e-9, 1e39, -1e300]])
    tensor = f"tensor<{len(values)}x{element}>"
    text = returning(f"dense<[{', '.join(f'{value:.17e}' for value in values)}]>", tensor)
    (payload,) = scanned(tmp_path / "m", text.encode()).payloads
    with mlir.context():
        stock = bytes.fromhex(re.findall(r'"0x(\w+)"', str(ir.Module.parse(text)))[0])
    assert payload.tensor.read().tobytes() == stock


@pytest.mark.parametrize("count", [13, 20_001])
def test_bit_packed_hex_of_older_mlir_is_read(count: int, tmp_path: Path) -> None:
    mask = np.random.default_rng(0).random(count) < 0.5
    packed = np.packbits(mask, bitorder="little").tobytes().hex()
    (tmp_path / "m").write_text(returning(f'dense<"0x{packed}">', f"tensor<{count}xi1>"))
    assert (exports.run_model(exports.read_model(tmp_path / "m"))["out0"] == mask).all()


def test_repeated_sizes_are_skipped_over_without_mistaking_an_end(tmp_path: Path) -> None:
    counts = [600_000, 600_000, 300_000, 299_970, 700_000, 600_000]
    datas = [random_bytes(dtypes.named("uint8"), n, seed) for seed, n in enumerate(counts)]
    lines = [
        f'%{n} = stablehlo.constant dense<"0x{data.hex()}"> : tensor<{len(data)}xui8>\n'
        for n, data in enumerate(datas)
    ]
    skeleton = scanned(tmp_path / "m", "".join(lines).encode())
    assert [payload.tensor.read().tobytes() for payload in skeleton.payloads] == datas
    assert skeleton.data.count(b"\n") == len(counts) and len(skeleton.data) < 1000


def test_resource_whose_name_is_not_utf8_is_refused_and_not_renamed(tmp_path):
    text = returning('dense_resource<"café">', "tensor<1xi8>")
    text += '{-# dialect_resources: { builtin: { "café": "0x0100000007" } } #-}'
    with pytest.raises(InputError, match="isn't UTF-8"):
        scanned(tmp_path / "m", text.encode("latin1"))
