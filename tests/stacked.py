"""Small models in plain JAX that stack their layers in the ways that frameworks do."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from safetensors.numpy import save_file

WIDTH, INNER, VOCABULARY, LAYERS, TOKENS = 16, 24, 40, 6, 8
IDS = np.random.default_rng(1).integers(0, VOCABULARY, (1, TOKENS), dtype=np.int32)


def weights(seed=0, layers=LAYERS):
    """With the layers along the first axis."""
    random = np.random.default_rng(seed)

    def draw(*shape):
        return random.standard_normal(shape, np.float32) / 4

    shapes = {"scale": (WIDTH,), "up": (WIDTH, INNER), "down": (INNER, WIDTH)}
    stack = {name: draw(layers, *shape) for name, shape in shapes.items()}
    return {"embed": draw(VOCABULARY, WIDTH), "stack": stack, "head": draw(WIDTH, VOCABULARY)}


def layer(x, w):
    return x + jnp.tanh((x * w["scale"]) @ w["up"]) @ w["down"]


def expected(params, ids=IDS):
    """NumPy's answer, for weights as `weights` gives them."""
    x, stack = params["embed"][ids], params["stack"]
    for scale, up, down in zip(stack["scale"], stack["up"], stack["down"], strict=True):
        x = x + np.tanh((x * scale) @ up) @ down
    return x @ params["head"]


def each(change):
    return lambda stack: jax.tree.map(change, stack)


def scan(x, stack, body=layer, **how):
    return lax.scan(lambda x, w: (body(x, w), None), x, stack, **how)[0]


_swap = each(lambda w: w.swapaxes(0, 1))


def _constrained(w):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("model",))
    return lax.with_sharding_constraint(w, jax.NamedSharding(mesh, jax.P()))


def _blocks(x, stack):
    """As Gemma 4: in each block a loop, and then a loop of one trip that carries its weights."""
    for block in range(2):
        own = _swap(each(lambda w: w[block])(_swap(stack)))  # noqa: B023
        x = scan(x, each(lambda w: w[:2])(own))
        last, turns = each(lambda w: w[2])(own), 0
        turn = lambda state: (state[0] + 1, layer(*state[1:]), state[2])  # noqa: E731
        x = lax.while_loop(lambda state: state[0] < 1, turn, (turns, x, last))[1]
    return x


def _two_loops(x, stack):
    x = scan(x, each(lambda w: w[:2])(_swap(stack)))
    return scan(x, each(lambda w: w[2:])(_swap(stack)))


def _by_hand(x, stack):
    for n in range(LAYERS):
        x = layer(x, each(lambda w: w[:, n])(stack))  # noqa: B023
    return x


def _unflattened(stack):
    shapes = {"scale": (WIDTH,), "up": (WIDTH, INNER), "down": (INNER, WIDTH)}
    return {name: w.reshape(LAYERS, *shapes[name]) for name, w in stack.items()}


def _in_blocks(w):
    return w.reshape(2, 3, *w.shape[1:])


PATTERNS = {
    # How each stack is saved, and how the model runs it.
    "axis 1": (_swap, lambda x, s: scan(x, _swap(s))),
    "last axis": (
        each(lambda w: np.moveaxis(w, 0, -1)),
        lambda x, s: scan(x, each(lambda w: jnp.moveaxis(w, -1, 0))(s)),
    ),
    "flattened": (
        each(lambda w: w.reshape(-1, w.shape[-1])),
        lambda x, s: scan(x, _unflattened(s)),
    ),
    "each layer transposed": (
        lambda s: s | {"up": s["up"].transpose(2, 0, 1)},
        lambda x, s: scan(x, s | {"up": s["up"].transpose(1, 2, 0)}),
    ),
    "cast": (
        lambda s: _swap(each(lambda w: w.astype(np.float16))(s)),
        lambda x, s: scan(x, _swap(each(lambda w: w.astype(np.float32))(s))),
    ),
    "constrained": (
        _swap,
        lambda x, s: scan(
            x, each(_constrained)(_swap(s)), lambda x, w: _constrained(layer(_constrained(x), w))
        ),
    ),
    "barriers": (
        _swap,
        lambda x, s: scan(
            x,
            lax.optimization_barrier(_swap(s)),
            lambda x, w: jax.checkpoint(layer)(*lax.optimization_barrier((x, w))),
        ),
    ),
    "calls": (_swap, lambda x, s: jax.jit(scan)(x, jax.jit(_swap)(s))),
    "nested": (each(_in_blocks), lambda x, s: scan(x, s, scan)),
    "nested, on axis 1": (_swap, lambda x, s: scan(x, each(_in_blocks)(_swap(s)), scan)),
    "unroll=2": (_swap, lambda x, s: scan(x, _swap(s), unroll=2)),
    "unroll=4": (lambda s: s, lambda x, s: scan(x, s, unroll=4)),
    "blocks": (each(lambda w: np.moveaxis(_in_blocks(w), 2, 0)), _blocks),
    "two loops": (_swap, _two_loops),
    "fori": (
        _swap,
        lambda x, s: lax.fori_loop(0, LAYERS, lambda n, x: layer(x, each(lambda w: w[:, n])(s)), x),
    ),
    "by hand": (_swap, _by_hand),
}


def flat(tree):
    named = jax.tree_util.tree_flatten_with_path(tree)[0]
    keys = (jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in named)
    return {key: np.ascontiguousarray(leaf) for key, (_, leaf) in zip(keys, named, strict=True)}


def write(folder, model, params, *inputs):
    """An export and its checkpoint."""
    folder.mkdir(exist_ok=True)
    source, checkpoint = folder / "model.jaxexport", folder / "weights.safetensors"
    source.write_bytes(jax.export.export(jax.jit(model))(params, *inputs).serialize())
    save_file(flat(params), checkpoint)
    return source, checkpoint


def write_pattern(folder, name, seed=0):
    """With the weights as it is to compute with them, layers first."""
    save, run = PATTERNS[name]
    params = weights(seed)
    if name == "cast":
        params["stack"] = each(lambda w: w.astype("f2").astype("f4"))(params["stack"])

    def model(params, ids):
        return {"logits": run(params["embed"][ids], params["stack"]) @ params["head"]}

    return *write(folder, model, params | {"stack": save(params["stack"])}, IDS), params


def write_stateful(folder):
    """A step with a nested input that is also an output, and an argument that it doesn't use."""

    def step(params, state, noise):
        x = scan(state["x"], _swap(params))
        return {"x": x, "total": state["total"] + x.sum(), "logits": x[0]}

    x = weights()["embed"][:2]
    state = {"x": x, "total": np.float32(0), "logits": x[0]}
    return write(folder, step, _swap(weights()["stack"]), state, np.zeros(5, np.float32))
