"""A model that changes itself or draws random numbers is refused, and is told which."""

import numpy as np
import pytest
import torch

from hloflow.runtime import load
from hloflow.spec.errors import InputError
from tests.pipeline import convert_directly
from tests.tasks.sources.read.python.factories import factory

X = np.linspace(-1, 1, 8, dtype="float32").reshape(2, 4)

TORCH = """
import numpy as np, torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.register_buffer("past", torch.zeros(2, 4))
        self.plain, self.kept, self.calls = torch.zeros(2, 4), None, 0

    def forward(self, x):
        {}

def build():
    return Net(), torch.ones(2, 4)
"""
REMEMBERING = "y = self.linear(x) + self.past; self.past.copy_(x); return y"


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (REMEMBERING, r"state \(past\)"),
        ("y = x + self.past; self.past = x; return y", r"state \(past\)"),
        slow("self.past.data += 1; return x + self.past", r"state \(past\)"),
        slow("y = x + self.past; self.past.data = x; return y", r"state \(past\)"),
        slow("y = x + self.past; self.past.data.copy_(x); return y", r"state \(past\)"),
        slow("y = x + self.past; self.past[0] = x[0]; return y", r"state \(past\)"),
        slow("self.plain += x; return self.plain * 2", r"state \(plain\)"),
        slow("y = x + self.plain; self.plain = x; return y", r"state \(plain\)"),
        slow("self.linear.bias.add_(x[0]); return self.linear(x)", r"state \(linear.bias\)"),
        ("y = x if self.kept is None else x + self.kept; self.kept = x; return y * 2", r"\(kept\)"),
        slow("self.calls += 1; return x * (2 if self.calls < 100 else 3)", r"state \(calls\)"),
        ("return x + torch.randn_like(x)", "draws random numbers"),
        slow("return torch.nn.functional.dropout(x)", "draws random numbers"),
        slow("return x * np.random.rand()", "draws random numbers"),
    ],
)
def test_pytorch_module_with_state_or_noise_is_refused(tmp_path, body, cause):
    with pytest.raises(InputError, match=cause):
        convert_directly(factory(tmp_path, TORCH.format(body)), tmp_path / "b")


def built(code):
    torch.manual_seed(0)
    exec(code, names := {})
    return names["build"]()


@pytest.mark.slow
def test_pt2_file_with_state_is_refused(tmp_path):
    model, x = built(TORCH.format(REMEMBERING))
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    with pytest.raises(InputError, match=r"state \(past\)"):
        convert_directly(tmp_path / "m.pt2", tmp_path / "b", no_validate=True)


def test_changes_that_no_later_answer_shows_are_allowed(tmp_path):
    body = """self.past += 1; self.plain = x
        if self.kept is None: self.kept, self.calls = torch.arange(4.0), 4
        with torch.no_grad(): self.linear.weight.mul_(torch.ones(4, 4).tril())
        return self.linear(x) + self.kept"""
    convert_directly(factory(tmp_path, TORCH.format(body)), tmp_path / "b")
    model, _ = built(TORCH.format(body))
    for x in (X, -X):
        theirs = model(torch.tensor(x)).detach()
        np.testing.assert_allclose(load(tmp_path / "b")(x=x)["out0"], theirs, atol=1e-6)


@pytest.mark.slow
def test_input_that_is_changed_in_place_is_returned_too(tmp_path):
    convert_directly(factory(tmp_path, TORCH.format("x[0] += 1; return x.sum()")), tmp_path / "b")
    ours = load(tmp_path / "b")(x=X)
    np.testing.assert_allclose(ours["x.updated"], X + np.array([[1], [0]]), atol=1e-6)
    np.testing.assert_allclose(ours["out0"], X.sum() + 4, atol=1e-6)


NNX = """
import jax, jax.numpy as jnp, numpy as np
from flax import nnx

class Net(nnx.Module):
    def __init__(self):
        self.rngs, self.calls = nnx.Rngs(0, noise=1), 0
        self.linear = nnx.Linear(4, 4, rngs=self.rngs)
        self.past = nnx.Variable(jnp.zeros((2, 4)))

    def __call__(self, x):
        {}

def build():
    return Net(), np.ones((2, 4), "float32")
"""
LINEN = """
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        past = self.variable("cache", "past", jnp.zeros, (2, 4))
        {}

def build():
    x = np.ones((2, 4), "float32")
    return Net(), x, Net().init(jax.random.key(0), x)
"""
JAX = """
import jax, jax.numpy as jnp, numpy as np

seen, past = [], jax.new_ref(jnp.zeros((2, 4)))

def model(x):
    {}

def build():
    return model, np.ones((2, 4), "float32")
"""


@pytest.mark.parametrize(
    ("template", "body", "cause"),
    [
        (
            NNX,
            "return x + jax.random.normal(self.rngs.noise(), x.shape)",
            "numbers from rngs.noise",
        ),
        (NNX, "y = x + self.past[...]; self.past[...] = x; return y", r"state \(past\)"),
        (NNX, "self.calls += 1; return x * self.calls", r"state \(calls\)"),
        (LINEN, "y = x + past.value; past.value = x; return y", 'changes its state.*"past"'),
        (LINEN, "return nn.Dropout(0.5, deterministic=False)(x)", "random numbers.*dropout"),
        (JAX, "seen.append(1); return x * len(seen)", "keeps state"),
        (JAX, "return x + np.random.rand()", "draws random numbers"),
        (JAX, "past[...] += x; return past[...]", "changes its state"),
    ],
    ids=lambda text: {NNX: "nnx", LINEN: "linen", JAX: "jax"}.get(text, text[:20]),
)
def test_jax_model_with_state_or_noise_is_refused(tmp_path, template, body, cause):
    # A JAX release may come before the Flax that can import it.
    pytest.importorskip("flax.nnx" if template == NNX else "flax", exc_type=ImportError)
    with pytest.raises(InputError, match=cause):
        convert_directly(factory(tmp_path, template.format(body)), tmp_path / "b")


@pytest.mark.slow
def test_nnx_module_may_change_what_it_never_reads(tmp_path):
    pytest.importorskip("flax")
    code = NNX.format("self.past[...] = x; return self.linear(x)")
    convert_directly(factory(tmp_path, code), tmp_path / "b")
    theirs = built(code)[0](X)
    np.testing.assert_allclose(load(tmp_path / "b")(x=X)["out0"], theirs, atol=1e-6)


KEYED = """
import jax, numpy as np

def model(x, key):
    key, used = jax.random.split(key)
    return {"y": x + jax.random.normal(used, x.shape), "next": key}

def build():
    return model, (np.ones((2, 4), "float32"), jax.random.key(0))
"""


def test_random_key_is_an_input_and_an_output_as_its_integers(tmp_path):
    import jax

    convert_directly(factory(tmp_path, KEYED), tmp_path / "b")
    key = jax.random.key(12345)
    ours = load(tmp_path / "b")(x=X, key=jax.random.key_data(key))
    theirs = built(KEYED)[0](X, key)
    np.testing.assert_allclose(ours["y"], theirs["y"], atol=1e-6)
    np.testing.assert_array_equal(ours["next"], jax.random.key_data(theirs["next"]))
