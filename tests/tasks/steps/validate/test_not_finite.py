"""A trained model that gives NaN or infinity isn't published, whoever else gives them too."""

import shutil

import numpy as np
import pytest

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, ValidationError
from hloflow.storage.tensors.lazy import InlineTensor
from tests.checkpoints import tiny_checkpoint
from tests.pipeline import convert_directly
from tests.tasks.sources.read.huggingface.running import edit_weights
from tests.tasks.steps.validate.small_export import X, export

SMALL = {"seq_len": 16, "forward_only": True}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("gemma"), "gemma3", dtype="bfloat16", layers=2)
    norm = "model.layers.1.post_feedforward_layernorm.weight"
    edit_weights(folder, lambda tensors: tensors | {norm: tensors[norm] * 0 + 40000})
    return folder


@pytest.mark.parametrize("excuse", [None, *(pytest.param(e, marks=pytest.mark.slow) for e in "ia")])
def test_overflow_of_f16_names_the_layer_and_advises_bf16(gemma, tmp_path, excuse):
    np.savez(tmp_path / "in.npz", input_ids=np.arange(16)[None])
    more = {"i": {"inputs": tmp_path / "in.npz"}, "a": {"atol": 1e9}}.get(excuse, {})
    with pytest.raises(ValidationError, match=r"overflows float16.*--dtype bf16") as caught:
        convert_directly(gemma, tmp_path / "b", dtype="f16", **SMALL, **more)
    assert caught.value.details["layer"] == "model.layers.1"
    assert caught.value.details["passing_atol"] is None


@pytest.mark.slow
def test_the_same_model_converts_in_its_own_type(gemma, tmp_path):
    assert convert_directly(gemma, tmp_path / "b", **SMALL).validation.status == "passed"


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("model.layers.1.mlp.up_proj.weight", np.nan, {}),
        ("model.embed_tokens.weight", np.nan, {"no_validate": True}),
        ("model.norm.weight", -np.inf, {}),
    ],
)
def test_a_weight_that_is_not_a_number_is_named(
    llama, llama_bundle, tmp_path, name, value, options
):
    def spoil(tensors):
        tensors[name].view(-1)[3] = value
        return tensors

    edit_weights(shutil.copytree(llama, tmp_path / "m"), spoil)
    for source, more in ((tmp_path / "m", {}), (llama_bundle, {"checkpoint": tmp_path / "m"})):
        with pytest.raises(InputError, match=f"{name} holds (NaN|infinity)"):
            convert_directly(source, tmp_path / "b", seq_len=16, **options, **more)
        assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("dtype", dtypes.CASTABLE)
@pytest.mark.parametrize("sign", [1, -1])
def test_screening_agrees_with_numpy_at_the_edges_of_each_type(dtype, sign):
    import ml_dtypes

    from hloflow.tasks.sources.transform.screen import screened

    kind = dtypes.named(dtype).numpy

    def passes(value, name="w"):
        tensor = InlineTensor.of(np.array([0, -1, np.copysign(value, sign)]).astype(kind))
        try:
            return screened(tensor, name).checksum() == tensor.checksum()
        except InputError:
            return False

    assert passes(float(ml_dtypes.finfo(kind).max)) and passes(np.inf, "final_logits_bias")
    assert not passes(np.inf) and not passes(np.nan) and not passes(np.nan, "final_logits_bias")


def test_users_inputs_that_give_only_nan_prove_nothing_either(tmp_path):
    source = export(lambda x: (x - 100) ** 0.5, tmp_path / "m", X)
    np.savez(tmp_path / "in.npz", arg0=X)
    with pytest.raises(ValidationError, match="proves nothing"):
        convert_directly(source, tmp_path / "b", inputs=tmp_path / "in.npz")


def test_nan_in_an_exports_checkpoint_is_named_too(tmp_path):
    source = export(lambda x, w: x * w, tmp_path / "m", X, X)
    np.savez(tmp_path / "w.npz", scale=np.where(X > 0.99, np.nan, X))
    (tmp_path / "map.json").write_text('{"arg0": null, "arg1": "scale"}')
    with pytest.raises(InputError, match="scale holds NaN"):
        convert_directly(
            source, tmp_path / "b", checkpoint=tmp_path / "w.npz", mapping=tmp_path / "map.json"
        )
