"""Writes `mlp.mlir`: a three-layer network, exported by JAX with its weights as constants."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(0)
LAYERS = [
    (rng.normal(size=(16, 16)).astype("float32") / 4, rng.normal(size=16).astype("float32"))
    for _ in range(3)
]


def mlp(x):
    for weight, bias in LAYERS:
        x = jnp.tanh(x @ weight + bias)
    return x


if __name__ == "__main__":
    if "jax_embedded_constants_max_bytes" in jax.config.values:  # From JAX 0.12.
        jax.config.update("jax_embedded_constants_max_bytes", -1)
    text = jax.jit(mlp).lower(jnp.zeros((2, 16))).as_text()
    Path(__file__).with_suffix(".mlir").write_text(text)
