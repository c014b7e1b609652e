"""The rewritten attention gives what stock XLA does, in less memory."""

import random

import jax.numpy as jnp
import numpy as np
import pytest

from hloflow.runtime import xla
from hloflow.tasks.sources.read.torch.lowering.graph import to_stablehlo


def attention(extra):
    def repeated(x, heads):
        batch, groups, *rest = x.shape
        wide = jnp.broadcast_to(x[:, :, None], (batch, groups, heads // groups, *rest))
        return wide.reshape(batch, heads, *rest)

    def product(x, y):
        return jnp.matmul(x, y) if len(x) > 1 else jnp.einsum("bhqk,bhkd->bhqd", x, y)

    def function(q, k, v, mask, bias):
        scores = product(q, repeated(k, q.shape[1]).swapaxes(2, 3)) * 0.3
        scores = (jnp.tanh(scores / 3) * 3 if extra == "soft cap" else scores) + mask
        if extra == "bias":
            scores += bias[:, None, None] * jnp.arange(scores.shape[3], dtype="float32") / 99
        if extra == "sinks":
            sinks = jnp.broadcast_to(bias[:, None, None], (*scores.shape[:3], 1))
            scores = jnp.concatenate([scores, sinks], 3)
        if extra == "mixed heads":
            scores += scores[:, ::-1] + scores.max(2, keepdims=True)
        shares = jnp.exp(scores - scores.max(3, keepdims=True))
        shares = (shares / shares.sum(3, keepdims=True))[..., : k.shape[2]]
        return [product(shares, repeated(v, q.shape[1]))]

    return function


@pytest.mark.parametrize("extra", ["plain", "soft cap", "bias", "sinks", "mixed heads"])
def test_tiles_change_no_value(extra, monkeypatch):
    monkeypatch.setattr("hloflow.ir.rewrite.attention.TILE_SCORES", 1 << 13)
    rng = random.Random(extra)
    batch, groups, copies = rng.choice([2, 3]), rng.choice([3, 4]), rng.choice([1, 2, 3])
    heads, queries, keys = groups * copies, rng.choice([96, 128]), rng.choice([200, 333])
    shapes = [(batch, heads, queries, 8), (batch, groups, keys, 8), (batch, groups, keys, 4)]
    shapes += [(batch, 1, queries, keys), (heads,)]
    given = [np.random.default_rng(n).standard_normal(s, "float32") for n, s in enumerate(shapes)]
    program = to_stablehlo(attention(extra), [("float32", shape) for shape in shapes])
    ours, stock = (xla.load_on_cpu(program, stock=each) for each in (False, True))
    np.testing.assert_allclose(ours.on_host(given)[0], stock.on_host(given)[0], atol=2e-6)
    assert " while(" in ours.executable.hlo_modules()[0].to_string()
    if extra != "mixed heads":
        scores = 4 * batch * heads * queries * keys
        assert ours.executable.get_compiled_memory_stats().temp_size_in_bytes < 0.8 * scores
