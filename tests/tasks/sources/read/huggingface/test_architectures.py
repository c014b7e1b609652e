from __future__ import annotations

import numpy as np
import pytest
import transformers

from hloflow.ir import mlir
from hloflow.spec.errors import InputError
from hloflow.storage import hub
from tests.architectures import OTHERS, ROPES
from tests.checkpoints import ARCHITECTURES, VOCABULARY, tiny_checkpoint
from tests.pipeline import oracle_of
from tests.tasks.sources.read.huggingface.running import (
    ask,
    assert_agrees_with_reference,
    assert_computes,
    example_inputs,
    plain_model,
    plain_output,
    read_model,
    run,
    worst_token,
)

QUICK = {("llama", "float32"), ("mixtral", "bfloat16")}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures_need_no_code_of_their_own(tmp_path, name):
    folder = tiny_checkpoint(tmp_path / "model", name, dtype="bfloat16", layers=2, **OTHERS[name])
    assert_agrees_with_reference(read_model(folder, tmp_path / "cache"))


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        pytest.param(name, dtype, marks=() if (name, dtype) in QUICK else pytest.mark.slow)
        for name in ARCHITECTURES
        for dtype in ("float32", "bfloat16", "float16")
    ],
)
def test_program_and_reference_give_what_transformers_gives(tmp_path, architecture, dtype):
    folder = tiny_checkpoint(tmp_path / "model", architecture, dtype=dtype, layers=2)
    model = read_model(folder, tmp_path / "cache")
    inputs = example_inputs(model)
    truth = plain_output(plain_model(folder, dtype).float(), inputs)
    np.testing.assert_array_equal(ask(model, inputs, wide=True)["logits"], truth)
    assert_agrees_with_reference(model)
    assert len(model.functions["forward"].layers) == (4 if architecture == "t5" else 2)
    if dtype != "float32":
        ours, theirs = run(model, inputs)["logits"], ask(model, inputs, wide=False)["logits"]
        assert ours.dtype.name == theirs.dtype.name == dtype
        noise = [np.median(abs(each.astype("f4") - truth)) for each in (ours, theirs)]
        assert noise[0] < 2 * noise[1]


_MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("ErgoForCausalLM", {}),  # It computes in float64.
        # Its model fills a buffer of each layer.
        ("FalconH1ForCausalLM", {**_MAMBA, "ssm_multipliers": [0.5, 2.0, 0.7, 1.5, 0.9]}),
    ],
)
def test_unusual_architectures_give_what_transformers_gives(tmp_path, name, config):
    folder = tiny_checkpoint(tmp_path / "model", name, layers=2, **config)
    assert_computes(read_model(folder, tmp_path / "cache"), plain_model(folder))


def test_a_buffer_that_loading_leaves_unset_is_refused(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaPreTrainedModel, "_init_weights", lambda *_: None)
    with pytest.raises(InputError, match=r"the buffer model\.rotary_emb\.inv_freq"):
        read_model(llama, tmp_path / "cache")


@pytest.mark.slow
@pytest.mark.parametrize("rope", ROPES)
def test_scaled_rope_is_exported(tmp_path, rope):
    parameters = {"rope_type": rope, "rope_theta": 100.0, **ROPES[rope]}
    folder = tiny_checkpoint(tmp_path / "model", layers=1, rope_parameters=parameters)
    assert_agrees_with_reference(read_model(folder, tmp_path / "cache"))


def test_function_has_transformers_names(tmp_path):
    model = read_model(tiny_checkpoint(tmp_path / "model", layers=2), tmp_path / "cache")
    function = model.functions["forward"]
    ids, mask = function.inputs
    assert (ids.name, ids.dtype, ids.shape, ids.limit) == (
        "input_ids",
        "int64",
        (2, 12),
        VOCABULARY,
    )
    assert (mask.name, mask.fill, mask.mask) == ("attention_mask", 1, True)
    assert [(out.name, out.shape) for out in function.outputs] == [("logits", (2, 12, VOCABULARY))]
    assert [layer.name for layer in function.layers] == ["model.layers.0", "model.layers.1"]
    assert model.buffers == {"model.rotary_emb.inv_freq"}
    with mlir.context():
        text = mlir.parse(function.module).operation.get_asm(enable_debug_info=True)
    assert "model.layers.1.mlp.up_proj" in text
    assert ".py" not in text


def test_experts_stored_one_by_one_are_never_copied_together(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "mixtral", layers=1)
    model = read_model(folder, tmp_path / "cache")
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in model.weights
    assert any("Every expert" in note for note in model.notes)
    with mlir.context():
        assert "tensor<4x96x32xf32>" not in str(mlir.parse(model.functions["forward"].module))


def test_length_beyond_learned_positions_is_refused(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "gpt2", layers=1)
    with pytest.raises(InputError, match=r"--seq-len 129 .* 128 positions"):
        read_model(folder, tmp_path / "cache", seq_len=129)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "distilbert/distilgpt2",
        "google-bert/bert-base-uncased",
        "google/vit-base-patch16-224",
        "google-t5/t5-small",
    ],
)
def test_real_model_agrees_with_transformers(tmp_path, name):
    url = hub.resolve(name)
    hub.download(url)
    model = read_model(url, tmp_path)
    inputs = example_inputs(model)
    actual, expected = run(model, inputs, wide=True), ask(model, inputs, wide=True)
    assert worst_token(actual["logits"], expected["logits"]) < 1e-4
    assert oracle_of(model).checksums() == {n: w.checksum() for n, w in model.weights.items()}
