import shutil
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.options import Options
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.tensors.lazy import InlineTensor
from hloflow.tasks.operations.audit.against import validate_against
from hloflow.tasks.steps.validate.cases import make_cases
from tests.checkpoints import ARCHITECTURES, VOCABULARY, tiny_checkpoint
from tests.pipeline import convert_directly
from tests.tasks.steps.validate.small_export import X, export


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_honest_conversion_fails_over_ten_seeds(architecture, dtype, tmp_path):
    for seed in range(10):
        source = tiny_checkpoint(tmp_path / f"s{seed}", architecture, seed=seed)
        summary = convert_directly(
            source, tmp_path / f"b{seed}", dtype=dtype, seq_len=16, seed=seed
        )
        assert summary.validation.status == "passed"
        for function in Bundle.open(summary.dest).manifest.functions.values():
            assert len({stage.program for stage in function.stages}) <= 7


def test_generated_inputs_are_seeded_in_range_padded_and_reach_the_last_position(llama_bundle):
    functions = Bundle.open(llama_bundle).manifest.functions
    padded, unpadded = (case.inputs for case in make_cases(functions, Options()))
    assert unpadded["attention_mask"].all() and not padded["attention_mask"].all()
    assert padded["attention_mask"][0, -1] == 1
    assert (padded["input_ids"].min() >= 0, padded["input_ids"].max()) == (True, VOCABULARY - 1)
    again, other = (make_cases(functions, Options(seed=seed))[0].inputs for seed in (0, 1))
    assert (again["input_ids"] == padded["input_ids"]).all()
    assert (other["input_ids"] != padded["input_ids"]).any()


def test_inputs_that_give_only_nan_prove_nothing(tmp_path):
    source = export(lambda x: jnp.sqrt(x - 100), tmp_path / "m", X)
    with pytest.raises(ValidationError, match="--inputs"):
        convert_directly(source, tmp_path / "b")
    np.savez(tmp_path / "in.npz", arg0=X + 200)
    given = {"inputs": tmp_path / "in.npz", "publish_inputs": True}
    assert convert_directly(source, tmp_path / "b", **given).validation.cases


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_expected_outputs_decide(dtype, tmp_path):
    x = X.astype(jnp.dtype(dtype))
    source = export(lambda x: x * x + 1, tmp_path / "m", x)
    given = {"inputs": tmp_path / "in.npz", "expected": tmp_path / "out.npz"}
    np.savez(given["inputs"], arg0=x.astype("float32"))
    np.savez(given["expected"], out0=X * X + 1 + 0.2 * (X == 1))
    with pytest.raises(ValidationError, match="compared with --expected"):
        convert_directly(source, tmp_path / "b", **given)
    np.savez(given["expected"], logits=X)
    with pytest.raises(InputError, match="there is no output logits"):
        convert_directly(source, tmp_path / "b", **given)
    np.savez(given["expected"], out0=X * X + 1)
    assert convert_directly(source, tmp_path / "b", **given).validation.status == "passed"


def test_wrongly_decoded_constant_of_an_export_is_named(example, tmp_path):
    def misread(model):
        wrong = InlineTensor.of(model.weights["const2"].read().T)
        return replace(model, weights={**model.weights, "const2": wrong})

    with pytest.raises(ValidationError) as caught:
        convert_directly(example, tmp_path / "b", tamper=misread)
    assert (caught.value.details["first_failure"], caught.value.details["layer"]) == (
        "const2",
        "stage1",
    )


def test_bundle_of_an_export_fails_against_a_module_with_another_op(example, tmp_path):
    convert_directly(example, tmp_path / "b")
    head, _, tail = example.read_text().rpartition("stablehlo.tanh")
    (tmp_path / "other").write_text(f"{head}stablehlo.sine{tail}")
    with pytest.raises(ValidationError) as caught:
        validate_against(Bundle.open(tmp_path / "b"), str(tmp_path / "other"), Options())
    assert caught.value.details["first_failure"] == "stage2"
    shutil.rmtree(caught.value.details["reproducer"])


def test_failed_report_starts_with_its_model_its_verdict_and_its_targets(tmp_path):
    source = tiny_checkpoint(tmp_path / "checkpoint-40", layers=1)
    with pytest.raises(ValidationError) as caught:
        convert_directly(source, tmp_path / "b", rtol=0, atol=0, seq_len=8, forward_only=True)
    page = Path(caught.value.details["reproducer"], "report.html").read_text()
    first = page.split("<h2>")[0]
    assert "/checkpoint-40</h1>" in first and "step 40" in first
    assert "Validation failed at model.layers.0" in first and "run and failed" in first
    assert "compiled, not run" not in page and "0.0% of its bound" not in page
    assert "The largest error is in <b>model.embed_tokens" not in page


def test_report_keeps_names_from_the_model_as_text(tmp_path):
    name = "<img src=x onerror=alert(1)>"
    weight = np.eye(16, dtype="float32") + X[0]
    text = jax.jit(lambda x: x @ weight).lower(X).as_text().replace("@main", f'@"{name}"')
    (tmp_path / "m").write_text(text)
    convert_directly(tmp_path / "m", tmp_path / "b")
    page = (tmp_path / "b" / "reports" / "report.html").read_text()
    assert "&lt;img src=x" in page and "<img" not in page
    assert "<svg" in page and "http" not in page and "<script" not in page
