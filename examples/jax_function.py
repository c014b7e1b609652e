"""A JAX function whose parameters are in a safetensors file, which the script writes.

python examples/jax_function.py out/residual.safetensors
hloflow convert examples.jax_function:build out/residual --checkpoint out/residual.safetensors
"""

import sys
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file


def predict(params, x):
    for layer in params["layers"]:
        x = x + jax.nn.gelu(x @ layer["kernel"] + layer["bias"])
    return {"y": x}


def build():
    return predict, (np.linspace(-1, 1, 32, dtype="float32").reshape(2, 16),)


def save(path):
    rng = np.random.default_rng(0)
    arrays = {
        f"layers.{index}.{name}": rng.normal(scale=0.25, size=shape).astype("float32")
        for index in range(3)
        for name, shape in (("kernel", (16, 16)), ("bias", (16,)))
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file(arrays, path)


if __name__ == "__main__":
    save(sys.argv[1])
