"""A bundle with an open batch is exported with it, or refused with advice that works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloflow.spec.errors import ValidationError
from hloflow.spec.export import ExportOptions
from hloflow.tasks.operations.export.exporter import export
from tests.pipeline import convert_directly
from tests.tasks.operations.export.stock import TENSORFLOW, exported, needs, stock

W = np.random.default_rng(0).standard_normal((16, 8), np.float32)


def model(x):
    y = jnp.tanh(x @ W)
    return {"y": y - y.mean(0), "flat": y.reshape(-1)}


def open_bundle(folder, batch):
    shape = jax.export.symbolic_shape(f"{batch}, 16")
    artifact = jax.export.export(jax.jit(model))(jax.ShapeDtypeStruct(shape, "float32"))
    (folder / "m").write_bytes(artifact.serialize())
    convert_directly(folder / "m", folder / "bundle", target="none", no_validate=True)
    return folder / "bundle"


@needs("tensorflow")
def test_symbolic_batch_becomes_a_saved_model_with_an_open_batch(hloflow, tmp_path):
    exported(hloflow, open_bundle(tmp_path, "b"), tmp_path / "s", "savedmodel")
    for batch in (1, 7):
        x = np.random.default_rng(batch).standard_normal((batch, 16), np.float32)
        ours = stock(TENSORFLOW, tmp_path / "s", tmp_path, x=x)
        for name, theirs in model(x).items():
            np.testing.assert_allclose(ours[name], theirs, atol=1e-5)


def test_open_export_is_checked_at_sizes_that_it_accepts(tmp_path, monkeypatch, in_this_process):
    bundle, options = str(open_bundle(tmp_path, "4 * b")), ExportOptions(to="stablehlo")
    made = export(bundle, str(tmp_path / "m.mlir"), options)
    assert made.validation == "passed" and "size 4" in made.checked and "size 8" in made.checked
    monkeypatch.setattr("hloflow.ir.constants.literal", lambda _: "dense<0.5>")
    with pytest.raises(ValidationError, match="is off by"):
        export(bundle, str(tmp_path / "wrong.mlir"), options)


def test_format_that_needs_fixed_shapes_does_not_advise_what_made_the_bundle(hloflow, tmp_path):
    words = tmp_path / "m.mlir", "--to", "stablehlo", "--optimize"
    refused = hloflow("export", open_bundle(tmp_path, "b"), *words)
    assert refused.code == 2 and "--input-shape x=2x16" in refused.err
    assert "--target none" not in refused.err
