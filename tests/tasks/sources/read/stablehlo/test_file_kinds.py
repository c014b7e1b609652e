"""A file of each kind, made by the real tool, from source to a bundle that runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from hloflow.ir import mlir
from hloflow.runtime import load
from hloflow.runtime.targets.target import find_target
from hloflow.spec import dtypes
from hloflow.spec.errors import InputError
from hloflow.storage.bundle.reader import Bundle
from tests import exports
from tests.pipeline import convert_directly

PARAMETERS = exports.parameters()
X = np.linspace(-1, 1, 64, dtype="float32").reshape(8, 8)


def assert_converts(source, dest, **options):
    summary = convert_directly(source, dest, **options)
    assert (summary.stages, summary.programs) == (exports.LAYERS + 2, 3)
    loaded = load(dest)
    (ours,) = loaded(
        **{spec.name: exports.IDS for f in loaded.manifest.functions.values() for spec in f.inputs}
    ).values()
    np.testing.assert_allclose(
        ours, exports.transformer(PARAMETERS, exports.IDS)["logits"], atol=1e-4
    )


def program_text(bundle):
    opened = Bundle.open(bundle)
    with mlir.context():
        return "".join(str(mlir.parse(opened.program(key))) for key in opened.manifest.programs)


@pytest.mark.parametrize("kind", [*exports.ENCODINGS, "jax.export"])
def test_each_encoding_converts_with_one_program_for_its_layers(kind, tmp_path):
    function = exports.closed_over(exports.transformer, PARAMETERS)
    assert_converts(
        exports.write_module(tmp_path / "m", function, exports.IDS, kind=kind), tmp_path / "b"
    )


def test_scanned_model_runs_a_layer_at_a_time(tmp_path):
    function = exports.closed_over(exports.scanned_transformer, PARAMETERS)
    assert_converts(
        exports.write_module(tmp_path / "m", function, exports.IDS, kind="bytecode"),
        tmp_path / "b",
        store="zarr",
    )


@pytest.mark.parametrize(
    "form", ["safetensors", "npz", pytest.param("orbax", marks=pytest.mark.slow)]
)
def test_arguments_are_bound_from_a_checkpoint(form, tmp_path):
    source = exports.write_module(
        tmp_path / "m", exports.scanned_transformer, PARAMETERS, exports.IDS, kind="text"
    )
    paths = jax.tree_util.tree_leaves_with_path(PARAMETERS)
    flat = {jax.tree_util.keystr(path, simple=True, separator="."): array for path, array in paths}
    checkpoint = tmp_path / f"weights.{form}"
    if form == "orbax":
        import orbax.checkpoint

        with orbax.checkpoint.StandardCheckpointer() as checkpointer:
            checkpointer.save(checkpoint, PARAMETERS)
    elif form == "npz":
        np.savez(checkpoint, **flat)
    else:
        save_file(flat, checkpoint)
    assert_converts(source, tmp_path / "b", checkpoint=checkpoint)


@pytest.mark.slow
def test_jax2tf_saved_models_convert(tmp_path):
    folder = exports.write_saved_models(tmp_path)
    for name in ("variables", "inline"):
        assert_converts(folder / name, tmp_path / f"{name}-bundle")


def test_export_in_s3_converts(s3, tmp_path):
    function = exports.closed_over(exports.transformer, exports.parameters(layers=1))
    exports.write_module(tmp_path / "m", function, exports.IDS, kind="text")
    assert (
        convert_directly(f"{s3.upload(tmp_path, 'in')}/m", tmp_path / "b").validation.status
        == "passed"
    )


@pytest.mark.skipif(not find_target("tpu:v5e").installed, reason="no TPU compiler")
def test_pallas_kernel_converts_for_its_accelerator_only_unvalidated(tmp_path):
    source = exports.write_pallas_tpu_kernel(tmp_path / "m")
    with pytest.raises(InputError, match="--no-validate"):
        convert_directly(source, tmp_path / "b", target="tpu:v5e")
    with pytest.raises(InputError, match="tpu_custom_call, which cpu lacks"):
        convert_directly(source, tmp_path / "b", no_validate=True)
    summary = convert_directly(source, tmp_path / "b", target="tpu:v5e", no_validate=True)
    assert (summary.validation.status, summary.validation.targets) == (
        "skipped",
        {"tpu:v5e": "compiled, not run"},
    )


def test_composites_chlo_and_custom_calls_are_kept(tmp_path):
    @jax.jit
    def function(x):
        gelu = jax.lax.composite(jax.nn.gelu, name="my.gelu")
        y = jax.scipy.special.erf(gelu(x @ X))
        return jax.lax.top_k(jnp.linalg.cholesky(y @ y.T + 9 * jnp.eye(8)), 2)

    convert_directly(
        exports.write_module(tmp_path / "m", function, X, kind="text"), tmp_path / "b", stages=3
    )
    assert all(
        op in program_text(tmp_path / "b") for op in ('composite "my.gelu"', "chlo.erf", "lapack_")
    )
    for ours, theirs in zip(load(tmp_path / "b")(x=X).values(), function(X), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_bundle_with_a_host_callback_is_refused_at_run_time_and_does_not_crash(tmp_path):
    function = lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x) @ X  # noqa: E731
    convert_directly(
        exports.write_module(tmp_path / "m", function, X, kind="text"),
        tmp_path / "b",
        no_validate=True,
    )
    with pytest.raises(InputError, match="calls back to its host"):
        load(tmp_path / "b")(x=X)


@pytest.mark.parametrize("store", ["safetensors", "zarr"])
def test_every_kind_of_element_survives_from_constant_to_output(store, tmp_path):
    rng, constants = np.random.default_rng(0), []
    for name in (
        "bool",
        "int4",
        "uint2",
        "uint64",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2fnuz",
        "float4_e2m1fn",
        "complex128",
    ):
        constants.append(
            rng.integers(0, 3, (9, 15)).astype("float64").astype(dtypes.named(name).numpy)
        )
    with jax.enable_x64(True):
        source = exports.write_module(
            tmp_path / "m", lambda: [jax.lax.rev(c, [0]) for c in constants], kind="text"
        )
    assert convert_directly(source, tmp_path / "b", store=store, stages=3).weights == len(constants)
    for ours, constant in zip(load(tmp_path / "b")().values(), constants, strict=True):
        assert (ours.dtype, ours.tobytes()) == (constant.dtype, constant[::-1].tobytes())
