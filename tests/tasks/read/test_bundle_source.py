import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hloflow.runtime import load
from hloflow.spec.errors import InputError, ValidationError
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly, tree


def test_store_changes_with_no_compile_and_back_to_the_same_bytes(
    llama_bundle, tmp_path, empty_cache
):
    summary = convert_directly(llama_bundle, tmp_path / "z", store="zarr")
    assert (summary.compiled, summary.store, summary.validation.status) == (0, "zarr", "passed")
    convert_directly(tmp_path / "z", tmp_path / "z", store="safetensors", overwrite=True)
    parts = ("programs", "weights", "executables", "reference")
    assert tree(tmp_path / "z", *parts) == tree(llama_bundle, *parts)


@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_swapped_weights_equal_a_fresh_conversion_with_no_export_or_compile(
    file, llama_bundle, tmp_path, empty_cache
):
    tuned = tiny_checkpoint(tmp_path / "tuned", dtype="bfloat16", seed=1)
    summary = convert_directly(llama_bundle, tmp_path / "new", checkpoint=tuned / file)
    assert summary.compiled == 0 and not empty_cache.exists()
    assert summary.validation.reference.startswith("transformers")
    convert_directly(tuned, tmp_path / "fresh", seq_len=16)
    parts = ("programs", "weights", "reference")
    assert tree(tmp_path / "new", *parts) == tree(tmp_path / "fresh", *parts)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": 2}, r"lacks model\.layers\.2"),
        ({"layers": 4}, "more layers"),
        ({"intermediate_size": 40}, r"is bfloat16\[40, 32\]"),
        ({"dtype": "float32"}, "is float32"),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, message, llama_bundle, tmp_path):
    other = tiny_checkpoint(tmp_path / "other", **{"dtype": "bfloat16", **change})
    with pytest.raises(InputError, match=message):
        convert_directly(llama_bundle, tmp_path / "new", checkpoint=other)


def test_checkpoint_of_another_config_fails_validation(llama, llama_bundle, tmp_path):
    config = shutil.copytree(llama, tmp_path / "other") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "relu"}))
    with pytest.raises(ValidationError, match=r"model\.layers\.0"):
        convert_directly(llama_bundle, tmp_path / "new", checkpoint=config.parent)


def test_weights_of_an_export_are_swapped_too(example, tmp_path):
    convert_directly(example, tmp_path / "old")
    new = {n: -w for n, w in load_file(next((tmp_path / "old").rglob("*.safetensors"))).items()}
    save_file(new, tmp_path / "new.safetensors")
    summary = convert_directly(
        tmp_path / "old", tmp_path / "new", checkpoint=tmp_path / "new.safetensors"
    )
    assert (summary.compiled, summary.validation.status) == (0, "passed")
    x = expected = np.ones((2, 16), "float32")
    for layer in range(3):
        expected = np.tanh(expected @ new[f"const{2 * layer}"] + new[f"const{2 * layer + 1}"])
    np.testing.assert_allclose(load(tmp_path / "new")(arg0=x)["out0"], expected, atol=1e-5)


def test_programs_of_a_bundle_cannot_be_reshaped(llama_bundle, tmp_path):
    with pytest.raises(InputError, match="--seq-len can't change"):
        convert_directly(llama_bundle, tmp_path / "new", seq_len=32)
