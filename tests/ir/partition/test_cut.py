"""Reading, lifting, cutting and running, against the untouched module on stock XLA."""

import re
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from hloflow.runtime import load, xla
from hloflow.storage.bundle.reader import Bundle
from tests.pipeline import convert_directly, plan_for

EXPORTS = Path(__file__).parents[4] / "shared" / "exports"
needs_exports = pytest.mark.skipif(not EXPORTS.exists(), reason="../shared/exports isn't there")


def export(function, path, *arguments):
    path.write_text(jax.jit(function).lower(*arguments).as_text(debug_info=True))
    return path


def stages_of(bundle):
    return next(iter(Bundle.open(bundle).manifest.functions.values())).stages


STEPS = {
    "matmul": lambda a, b, w: jnp.tanh(a @ w),
    "add": lambda a, b, w: a + b * 0.5,
    "call": lambda a, b, w: jax.jit(lambda x: jnp.sin(x) * w)(a),
    "loop": lambda a, b, w: jax.lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ w + b), a),
    "scan": lambda a, b, w: jax.lax.scan(lambda c, row: (c * 0.5 + row, c[0]), a, w)[1],
    "branch": lambda a, b, w: jax.lax.cond(a[0, 0] > -99, lambda: a @ w, lambda: b - w),
    "sort": lambda a, b, w: jax.lax.sort((jnp.asarray(w), a), num_keys=1)[1],
    "weights": lambda a, b, w: jnp.asarray(w) @ jnp.asarray(w).T,
    "reduce": lambda a, b, w: a - b.max(axis=0),
}
PICK = st.integers(0, 99)


def check_random_module(folder, steps, returned, stages):
    weights = np.random.default_rng(0).normal(size=(3, 4, 4)).astype("float32") / 2

    def function(x, y):
        values = [x, y]
        for name, a, b, w in steps:
            values.append(
                STEPS[name](values[-1 - a % len(values)], values[b % len(values)], weights[w])
            )
        return [values[-1] + x * y, *(values[index % len(values)] for index in returned)]

    x, y = np.random.default_rng(1).normal(size=(2, 4, 4)).astype("float32")
    source = export(function, folder / "m.mlir", x, y)
    convert_directly(source, folder / "b", stages=stages, min_lift_bytes=0, no_validate=True)
    outputs = load(folder / "b")(x=x, y=y)
    # There is always room for one cut: between the last product and the last sum.
    assert min(stages or 1, 2) <= len(stages_of(folder / "b")) <= (stages or 99)
    for ours, theirs in zip(outputs.values(), jax.jit(function)(x, y), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


RANDOM_MODULES = given(
    steps=st.lists(
        st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 1), PICK, st.integers(0, 2)),
        min_size=2,
        max_size=9,
    ),
    returned=st.lists(PICK, max_size=3),
    stages=st.none() | st.integers(1, 6),
)


@settings(max_examples=12)
@example(steps=[("matmul", 0, 0, 0), ("loop", 0, 1, 1)], returned=[2], stages=3)
@RANDOM_MODULES
def test_random_module_lifted_and_cut_equals_the_original(
    tmp_path_factory, steps, returned, stages
):
    check_random_module(tmp_path_factory.mktemp("m"), steps, returned, stages)


@pytest.mark.slow
@settings(max_examples=100)
@RANDOM_MODULES
def test_many_random_modules_equal_their_originals(tmp_path_factory, steps, returned, stages):
    check_random_module(tmp_path_factory.mktemp("m"), steps, returned, stages)


def transformer(layers, width=16):
    rng = np.random.default_rng(0)

    def matrix(*shape):
        return (rng.normal(size=shape) / shape[0] ** 0.5).astype("float32")

    table = matrix(40, width) * 6
    blocks = [[matrix(width, width) for _ in range(5)] + [matrix(width)] for _ in range(layers)]

    def forward(ids):
        x = jnp.asarray(table)[ids]
        mask = jnp.tril(jnp.ones((8, 8), bool)) & (ids > 0)
        for index, (q, k, v, up, down, gain) in enumerate(blocks):
            with jax.named_scope(f"block_{index}"):
                h = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * (1 + gain)
                x = x + jax.nn.softmax(jnp.where(mask, (h @ q) @ (h @ k).T, -1e9)) @ (h @ v)
                x = x + jax.nn.gelu(x @ up) @ down
        return x @ jnp.asarray(table).T

    return forward, np.arange(8, dtype="int32")


def test_unrolled_transformer_has_one_program_for_all_its_layers(tmp_path):
    forward, ids = transformer(6)
    summary = convert_directly(export(forward, tmp_path / "m", ids), tmp_path / "b")
    assert (summary.stages, summary.programs) == (8, 3)
    assert [stage.name for stage in stages_of(tmp_path / "b")][1:-1] == [
        f"block_{n}" for n in range(6)
    ]
    np.testing.assert_allclose(load(tmp_path / "b")(ids=ids)["out0"], forward(ids), atol=1e-4)


@pytest.mark.parametrize("count", [1, 2, 4, 11])
def test_stages_option_gives_that_many_with_even_weights(count, tmp_path):
    plan = plan_for(export(*transformer(8)[:1], tmp_path / "m", transformer(8)[1]), stages=count)
    sizes = [
        sum(plan.weights[a.name].nbytes for a in stage.arguments if a.kind == "weight")
        for stage in plan.programs.functions["main"].stages
    ]
    assert len(sizes) == count
    assert max(sizes) <= 1.35 * sum(sizes) / count


CROSSING = """
func.func @main(%x: tensor<2xf32>, %t: !stablehlo.token)
    -> (tensor<2xf32>, tensor<2xf32>, !stablehlo.token) {
  %t1 = stablehlo.after_all %t : !stablehlo.token
  %a = stablehlo.exponential %x : tensor<2xf32>
  %pair = stablehlo.tuple %a, %x : tuple<tensor<2xf32>, tensor<2xf32>>
  %i = stablehlo.constant dense<0> : tensor<i32>
  %b:2 = stablehlo.optimization_barrier %a, %t1 : tensor<2xf32>, !stablehlo.token
  %c = stablehlo.negate %b#0 : tensor<2xf32>
  %d = stablehlo.get_tuple_element %pair[1] : (tuple<tensor<2xf32>, tensor<2xf32>>) -> tensor<2xf32>
  %e = stablehlo.add %c, %d : tensor<2xf32>
  %t2 = stablehlo.after_all %t1, %b#1 : !stablehlo.token
  return %e, %a, %t2 : tensor<2xf32>, tensor<2xf32>, !stablehlo.token
}
"""


def test_tokens_tuples_and_skipping_values_cross_every_cut(tmp_path):
    (tmp_path / "m").write_text(CROSSING)
    assert convert_directly(tmp_path / "m", tmp_path / "b", stages=50).stages == 6
    x = np.array([0.5, -1], "float32")
    outputs = load(tmp_path / "b")(arg0=x)
    np.testing.assert_allclose([outputs["out0"], outputs["out1"]], [x - np.exp(x), np.exp(x)], 1e-6)


@needs_exports
@pytest.mark.parametrize(
    ("name", "layers"),
    [("searchless_chess_9m", 8), pytest.param("pt_bert", 12, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_shared_transformer_matches_stock_xla_and_its_layers_share_a_program(
    name, layers, tmp_path
):
    source, rng = EXPORTS / f"{name}.mlir.bc", np.random.default_rng(0)
    unbound = plan_for(source).programs.functions["main"]
    assert max(Counter(stage.program for stage in unbound.stages).values()) == layers
    arrays = {
        s.name: (
            rng.normal(size=s.shape) * 0.05 if "float" in s.dtype else rng.integers(0, 2, s.shape)
        ).astype(s.dtype)
        for s in unbound.inputs
    }
    weights = {n: a for n, a in arrays.items() if n.startswith(("params", "states"))}
    save_file({".".join(re.findall(r"[\w/~]+", n)): a for n, a in weights.items()}, tmp_path / "w")
    summary = convert_directly(source, tmp_path / "b", checkpoint=tmp_path / "w")
    assert (summary.stages, summary.programs) == (layers + 2, 3)
    outputs = load(tmp_path / "b")(**{n: a for n, a in arrays.items() if n not in weights})
    stock = xla.load_on_cpu(source.read_bytes()).on_host(list(arrays.values()))
    for ours, theirs in zip(outputs.values(), stock, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@needs_exports
def test_nx_export_keeps_its_64_bit_integers(tmp_path):
    convert_directly(EXPORTS / "nx_exla.mlir", tmp_path / "b", stages=2)
    a, b = np.array([2**40, -3]), np.array([5, 7])
    np.testing.assert_array_equal(
        load(tmp_path / "b")(arg0=a, arg1=b)["out0"], a * b + (a - b), strict=True
    )
