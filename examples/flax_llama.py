"""A small LLaMA in Flax, exported as `prefill` and `decode`, with seeded weights.

python examples/flax_llama.py out/flax
hloflow convert out/flax/exports out/flax/bundle --checkpoint out/flax/step-0 \\
    --size b=1,4 --size t=16,64
hloflow generate out/flax/bundle --prompt Hello --max-new-tokens 8
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import linen as nn

LAYERS, WIDTH, HEADS, HEAD_WIDTH, VOCABULARY, CONTEXT = 3, 64, 4, 16, 256, 128

DESCRIPTION = f"""\
tokenizer = "tokenizer"
context = {CONTEXT}

[prefill]
tokens = "tokens"

[decode]
tokens = "tokens"
positions = "positions"
"""


def rotated(x, positions):
    angles = positions[..., None, None] * 1e4 ** -jnp.linspace(0, 1, HEAD_WIDTH // 2, False)
    a, b, cos, sin = *jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, positions, cache):
        def dense(name, width, value):
            return nn.Dense(width, use_bias=False, name=name)(value)

        normed, heads = nn.RMSNorm(name="attention_norm")(x), (*x.shape[:2], HEADS, HEAD_WIDTH)
        q, k, v = (dense(name, HEADS * HEAD_WIDTH, normed).reshape(heads) for name in "qkv")
        q, k = rotated(q, positions), rotated(k, positions)
        if cache:
            places = jnp.arange(x.shape[0])[:, None], positions
            k, v = cache["keys"].at[places].set(k), cache["values"].at[places].set(v)
        seen = jnp.arange(k.shape[1]) <= positions[:, None, :, None]
        x += dense("o", WIDTH, nn.dot_product_attention(q, k, v, mask=seen).reshape(x.shape))
        normed = nn.RMSNorm(name="mlp_norm")(x)
        gated = nn.silu(dense("gate", 2 * WIDTH, normed)) * dense("up", 2 * WIDTH, normed)
        return x + dense("down", WIDTH, gated), {"keys": k, "values": v}


class Llama(nn.Module):
    @nn.compact
    def __call__(self, tokens, positions, cache=None):
        x, updated = nn.Embed(VOCABULARY, WIDTH, name="embed")(tokens), {}
        for name in (f"layer_{number}" for number in range(LAYERS)):
            x, updated[name] = Layer(name=name)(x, positions, cache and cache[name])
        logits = nn.Dense(VOCABULARY, use_bias=False, name="head")(nn.RMSNorm(name="norm")(x))
        return {"logits": logits, "cache": updated}


def prefill(params, tokens):
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return Llama().apply({"params": params}, tokens, positions)


def decode(params, tokens, positions, cache):
    return Llama().apply({"params": params}, tokens[:, None], positions[:, None], cache)


def parameters(seed):
    tokens = jnp.zeros((1, 1), "int32")
    return jax.jit(Llama().init)(jax.random.key(seed), tokens, tokens)["params"]


def export(folder):
    """One file for each function. The batch and the prompt's length stay symbolic."""
    b, t = jax.export.symbolic_shape("b, t")
    params, row = jax.eval_shape(parameters, 0), jax.ShapeDtypeStruct((b,), "int32")
    slots = jax.ShapeDtypeStruct((b, CONTEXT, HEADS, HEAD_WIDTH), "float32")
    cache = {f"layer_{number}": {"keys": slots, "values": slots} for number in range(LAYERS)}
    folder.mkdir(parents=True, exist_ok=True)
    for function, inputs in (
        (prefill, [jax.ShapeDtypeStruct((b, t), "int32")]),
        (decode, [row, row, cache]),
    ):
        exported = jax.export.export(jax.jit(function))(params, *inputs)
        (folder / f"{function.__name__}.jaxexport").write_bytes(exported.serialize())
    (folder / "hloflow.toml").write_text(DESCRIPTION)
    save_tokenizer(folder / "tokenizer")


def save_tokenizer(folder):
    """It has a token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))


def save(folder, step):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve() / f"step-{step}", {"params": parameters(step)})


if __name__ == "__main__":
    export(Path(sys.argv[1], "exports"))
    for step in (0, 1):
        save(Path(sys.argv[1]), step)
