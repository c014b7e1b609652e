import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from hloflow.ir.rewrite import blocks
from hloflow.runtime import xla
from hloflow.runtime.targets.target import CPU

IDS = np.array([3, 0, 1099], "int32")
FORMS = {
    "rows": (lambda m, x, w: m.einsum("tk,nk->tn", x, w), (1100, 64)),
    "columns": (lambda m, x, w: x @ w, (64, 1100)),
    "transposed": (lambda m, x, w: x @ w.T, (1100, 64)),
    "on the left": (lambda m, x, w: w @ x.T, (1100, 64)),
    "one of a stack": (lambda m, x, w: x @ w.reshape(64, 1100), (1, 64, 1100)),
    "experts": (lambda m, x, w: m.einsum("ek,enk->en", x, w), (4, 1100, 64)),
    "looked up": (lambda m, x, w: w[IDS] + x[:3], (1100, 64)),
}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("form", FORMS)
def test_product_is_the_f32_one_and_holds_no_wide_weight(form, dtype, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(blocks, "FEWEST_ROWS", 32)  # The last block overhangs.
    (function, shape), rng = FORMS[form], np.random.default_rng(0)
    x, w = (rng.normal(size=size).astype(dtype) for size in ((4, 64), shape))
    text = jax.jit(lambda *given: function(jnp, *given)).lower(x, w).as_text()
    program = blocks.widen_in_blocks(text.encode(), [1])
    bits = w.view(blocks.PASSED_AS[w.dtype.name])
    [ours] = xla.load_on_cpu(program).on_host([x.astype("float32"), bits])
    np.testing.assert_allclose(ours, function(np, x.astype("f8"), w.astype("f8")), atol=2e-5)
    assert xla.build_ahead(program, CPU).memory.temporary_bytes < w.nbytes / 2


def test_weight_that_is_also_used_whole_keeps_its_values(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 1)
    w = np.random.default_rng(0).normal(size=(600, 8)).astype(ml_dtypes.bfloat16)
    text = jax.jit(lambda w: (w[:2] @ w.T, w @ w.T, -w)).lower(w).as_text()
    ours = xla.load_on_cpu(blocks.widen_in_blocks(text.encode(), [0])).on_host([w.view("uint16")])
    wide = w.astype("float64")
    for made, wanted in zip(ours, (wide[:2] @ wide.T, wide @ wide.T, -wide), strict=True):
        np.testing.assert_allclose(made, wanted, atol=1e-5)
