"""What becomes a weight, what stays, and what the function looks like afterwards."""

from __future__ import annotations

import time
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from hloflow.ir import mlir
from hloflow.tasks.base.model import Model, Query
from tests import exports
from tests.exports import IDS, read_model, run_model
from tests.pipeline import oracle_of

A, B = np.random.default_rng(0).standard_normal((2, 20, 20), np.float32)
X = A[0]
MATRIX = "tensor<20x20xf32>"


def hexed(array: np.ndarray) -> str:
    return f'dense<"0x{array.tobytes().hex()}">'


def printed(model: Model) -> str:
    with mlir.context():
        return str(mlir.parse(next(iter(model.functions.values())).module))


def from_text(tmp_path: Path, text: str, kind: str = "text", **options: object) -> Model:
    (tmp_path / "m").write_bytes(exports.encode(text, kind))
    return read_model(tmp_path / "m", **options)


def test_constants_are_lifted_from_calls_loops_and_branches_once_each(tmp_path: Path) -> None:
    def model(x: jax.Array, steps: jax.Array) -> jax.Array:
        x = jax.jit(lambda x: x @ A)(x)
        x = jax.lax.fori_loop(0, steps, lambda _, x: jnp.tanh(x @ B), x)
        return jax.lax.cond(x[0] > 0, lambda: x @ A.copy(), lambda: x @ A.T.copy())

    read = read_model(exports.write_module(tmp_path / "m", model, X, 3, kind="text"))
    assert len(read.weights) == 3 and "call @" not in printed(read)
    result = run_model(read, x=X, steps=np.int32(3))["out0"]
    np.testing.assert_allclose(result, model(X, 3), atol=1e-4)


def test_weights_that_differ_only_at_the_end_stay_apart(tmp_path: Path) -> None:
    other = A.copy()
    other[-1, -1] += 1
    lines = "".join(
        f'%{n} = stablehlo.constant {hexed(w)} : {MATRIX} loc("layer.w")\n'
        for n, w in enumerate([A, other, A, other])
    )
    types = ", ".join([MATRIX] * 4)
    text = f"func.func @main() -> ({types}) {{ {lines} return %0, %1, %2, %3 : {types} }}"
    model = from_text(tmp_path, text)
    assert list(model.weights) == ["layer.w", "layer.w_1"]
    assert [result[-1, -1] for result in run_model(model).values()] == [
        A[-1, -1],
        other[-1, -1],
    ] * 2


def test_shapes_splats_and_reducers_constants_stay(tmp_path: Path) -> None:
    text = """func.func @main(%x: tensor<6xf32>) -> (tensor<2x3xf32>, tensor<f32>, tensor<1xf32>) {
      %half = stablehlo.constant dense<[1, 2]> : tensor<2xi32>
      %one = stablehlo.constant dense<1> : tensor<2xi32>
      %shape = stablehlo.add %half, %one : tensor<2xi32>
      %0 = stablehlo.dynamic_reshape %x, %shape : (tensor<6xf32>, tensor<2xi32>) -> tensor<2x3xf32>
      %zero = stablehlo.constant dense<0.0> : tensor<f32>
      %1 = "stablehlo.reduce"(%x, %zero) ({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        %cap = stablehlo.constant dense<9.0> : tensor<f32>
        %sum = stablehlo.add %a, %b : tensor<f32>
        %least = stablehlo.minimum %sum, %cap : tensor<f32>
        stablehlo.return %least : tensor<f32>
      }) {dimensions = array<i64: 0>} : (tensor<6xf32>, tensor<f32>) -> tensor<f32>
      %huge = stablehlo.constant dense<2.0> : tensor<100000000000xf32>
      %2 = stablehlo.slice %huge [0:1] : (tensor<100000000000xf32>) -> tensor<1xf32>
      return %0, %1, %2 : tensor<2x3xf32>, tensor<f32>, tensor<1xf32> }"""
    model = from_text(tmp_path, text, min_lift_bytes=0)
    assert [(w.dtype, w.shape) for w in model.weights.values()] == [("float32", ())]


@pytest.mark.parametrize("kind", ["text", "bytecode", "portable"])
def test_large_attribute_of_another_op_keeps_its_data(kind: str, tmp_path: Path) -> None:
    text = f"""func.func @main() -> {MATRIX} {{
      %0 = stablehlo.constant {hexed(A)} : {MATRIX}
      %1 = stablehlo.composite "my.op" %0 {{decomposition = @body,
        composite_attributes = {{table = {hexed(A)} : {MATRIX}}}}} : ({MATRIX}) -> {MATRIX}
      return %1 : {MATRIX} }}
    func.func private @body(%x: {MATRIX}) -> {MATRIX} {{ return %x : {MATRIX} }}"""
    model = from_text(tmp_path, text, kind)
    assert printed(model).count(A.tobytes().hex().upper()) == 1
    assert (run_model(model)["out0"] == A).all()


def test_composites_are_kept_merged_and_relieved_of_large_weights(tmp_path: Path) -> None:
    weights = np.random.default_rng(0).standard_normal((3, 200, 200), np.float32) / 10

    def model(x: jax.Array) -> jax.Array:
        for weight in weights:
            x = jax.lax.composite(lambda x, w=weight: jnp.tanh(x @ w), "my.dense")(x)
        return x

    x = weights[0, 0]
    read = read_model(exports.write_module(tmp_path / "m", model, x, kind="bytecode"))
    assert len(read.weights) == printed(read).count("stablehlo.composite") == 3
    assert printed(read).count("func.func private") == 1
    np.testing.assert_allclose(run_model(read, x=x)["out0"], model(x), atol=1e-5)


def test_tuples_are_flattened_and_tokens_kept(tmp_path: Path) -> None:
    nested = "tuple<tensor<i64>, tuple<tensor<f32>, !stablehlo.token>>"
    text = f"func.func @step(%x: {nested}) -> {nested} {{ return %x : {nested} }}"
    model = from_text(tmp_path, text)
    function = model.functions["step"]
    assert [spec.dtype for spec in function.outputs] == ["int64", "float32", "token"]
    assert "tuple" not in printed(model)
    inputs = {"arg0": np.array(1 << 40), "arg1": np.array(2, np.float32)}
    (answer,) = oracle_of(model).answer([Query("step", inputs, wide=False)])
    assert run_model(model, **inputs)["out0"] == answer["out0"] == 1 << 40


def test_entry_can_be_a_function_that_calls_main(tmp_path: Path) -> None:
    text = """func.func @main(%x: tensor<f32>) -> tensor<f32> {
      %0 = stablehlo.add %x, %x : tensor<f32>
      return %0 : tensor<f32> }
    func.func @twice(%x: tensor<f32>) -> tensor<f32> {
      %0 = call @main(%x) : (tensor<f32>) -> tensor<f32>
      %1 = call @main(%0) : (tensor<f32>) -> tensor<f32>
      return %1 : tensor<f32> }"""
    assert run_model(from_text(tmp_path, text, entry="twice"), arg0=np.float32(1))["out0"] == 4


def test_mhlo_is_read_as_stablehlo(tmp_path: Path) -> None:
    text = f"""func.func @main() -> {MATRIX} {{
      %0 = mhlo.constant {hexed(A)} : {MATRIX}
      %1 = mhlo.add %0, %0 : {MATRIX}
      return %1 : {MATRIX} }}"""
    model = from_text(tmp_path, text)
    assert "mhlo.add" not in printed(model) and (run_model(model)["out0"] == A + A).all()


def test_inputs_say_their_range_and_outputs_their_names(tmp_path: Path) -> None:
    def model(ids: jax.Array, labels: jax.Array, pad_mask: jax.Array, count: jax.Array) -> object:
        rows = jnp.take(A, ids, axis=0) * pad_mask[:, None]
        return {"a": {"rows": rows}, "hot": jax.nn.one_hot(labels, 7) * count}

    ids = IDS[0]
    read = read_model(exports.write_module(tmp_path / "m", model, ids, ids, ids, 1, kind="text"))
    function = read.functions["main"]
    found = [(spec.limit, spec.mask) for spec in function.inputs]
    assert found == [(20, False), (7, False), (None, True), (None, False)]
    assert [spec.name for spec in function.outputs] == ["a.rows", "hot"]


@pytest.mark.parametrize("model", [exports.transformer, exports.scanned_transformer])
def test_dtype_rounds_the_weights_on_both_sides(model: object, tmp_path: Path) -> None:
    params = exports.parameters()
    path = exports.write_module(
        tmp_path / "m", exports.closed_over(model, params), IDS, kind="text"
    )
    read = read_model(path, dtype="bf16")
    assert {weight.dtype for weight in read.weights.values()} == {"bfloat16"}
    assert oracle_of(read).checksums() == {n: w.checksum() for n, w in read.weights.items()}
    rounded = jax.tree.map(lambda w: w.astype(ml_dtypes.bfloat16).astype(np.float32), params)
    (answer,) = oracle_of(read).answer([Query("main", {"ids": IDS}, wide=True)])
    for found in (run_model(read, ids=IDS), answer):
        np.testing.assert_allclose(found["logits"], model(rounded, IDS)["logits"], atol=1e-5)


def chain(length: int) -> str:
    lines = ["func.func @main(%v0: tensor<16xf32>) -> tensor<16xf32> {"]
    for n in range(length):
        value = hexed(np.arange(n, n + 16, dtype=np.float32)) if n % 10 == 0 else "dense<1.0>"
        lines.append(f"%c{n} = stablehlo.constant {value} : tensor<16xf32>")
        types = "(tensor<16xf32>, tensor<16xf32>) -> tensor<16xf32>"
        lines.append(f"%v{n + 1} = call @f(%v{n}, %c{n}) : {types}")
    lines.append(f"return %v{length} : tensor<16xf32> }}")
    lines.append("func.func @f(%a: tensor<16xf32>, %b: tensor<16xf32>) -> tensor<16xf32> {")
    return "\n".join(
        [*lines, "%0 = stablehlo.add %a, %b : tensor<16xf32>\nreturn %0 : tensor<16xf32> }"]
    )


@pytest.mark.slow
def test_reading_takes_time_in_proportion_to_the_ops(tmp_path: Path) -> None:
    seconds = []
    for length in (5_000, 40_000):
        start = time.process_time()
        from_text(tmp_path, chain(length))
        seconds.append(time.process_time() - start)
    assert seconds[1] < 8 * 1.6 * seconds[0]
