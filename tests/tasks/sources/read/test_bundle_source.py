import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hloflow.runtime import load
from hloflow.spec.errors import InputError, IntegrityError, ValidationError
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.store import write_recorded
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly, reseal, tree
from tests.tasks.sources.read.huggingface.running import edit_json, edit_weights
from tests.tokenizer import save_tokenizer


def test_store_changes_and_back_to_the_same_bytes(llama_bundle, tmp_path):
    summary = convert_directly(llama_bundle, tmp_path / "z", store="zarr")
    assert (summary.store, summary.validation.status) == ("zarr", "passed")
    back = convert_directly(tmp_path / "z", tmp_path / "z", store="safetensors", overwrite=True)
    assert back.compiled == 0  # The cache has them by now.
    parts = ("programs", "weights", "reference")
    assert tree(tmp_path / "z", *parts) == tree(llama_bundle, *parts)


@pytest.mark.parametrize("file", ["", pytest.param("model.safetensors", marks=pytest.mark.slow)])
def test_swapped_weights_equal_a_fresh_conversion_with_no_export(
    file, llama_bundle, tmp_path, empty_cache
):
    tuned = tiny_checkpoint(tmp_path / "tuned", dtype="bfloat16", seed=1)
    summary = convert_directly(llama_bundle, tmp_path / "new", checkpoint=tuned / file)
    assert not (empty_cache / "exports").exists()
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


def test_swapped_weights_bring_their_own_tokenizer_and_stop_tokens(llama, llama_bundle, tmp_path):
    tuned = shutil.copytree(llama, tmp_path / "tuned")
    save_tokenizer(tuned)
    edit_json(tuned / "generation_config.json", eos_token_id=9)
    for source, more in ((llama_bundle, {"checkpoint": tuned}), (tuned, {"seq_len": 16})):
        convert_directly(source, tmp_path / f"from-{source.name}", no_validate=True, **more)
    assert tree(tmp_path / "from-bundle", "assets") == tree(tmp_path / "from-tuned", "assets")
    edit_json(tuned / "config.json", hidden_act="relu")
    with pytest.raises(InputError, match="differs from the bundle's in hidden_act"):
        convert_directly(llama_bundle, tmp_path / "other", checkpoint=tuned, no_validate=True)


@pytest.mark.slow
def test_swapped_weights_with_a_head_that_the_bundle_lacks_are_refused(tmp_path):
    tied = tiny_checkpoint(tmp_path / "tied", layers=1, tie_word_embeddings=True)
    convert_directly(tied, tmp_path / "b", seq_len=8)
    untied = tiny_checkpoint(tmp_path / "untied", layers=1)
    with pytest.raises(InputError, match=r"uses lm_head\.weight"):
        convert_directly(tmp_path / "b", tmp_path / "c", checkpoint=untied)
    edit_weights(tied, lambda tensors: tensors | {"v.weight": tensors["model.norm.weight"] * 2})
    with pytest.raises(InputError, match=r"doesn't use: v\.weight"):
        convert_directly(tmp_path / "b", tmp_path / "c", checkpoint=tied)
    summary = convert_directly(tmp_path / "b", tmp_path / "c", checkpoint=tied, leave_out="v.*")
    assert summary.validation.status == "passed"


def test_swapped_weights_may_repeat_a_tied_weight_but_not_part_it(tmp_path):
    tied = tiny_checkpoint(tmp_path / "tied", layers=1, tie_word_embeddings=True)
    convert_directly(tied, tmp_path / "b", seq_len=8)
    edit_weights(tied, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    convert_directly(tmp_path / "b", tmp_path / "c", checkpoint=tied)
    assert tree(tmp_path / "c", "weights") == tree(tmp_path / "b", "weights")
    edit_weights(tied, lambda t: t | {"lm_head.weight": t["lm_head.weight"] * 2})
    with pytest.raises(InputError, match=r"uses lm_head\.weight, and the bundle's programs don't"):
        convert_directly(tmp_path / "b", tmp_path / "d", checkpoint=tied)


def test_machine_code_of_a_source_bundle_is_never_run_or_passed_on(example, tmp_path):
    bundle = Bundle.open(convert_directly(example, tmp_path / "old").dest)
    planted = {each.path: b"not to be loaded" for each in bundle.manifest.executables}
    reseal(bundle, files=bundle.manifest.files | write_recorded(bundle.root, planted))
    summary = convert_directly(bundle.root, tmp_path / "new", store="zarr")
    assert summary.validation.targets == {"cpu": "run and passed"}
    assert b"not to be loaded" not in tree(tmp_path / "new", "executables").values()


def test_a_program_under_anothers_name_is_refused(example, tmp_path):
    """It would be compiled into the cache as that other program."""
    bundle = Bundle.open(convert_directly(example, tmp_path / "old").dest)
    [(key, path), *_] = bundle.manifest.programs.items()
    other = {path: bundle.program(key) + b"\0"}
    reseal(bundle, files=bundle.manifest.files | write_recorded(bundle.root, other))
    with pytest.raises(IntegrityError, match="isn't the one of that digest"):
        convert_directly(bundle.root, tmp_path / "new")
