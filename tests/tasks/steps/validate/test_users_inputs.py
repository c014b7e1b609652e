"""`--inputs` may be customers' words. They are checked early, and go no further than asked."""

import shutil
import stat
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.options import Options, parse
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import InlineTensor
from hloflow.tasks.operations.audit.against import validate_against
from tests.pipeline import convert_directly, job_for, tree
from tests.tasks.sources.read.huggingface.running import read_model

SECRET = np.random.default_rng(7).normal(size=(2, 16)).astype("float32")


@pytest.fixture
def inputs(tmp_path):
    np.savez(tmp_path / "in.npz", arg0=SECRET)
    return tmp_path / "in.npz"


def reveals(folder):
    return any(SECRET.tobytes() in content for content in tree(folder).values())


def test_they_are_validated_with_and_published_only_if_asked(example, inputs, tmp_path):
    summary = convert_directly(example, tmp_path / "b", inputs=inputs)
    assert [case.name for case in summary.validation.cases] == ["signed"]
    assert "user's" in (tmp_path / "b" / "reports" / "validation.json").read_text()
    assert not reveals(tmp_path / "b")
    convert_directly(example, tmp_path / "asked", inputs=inputs, publish_inputs=True)
    assert reveals(tmp_path / "asked")
    convert_directly(tmp_path / "asked", tmp_path / "copy", store="zarr")
    assert not reveals(tmp_path / "copy")


def test_a_factorys_examples_are_published_only_if_asked(tmp_path, inputs):
    (tmp_path / "model.py").write_text(
        "import jax.numpy as jnp, numpy as np\n"
        "def build():\n"
        f"    examples = (np.load({str(inputs)!r})['arg0'],)\n"
        "    return (lambda p, x: jnp.tanh(x @ p['w'])), examples, {'w': np.eye(16, dtype='f')}\n"
    )
    convert_directly(source := f"{tmp_path}/model.py:build", tmp_path / "b")
    assert not reveals(tmp_path / "b")
    convert_directly(source, tmp_path / "asked", publish_inputs=True)
    assert reveals(tmp_path / "asked")


@pytest.mark.slow
def test_a_failed_validation_leaves_its_reproducer_to_the_user_alone(
    example, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    bundle = Bundle.open(convert_directly(example, tmp_path / "b").dest)
    validate_against(bundle, str(example), Options())
    assert not list(tmp_path.glob("hloflow-*"))
    (tmp_path / "other").write_text(example.read_text().replace("tanh", "sine"))
    with pytest.raises(ValidationError) as later:
        validate_against(bundle, str(tmp_path / "other"), Options())

    def misread(model):
        wrong = InlineTensor.of(-model.weights["const0"].read())
        return replace(model, weights={**model.weights, "const0": wrong})

    with pytest.raises(ValidationError) as now:
        convert_directly(example, tmp_path / "c", tamper=misread)
    for caught in (later, now):
        folder = Path(caught.value.details["reproducer"])
        assert (folder / "inputs.safetensors").exists()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.slow
def test_a_bucket_gets_no_reproducer_that_holds_them(example, inputs, tmp_path, s3):
    np.savez(tmp_path / "out.npz", out0=np.zeros((2, 16), "float32"))
    with pytest.raises(ValidationError, match="--expected"):
        convert_directly(example, f"{s3.url}/b", inputs=inputs, expected=tmp_path / "out.npz")
    assert list(files.list_files(s3.url)) == [".hloflow-series/failed/b.json"]


def test_a_file_that_cannot_be_read_is_refused_before_the_source_is(llama, tmp_path):
    shutil.copy(llama / "config.json", tmp_path / "in.npz")
    with pytest.raises(InputError, match=r"in\.npz"):
        job_for(llama, inputs=tmp_path / "in.npz")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"input_id": [[1], [2]]}, "Did you mean input_ids"),
        ({"input_ids": [[1] * 13] * 2}, "--seq-len 13"),
        ({"input_ids": [[1], [96]]}, "between 0 and 95"),
    ],
)
def test_inputs_that_do_not_fit_are_refused_before_tracing(
    llama, tmp_path, monkeypatch, given, message
):
    monkeypatch.setattr("torch.export.export", lambda *_, **__: pytest.fail("traced"))
    np.savez(tmp_path / "in.npz", **given)
    with pytest.raises(InputError, match=message):
        read_model(llama, tmp_path, inputs=str(tmp_path / "in.npz"))


@pytest.mark.parametrize(
    "values",
    [
        {"seq_len": 10**9},
        {"batch": 10**9},
        {"batch": 60_000, "seq_len": 60_000},
        {"input_shape": "input_ids=100000x100000"},
        {"workers": 10**6},
    ],
)
def test_sizes_past_the_limits_are_refused_as_options(values):
    with pytest.raises(InputError, match=r"at most|from 1 to|less than or equal"):
        parse(Options, values)
