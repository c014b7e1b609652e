"""Programs are written for the oldest jaxlib that we support, whichever one writes them."""

import jax
import jax.numpy as jnp
import numpy as np

from hloflow.ir import mlir
from hloflow.runtime import xla


def test_what_the_installed_jax_lowers_is_written_for_the_oldest_and_computes_the_same():
    def function(x):  # Newer releases have ops of their own for all three.
        return jnp.exp2(x) + jnp.log2(x) + jax.lax.erf_inv(x / 2)

    x = np.linspace(0.1, 1.9, 7, dtype="float32")
    with mlir.context():
        module = mlir.parse(jax.export.export(jax.jit(function))(x).mlir_module_serialized)
        program = mlir.to_portable(module)
    assert b"StableHLO_v1.13.7" in program[:40]
    np.testing.assert_allclose(xla.load_on_cpu(program).on_host([x])[0], function(x), rtol=1e-5)


def test_a_resource_keeps_its_name_however_often_it_is_parsed():
    text = b"%0 = stablehlo.constant dense_resource<kernel> : tensor<2xf32>"
    for _ in range(3):
        with mlir.context():
            assert "dense_resource<kernel>" in str(mlir.ir.Module.parse(text))
