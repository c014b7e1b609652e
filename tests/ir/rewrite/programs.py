"""Programs to rewrite, and their inputs."""

import jax
import numpy as np

from hloflow.ir import mlir


def program_of(function, *arrays):
    return mlir.to_bytecode(jax.jit(function).lower(*arrays).compiler_ir())


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)
