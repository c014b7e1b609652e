"""Sources with several functions or sizes."""

import importlib.util
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloflow.runtime import load
from hloflow.spec.errors import InputError
from hloflow.tasks.sources.transform.pipeline import read_model
from tests.pipeline import convert_directly, job_for, plan_for

W = np.random.default_rng(0).normal(size=(32, 32)).astype("f4")
X = np.random.default_rng(1).normal(size=(11, 32)).astype("f4")
FUNCTIONS = {
    "rows": lambda x: jnp.tanh(x @ W),
    "normalised": lambda x: x @ W - (x @ W).mean(0),
    "summed": lambda x: (x @ W).sum(0),
}
MODULE = """
func.func public @double(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.add %x, %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}
func.func public @square(%x: tensor<3xf32>) -> tensor<3xf32> {
  %0 = stablehlo.multiply %x, %x : tensor<3xf32>
  return %0 : tensor<3xf32>
}
"""


def save(path, function, *shapes, **jit):
    scope = jax.export.SymbolicScope()
    specs = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), "f4") for s in shapes]
    path.write_bytes(jax.export.export(jax.jit(function, **jit))(*specs).serialize())
    return path


def only(outputs):
    [array] = outputs.values()
    return array


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for name, function in FUNCTIONS.items():
        save(folder / f"{name}.jaxexport", function, "b, 32")
    return folder


@pytest.fixture(scope="module")
def bundle(exports, tmp_path_factory):
    dest = tmp_path_factory.mktemp("several") / "bundle"
    convert_directly(exports, dest, size="b=2,4")
    return dest


@pytest.mark.xdist_group("several")
class TestThreeFunctionsAtTwoSizes:
    def test_equal_weights_are_stored_and_held_once(self, bundle):
        loaded = load(bundle)
        assert (len(loaded.manifest.functions), loaded.manifest.weight_bytes) == (6, W.nbytes)
        before = sum(array.shape == W.shape for array in jax.live_arrays())
        for name in loaded.manifest.functions:
            loaded.run({"x": X[: loaded.manifest.functions[name].sizes["b"]]}, name)
        assert sum(array.shape == W.shape for array in jax.live_arrays()) - before == 1

    @pytest.mark.parametrize("count", [1, 3, 4, 11])
    def test_rows_that_are_apart_are_padded_and_divided(self, bundle, count):
        made = only(load(bundle).run({"x": X[:count]}, "rows"))
        np.testing.assert_allclose(made, FUNCTIONS["rows"](X[:count]), atol=1e-5, strict=True)

    def test_rows_that_affect_each_other_take_only_their_own_sizes(self, bundle):
        loaded = load(bundle)
        for count in (1, 3, 8):
            with pytest.raises(InputError, match="compiled for 2, 4: validation didn't show"):
                loaded.run({"x": X[:count]}, "normalised")
        made = only(loaded.run({"x": X[:2]}, "normalised"))
        np.testing.assert_allclose(made, FUNCTIONS["normalised"](X[:2]), atol=1e-5)

    def test_a_sum_is_padded_with_zeros_and_never_divided(self, bundle):
        loaded = load(bundle)
        made = only(loaded.run({"x": X[:3]}, "summed"))
        np.testing.assert_allclose(made, FUNCTIONS["summed"](X[:3]), atol=1e-4)
        with pytest.raises(InputError, match="can't be divided along b"):
            loaded.run({"x": X[:5]}, "summed")

    def test_every_size_is_validated_again_from_stored_values(self, bundle, hloflow):
        report = hloflow("validate", bundle, "--json").json
        assert {c["function"] for c in report["comparisons"]} == {*load(bundle).manifest.functions}

    def test_inspect_lists_each_size(self, bundle, hloflow):
        assert "summed@b=2" in hloflow("inspect", bundle).out

    @pytest.mark.slow
    def test_it_passes_against_its_source_and_exports_one_function(
        self, bundle, exports, hloflow, tmp_path
    ):
        assert hloflow("validate", bundle, "--against", exports).code == 0
        words = "export", bundle, tmp_path / "f.mlir", "--to=stablehlo", "--function=summed@b=2"
        assert hloflow(*words).code == 0 and "2x32xf32" in (tmp_path / "f.mlir").read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "--size NAME=1,8"),
        ({"size": "c=2"}, "--size doesn't give b"),
        ({"size": ["b=2", "t=4"]}, "--size names t"),
        ({"size": "b=2", "entry": "row"}, "Did you mean rows"),
        ({"size": ["b=1,2,3,4,5,6", "t=1,2,3,4,5,6"]}, "32"),
    ],
)
def test_sizes_and_entries_that_dont_fit_are_refused(exports, options, words):
    with pytest.raises((InputError, ValueError), match=words):
        plan_for(exports, **options)


def test_entry_chooses_among_a_modules_public_functions(tmp_path):
    (source := tmp_path / "m.mlir").write_text(MODULE)
    assert list(read_model(job_for(source)).functions) == ["double", "square"]
    assert list(read_model(job_for(source, entry="square")).functions) == ["square"]
    assert list(read_model(job_for(source, entry="square,double")).functions) == [
        "square",
        "double",
    ]


def test_a_donated_input_is_state(tmp_path):
    def step(total, x):
        return total + x @ W, total.sum()

    source = save(tmp_path / "m.jaxexport", step, "2, 32", "2, 32", donate_argnums=0)
    convert_directly(source, tmp_path / "b")
    loaded, total = load(tmp_path / "b"), np.ones((2, 32), "f4")
    session = loaded.stateful()
    for rows in (X[:2], X[2:4]):
        made = session.run({"x": rows})
    np.testing.assert_allclose(only(made), (X[:2] @ W).sum(), rtol=1e-4)
    np.testing.assert_allclose(session.read("total"), (X[:2] + X[2:4]) @ W, atol=1e-4)
    loaded.run({"total": total, "x": X[:2]})
    assert (total == 1).all()


@pytest.mark.slow
def test_users_inputs_go_to_the_size_that_they_fit(exports, tmp_path):
    np.savez(tmp_path / "in.npz", x=X[:2])
    given = {"inputs": tmp_path / "in.npz", "publish_inputs": True}
    made = convert_directly(exports, tmp_path / "b", size="b=2,4", entry="rows", **given)
    assert [c.function for c in made.validation.cases if c.name == "user's"] == ["rows@b=2"]


@pytest.mark.slow
def test_one_row_is_divided_only_if_rows_are_apart(exports, tmp_path):
    convert_directly(exports, tmp_path / "b", size="b=1")
    functions = load(tmp_path / "b").manifest.functions
    allowed = {name: each.dimensions[0].allows for name, each in functions.items()}
    assert allowed == {"normalised": None, "rows": "splitting", "summed": "padding"}


FACTORIES = {
    "jax": """
        import jax, numpy as np

        def build():
            params = {"w": np.random.default_rng(0).normal(size=(32, 32)).astype("f4")}
            x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 32"), "f4")
            return {
                "encode": (lambda params, x: x @ params["w"], {"x": x}, params),
                "restore": (lambda params, x: x @ params["w"].T, {"x": x}, params),
            }
    """,
    "torch": """
        import numpy as np, torch

        class Product(torch.nn.Module):
            def __init__(self, w, turned):
                super().__init__()
                self.w, self.turned = w, turned

            def forward(self, x):
                return x @ (self.w.T if self.turned else self.w)

        def build():
            w = np.random.default_rng(0).normal(size=(32, 32)).astype("f4")
            w, x = torch.nn.Parameter(torch.from_numpy(w)), torch.ones(3, 32)
            return {"encode": (Product(w, False), (x,)), "restore": (Product(w, True), (x,))}
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", FACTORIES)
def test_a_factory_returns_several_functions(tmp_path, kind):
    (tmp_path / "several.py").write_text(textwrap.dedent(FACTORIES[kind]))
    source, sizes = f"{tmp_path}/several.py:build", {"size": "b=1,4"} if kind == "jax" else {}
    assert convert_directly(source, tmp_path / "b", **sizes).weight_bytes == W.nbytes
    for name, weight in (("encode", W), ("restore", W.T)):
        made = only(load(tmp_path / "b").run({"x": X[:3]}, name))
        np.testing.assert_allclose(made, X[:3] @ weight, atol=1e-4)
    chosen = read_model(job_for(source, entry="restore", **sizes)).functions
    assert {name.partition("@")[0] for name in chosen} == {"restore"}


CALL_SIGNATURES = """
import numpy as np, tensorflow as tf
loaded, x = tf.saved_model.load("saved"), np.load("x.npy")
np.savez("y.npz", **{
    name: next(iter(call(x=x[: call.inputs[0].shape[0]]).values()))
    for name, call in loaded.signatures.items()
})
print(len(loaded.variables))
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="no tensorflow")
def test_a_savedmodel_has_a_signature_for_each_function_and_is_read_back(bundle, hloflow, tmp_path):
    assert hloflow("export", bundle, tmp_path / "saved", "--to=savedmodel").code == 0
    np.save(tmp_path / "x.npy", X)
    words = sys.executable, "-c", CALL_SIGNATURES
    ran = subprocess.run(words, cwd=tmp_path, check=True, capture_output=True, text=True)
    made = np.load(tmp_path / "y.npz")
    assert ran.stdout.split()[-1] == "1" and len(made) == 7
    for name, function in FUNCTIONS.items():
        np.testing.assert_allclose(made[name], function(X[:4]), atol=1e-4)
        np.testing.assert_allclose(made[f"{name}_b_2"], function(X[:2]), atol=1e-4)
    assert convert_directly(tmp_path / "saved", tmp_path / "b").weight_bytes == W.nbytes
    again = only(load(tmp_path / "b").run({"x": X[:2]}, "summed_b_2"))
    np.testing.assert_allclose(again, made["summed_b_2"], atol=1e-4)
