"""Programs that decode, in every form that they are compiled in, against NumPy's decoding."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hloflow.ir import mlir
from hloflow.ir.rewrite import packed_arguments, packed_products
from hloflow.runtime import xla
from hloflow.runtime.targets.target import find_target
from hloflow.spec import dtypes
from hloflow.storage.tensors import packed
from tests.ir.rewrite.programs import CODES, random_weight


def compiled(function, x, weight, stock):
    types = x, jax.ShapeDtypeStruct(weight.shape, dtypes.named(weight.dtype).numpy)
    with mlir.parsed(jax.jit(function).lower(*types).as_text().encode()) as module:
        packed_arguments.take_parts(module, {1: weight})
        program = mlir.to_portable(module)
    given = [x, *(part.read() for part in weight.parts.values())]
    return program, xla.load_on_cpu(program, stock=stock).on_host(given)[0]


@st.composite
def weights(draw):
    shape = tuple(draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)))
    block = tuple(draw(st.integers(1, size)) for size in shape)
    extras = draw(st.sets(st.sampled_from(["zeros", "book", "groups"][: 2 + (len(shape) > 1)])))
    return random_weight(shape, draw(st.sampled_from(CODES)), block, extras)


@given(weights(), st.integers(1, 40))
def test_numpy_decodes_any_blocks_a_band_at_a_time(made, band):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed, "_BAND_ELEMENTS", band)
        np.testing.assert_array_equal(made[0].read(), made[1], strict=True)
        if len(made[0].shape) > 1:
            turned = made[0].changed(made[0].packing.transposed())
            np.testing.assert_array_equal(turned.read(), made[1].swapaxes(-1, -2))


@settings(max_examples=25)
@given(weights())
def test_the_portable_program_decodes_the_same(made):
    one = np.ones((), "f4")
    np.testing.assert_array_equal(compiled(lambda x, w: x * w, one, made[0], True)[1], made[1])


@pytest.mark.parametrize("tokens", [1, 3, 20])
@pytest.mark.parametrize(
    ("code", "block", "extras"),
    [
        ("uint4", (1, 32), ["zeros"]),
        ("uint4", (1, 50), ["book", "groups"]),
        ("uint4", (1, 50), ["book"]),
        ("uint4", (1, 7), ["zeros"]),
        ("int8", (1, 96), []),
        ("int8", (1, 32), []),
        ("float8_e4m3fn", (128, 40), []),
    ],
)
def test_products_by_blocks_and_lookups_give_the_same(code, block, extras, tokens, monkeypatch):
    monkeypatch.setattr(packed_products, "_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(packed_products, "_TOKEN_BLOCK_ELEMENTS", 1 << 14)
    weight, values = random_weight((701, 96), code, block, extras)
    x = np.random.default_rng(1).normal(size=(tokens, 96)).astype("f4")
    program, made = compiled(lambda x, w: x @ w.T, x, weight, False)
    assert np.abs(made - x @ values.T).max() < 1e-5 * np.abs(made).max()
    with mlir.parsed(program) as module:
        packed_products.speed_up(module, "cpu")
        assert mlir.find(module.operation, "stablehlo.while")
    ids = np.arange(tokens, dtype="i4") * 35
    np.testing.assert_array_equal(compiled(lambda i, w: w[i], ids, weight, False)[1], values[ids])


@pytest.mark.parametrize(("width", "group"), [(576, 32), (1024, 64)])
def test_one_token_times_int8_in_lanes_gives_the_same(width, group):
    weight, values = random_weight((130, width), "int8", (1, group))
    x = np.random.default_rng(1).normal(size=(1, width)).astype("f4")
    made = compiled(lambda x, w: x @ w.T, x, weight, False)[1]
    assert np.abs(made - x @ values.T).max() < 1e-5 * np.abs(made).max()


def test_a_stack_of_experts_is_decoded_one_at_a_time():
    weight, values = random_weight((3, 700, 96), "uint4", (1, 1, 32), ["book"])
    x = np.random.default_rng(1).normal(size=(3, 5, 96)).astype("f4")
    made = compiled(lambda x, w: x @ w, x, weight.changed(weight.packing.transposed()), False)[1]
    assert np.abs(made - x @ values.mT).max() < 1e-5 * np.abs(made).max()


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_gpu_decodes_inside_the_product_of_a_few_tokens(tokens):
    weight, values = random_weight((1024, 512), "uint4", (1, 32), ["zeros"])
    x = np.random.default_rng(1).normal(size=(tokens, 512)).astype("f4")
    program, _ = compiled(lambda x, w: x @ w.T, x, weight, True)
    with mlir.parsed(program) as module:
        packed_products.speed_up(module, "cuda")
        rewritten = xla.load_on_cpu(mlir.to_bytecode(module))
    [made] = rewritten.on_host([x, *(part.read() for part in weight.parts.values())])
    assert np.abs(made - x @ values.T).max() < 1e-5 * np.abs(made).max()
    if not (target := find_target("cuda:h100")).installed:
        pytest.skip("the values agree, but there is no CUDA compiler")
    assert xla.build_ahead(program, target).memory.temporary_bytes < values.size // 4
