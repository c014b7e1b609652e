"""A small export to validate."""

import jax
import numpy as np

X = np.linspace(-1, 1, 32, dtype="float32").reshape(2, 16)


def export(function, path, *arguments):
    path.write_text(jax.jit(function).lower(*arguments).as_text())
    return path
