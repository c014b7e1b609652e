"""Programs to rewrite, and their inputs."""

import jax
import jax.numpy as jnp
import numpy as np

from hloflow.ir import mlir
from hloflow.spec import dtypes
from hloflow.spec.packing import blocks_of
from hloflow.storage.tensors import packed
from hloflow.storage.tensors.lazy import HeldTensor
from hloflow.storage.tensors.packed import PackedTensor

CODES = ["uint4", "uint8", "int8", "float8_e4m3fn", "float8_e5m2"]


def program_of(function, *arrays):
    return mlir.to_bytecode(jax.jit(function).lower(*arrays).compiler_ir())


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def random_weight(shape, code, block, extras=(), seed=0):
    """With its values, worked out one by one."""
    rng, few = np.random.default_rng(seed), blocks_of(shape, block)
    codes = rng.integers(0, 16 if code == "uint4" else 120, shape).astype("u1")
    codes |= rng.integers(0, 2, shape).astype("u1") << 7 if code != "uint4" else 0
    parts = {"values": packed.to_nibbles(codes) if code == "uint4" else codes}
    parts["values"] = parts["values"].view("i1" if code == "int8" else "u1")
    parts["scales"] = rng.normal(size=few).astype("f2")
    numbers = codes.view(dtypes.named(code).numpy).astype("f4")
    at = [index // step for index, step in zip(np.indices(shape), block, strict=True)]
    if "groups" in extras:
        parts["groups"] = rng.integers(0, few[-1], shape[-1]).astype("i4")
        at[-1] = np.broadcast_to(parts["groups"], shape)
    if "book" in extras and code.startswith("uint"):
        parts["book"] = rng.normal(size=16 if code == "uint4" else 256).astype("f4")
        numbers = parts["book"][codes]
    if "zeros" in extras:
        parts["zeros"] = rng.integers(0, 16, few).astype("u1")
        numbers = numbers - parts["zeros"][tuple(at)]
    held = {role: HeldTensor.of(part) for role, part in parts.items()}
    return PackedTensor.of(shape, code, block, held), numbers * parts["scales"][tuple(at)]


def mixture(x, weights, choices, between):
    rows = jnp.broadcast_to(x, (len(weights), *x.shape))
    made = jax.lax.dot_general(rows, weights, (([2], [2]), ([0], [0])))
    chosen = choices[None] == jax.lax.iota("int32", len(weights))[:, None, None]
    shape, kept = made.shape, jnp.any(chosen, -1, keepdims=True)
    return jax.lax.select(jnp.broadcast_to(kept, shape), between(made), jnp.zeros(shape)).sum(0)
