"""Sources that aren't checkpoints, where only the program says which weights are matrices."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from hloflow.runtime import load
from hloflow.spec.errors import InputError
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.tasks.operations.audit.against import validate_against
from tests import exports
from tests.exports import IDS, closed_over, parameters, write_module
from tests.pipeline import convert_directly

slow = pytest.mark.slow

FACTORIES = """
import numpy as np

def of_torch():
    import torch
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 40), torch.nn.ReLU(), torch.nn.Linear(40, 8)
    return torch.nn.Sequential(*layers).eval(), (torch.ones(2, 16),)

def of_jax():
    rng = np.random.default_rng(0)
    params = {"a": rng.standard_normal((16, 40), "f4"), "b": rng.standard_normal((40, 8), "f4")}
    return (lambda p, x: (x @ p["a"]).clip(0) @ p["b"]), (np.ones((2, 16), "f4"),), params
"""


def distance(ours, theirs):
    ours, theirs = (np.asarray(each, "f4") for each in (ours, theirs))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("model", "dtype", "options", "count"),
    [
        (exports.scanned_transformer, "f4", {"quantize": "int8", "group_size": 12}, 6),
        pytest.param(exports.transformer, "f4", {"quantize": "int4"}, 21, marks=slow),
        pytest.param(
            exports.transformer, "f4", {"quantize": "int8", "dtype": "bf16"}, 21, marks=slow
        ),
        pytest.param(exports.transformer, ml_dtypes.bfloat16, {"quantize": "fp8"}, 21, marks=slow),
        pytest.param(
            exports.scanned_transformer, "f4", {"quantize": "int4", "stages": 1}, 6, marks=slow
        ),
        pytest.param(
            exports.transformer, "f4", {"quantize": "int8", "tensor_parallel": 2}, 21, marks=slow
        ),
    ],
)
def test_matmul_weights_are_packed_and_the_embedding_is_not(tmp_path, model, dtype, options, count):
    function = closed_over(model, parameters(dtype))
    source = write_module(tmp_path / "m.mlir", function, IDS, kind="text")
    convert_directly(source, tmp_path / "b", **options)
    loaded = load(str(tmp_path / "b"))
    assert (len(loaded.manifest.packed), len(loaded.weights)) == (count, count + 1)
    [logits] = loaded.run({loaded.manifest.functions["main"].inputs[0].name: IDS}).values()
    most = 0.03 if options["quantize"] == "int8" else 0.4
    assert 0 < distance(logits, function(IDS)["logits"]) < most
    assert validate_against(Bundle.open(tmp_path / "b"), str(source), Options()).status == "passed"


def test_scales_run_along_the_summed_axes_however_a_weight_is_taken(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"a": (24, 3, 5), "b": (3, 5, 9), "c": (7, 9), "d": (2, 7, 6), "e": (2, 6, 6)}
    w = {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}

    def function(x):
        y = jnp.einsum("hdo,thd->to", w["b"], jnp.einsum("ti,ihd->thd", x, w["a"]))
        return jnp.einsum("it,tio->to", w["c"] @ y.T, w["d"])[..., None] * w["e"]

    x = rng.normal(size=(2, 24)).astype("f4")
    source = write_module(tmp_path / "m.mlir", function, x, kind="text")
    convert_directly(source, tmp_path / "b", quantize="int8")
    loaded = load(str(tmp_path / "b"))
    assert {each.shape: each.grid for each in loaded.manifest.packed.values()} == {
        (24, 3, 5): (15, 24),
        (3, 5, 9): (9, 15),
        (7, 9): (7, 9),
        (2, 7, 6): (2, 6, 7),
    }
    [made] = loaded.run({loaded.manifest.functions["main"].inputs[0].name: x}).values()
    assert distance(made, function(x)) < 0.02


@slow
def test_an_infinite_weight_is_named_and_can_be_left_as_it_is(tmp_path):
    good, odd = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("f4")
    odd[0, 0] = np.inf
    source = tmp_path / "m.mlir"
    write_module(source, lambda x: jnp.tanh(x @ good @ odd), good, kind="text")
    with pytest.raises(InputError, match="holds NaN or infinity") as refusal:
        convert_directly(source, tmp_path / "b", quantize="int8")
    spared = refusal.value.details["weight"]
    convert_directly(source, tmp_path / "b", quantize="int8", unquantized=spared)
    assert len(Bundle.open(tmp_path / "b").manifest.packed) == 1


@slow
@pytest.mark.parametrize("factory", ["of_torch", "of_jax"])
def test_a_model_from_python(tmp_path, factory):
    (tmp_path / "models.py").write_text(FACTORIES)
    convert_directly(f"{tmp_path}/models.py:{factory}", tmp_path / "b", quantize="int4")
    assert len(Bundle.open(tmp_path / "b").manifest.packed) == 2
