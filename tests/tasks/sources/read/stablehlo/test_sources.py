"""Each kind of source reads as a model that computes what the source does."""

from __future__ import annotations

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from hloflow.ir import mlir
from hloflow.runtime.xla import load_on_cpu
from hloflow.spec.errors import InputError
from hloflow.tasks.base.model import Model, Query
from tests import exports
from tests.exports import IDS, read_model, run_model
from tests.pipeline import oracle_of

PARAMS = exports.parameters()
INLINE = exports.closed_over(exports.transformer, PARAMS)


@pytest.fixture(scope="module")
def logits() -> np.ndarray:
    return np.asarray(jax.jit(INLINE)(IDS)["logits"])


def assert_faithful(model: Model, logits: np.ndarray) -> None:
    np.testing.assert_allclose(run_model(model, ids=IDS)["logits"], logits, atol=1e-5)
    (answer,) = oracle_of(model).answer([Query("main", {"ids": IDS}, wide=False)])
    np.testing.assert_allclose(answer["logits"], logits, atol=1e-5)


@pytest.mark.parametrize("kind", [*exports.ENCODINGS, "jax.export"])
def test_each_kind_of_file_is_told_by_content(
    kind: str, logits: np.ndarray, tmp_path: Path
) -> None:
    model = read_model(exports.write_module(tmp_path / "model.bin", INLINE, IDS, kind=kind))
    assert_faithful(model, logits)
    assert len(model.weights) == 2 + 5 * exports.LAYERS
    assert oracle_of(model).checksums() == {n: w.checksum() for n, w in model.weights.items()}
    assert model.functions["main"].inputs[0].limit == exports.VOCABULARY
    assert len(model.functions["main"].module) < 30_000


def test_unpickling_a_model_imports_no_framework(tmp_path: Path) -> None:
    model = read_model(exports.write_module(tmp_path / "m", INLINE, IDS, kind="text"))
    code = (
        "from hloflow.tasks.sources.reference.references import reference_for\n"
        "import pickle, sys; model = pickle.load(sys.stdin.buffer)\n"
        "[weight.read() for weight in model.weights.values()]; reference_for(model).description\n"
        "assert not {'jax', 'jaxlib', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(model), check=True)


def test_dynamic_dimensions_stay_or_are_fixed(logits: np.ndarray, tmp_path: Path) -> None:
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*b, t"), np.int32)
    path = exports.write_module(tmp_path / "m", INLINE, ids, kind="jax.export")
    function = read_model(path, min_lift_bytes=0).functions["main"]
    assert function.inputs[0].shape == (None, None)
    assert function.outputs[0].shape == (None, None, exports.VOCABULARY)
    assert_faithful(read_model(path, input_shape=["ids=2x8"], min_lift_bytes=0), logits)
    for shape, cause in (("ids=3x8", "accept"), ("ids=2", "doesn't fit"), ("id=2x8", "mean ids")):
        with pytest.raises(InputError, match=cause):
            read_model(path, input_shape=[shape])


def test_export_for_several_platforms_keeps_the_one_that_runs(tmp_path: Path) -> None:
    def model(x: jax.Array) -> jax.Array:
        return jax.lax.platform_dependent(x, cpu=lambda x: x + 1, tpu=lambda x: x + 2)

    exported = jax.export.export(jax.jit(model), platforms=["tpu", "cpu"])(np.float32(0))
    (tmp_path / "m").write_bytes(exported.serialize())
    assert run_model(read_model(tmp_path / "m"), x=np.float32(0))["out0"] == 1
    for_tpu = read_model(tmp_path / "m", target=["tpu:v5e"], no_validate=True)
    assert run_model(for_tpu, x=np.float32(0))["out0"] == 2
    with mlir.context():
        assert "stablehlo.case" not in str(mlir.parse(for_tpu.functions["main"].module))


def test_argument_that_jax_dropped_is_no_input(tmp_path: Path) -> None:
    x = np.ones(3, np.float32)
    path = exports.write_module(tmp_path / "m", lambda a, b, c: a - c, x, x, x, kind="jax.export")
    assert [spec.name for spec in read_model(path).functions["main"].inputs] == ["a", "c"]


def test_pallas_kernel_is_kept_and_its_weight_lifted(tmp_path: Path) -> None:
    model = read_model(exports.write_pallas_tpu_kernel(tmp_path / "m"))
    assert [weight.shape for weight in model.weights.values()] == [(128, 128)]
    with mlir.context():
        assert "@tpu_custom_call" in str(mlir.parse(model.functions["main"].module))


def test_effects_are_kept_and_shardings_for_one_device_are_not(tmp_path: Path) -> None:
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("model",))
    split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(None, "model"))

    def model(x: jax.Array) -> jax.Array:
        jax.debug.print("{}", x, ordered=True)
        return jax.lax.with_sharding_constraint(x @ PARAMS["head"], split)

    x = PARAMS["embed"]
    read = read_model(exports.write_module(tmp_path / "m", model, x, kind="text"))
    function = read.functions["main"]
    assert [spec.name for spec in function.inputs] == ["token0", "x"]
    assert list(read.weights) == ["const0"]
    with mlir.context():
        text = str(mlir.parse(function.module))
    assert "callback" in text and "sdy.mesh" not in text and "sdy.sharding_constraint" not in text
    assert "callback0" in read.notes[0]


@pytest.fixture(scope="module")
def saved_models(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return exports.write_saved_models(tmp_path_factory.mktemp("saved"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["variables", "captured", "inline", "dynamic", "platforms"])
def test_jax2tf_saved_model_is_read(name: str, saved_models: Path, logits: np.ndarray) -> None:
    model = read_model(saved_models / name, input_shape=["ids=2x8"] * (name == "dynamic"))
    assert_faithful(model, logits)
    if name == "variables":
        assert (model.weights["params/blocks/q"].read() == PARAMS["blocks"]["q"]).all()
        assert oracle_of(model).checksums() == {n: w.checksum() for n, w in model.weights.items()}


@pytest.mark.slow
def test_saved_model_with_tensorflow_ops_is_refused_by_name(saved_models: Path) -> None:
    with pytest.raises(InputError, match="TensorFlow's Abs op"):
        read_model(saved_models / "mixed")
    with pytest.raises(InputError, match=r"no signature other.*serving_default"):
        read_model(saved_models / "inline", entry="other")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"],
)
def test_truncated_saved_model_is_refused(name: str, saved_models: Path, tmp_path: Path) -> None:
    copy = shutil.copytree(saved_models / "variables", tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:300])
    with pytest.raises(InputError, match="truncated"):
        read_model(copy)


def test_elixir_nx_module_keeps_its_64_bits() -> None:
    model = read_model(exports.shared("exports") / "nx_exla.mlir")
    inputs = {"arg0": np.array([1 << 40, -3]), "arg1": np.array([5, 7])}
    a, b = inputs.values()
    assert (run_model(model, **inputs)["out0"] == a * b + (a - b)).all()
    (answer,) = oracle_of(model).answer([Query("main", inputs, wide=False)])
    assert (answer["out0"] == a * b + (a - b)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "root", "limits"),
    [("searchless_chess_9m", "params", [1968]), ("pt_bert", "states", [30522, 2, None])],
)
def test_published_export_matches_stock_xla(
    name: str, root: str, limits: list[int | None], tmp_path: Path
) -> None:
    path = exports.shared("exports") / f"{name}.mlir.bc"
    random = np.random.default_rng(0)
    arrays = {
        spec.name: random.standard_normal(spec.shape, np.float32) * np.float32(0.05)
        if spec.dtype == "float32"
        else random.integers(0, 2, spec.shape, np.int32)
        for spec in read_model(path).functions["main"].inputs
    }
    weights = {
        key.replace("'", "").replace("[", ".").replace("]", "").removeprefix(f"{root}."): array
        for key, array in arrays.items()
        if key.startswith(root)
    }
    save_file(weights, tmp_path / "weights")
    model = read_model(path, checkpoint=tmp_path / "weights")
    assert model.weights.keys() >= weights.keys()
    assert [spec.limit for spec in model.functions["main"].inputs] == limits
    stock = load_on_cpu(path.read_bytes()).on_host(list(arrays.values()))
    for ours, theirs in zip(run_model(model, **arrays).values(), stock, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("step", [24, pytest.param(1, marks=pytest.mark.slow)])
def test_corpus_lifted_gives_its_stated_results(step: int) -> None:
    for path in sorted(exports.shared("corpus").glob("*.mlir"))[::step]:
        model, stated = read_model(path, min_lift_bytes=0), np.load(path.with_suffix(".npz"))
        (answer,) = oracle_of(model).answer([Query("main", {}, wide=False)])
        for found in (run_model(model), answer):
            for name, array in found.items():
                inexact = stated[name].dtype.kind in "fc"
                tolerance = (2e-2 if array.itemsize == 2 else 1e-4) * inexact
                np.testing.assert_allclose(
                    array.astype(stated[name].dtype),
                    stated[name],
                    tolerance,
                    tolerance,
                    err_msg=path.name,
                )
