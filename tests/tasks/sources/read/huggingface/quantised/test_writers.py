"""What each quantiser does in its own way, planted in the fixtures as its source code does it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hloflow.spec.errors import InputError
from tests.checkpoints import ARCHITECTURES, tiny_checkpoint
from tests.pipeline import convert_directly, oracle_of
from tests.tasks.sources.read.huggingface.running import (
    ask,
    edit_json,
    edit_weights,
    example_inputs,
    plain_model,
    plain_output,
    read_model,
    run,
    worst_token,
)

FIXTURES = Path(__file__).parents[5] / "fixtures" / "quantised"
LAYER = "model.layers.0.mlp.down_proj"
WEIGHT = f"{LAYER}.weight"


@pytest.fixture
def changed(tmp_path):
    """A copy of a fixture with other settings, and with some tensors added or replaced."""

    def copy(name, tensors=lambda _: {}, **settings):
        folder = shutil.copytree(FIXTURES / name, tmp_path / name, dirs_exist_ok=True)
        scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_json(folder / "config.json", quantization_config=scheme | settings)
        edit_weights(folder, lambda own: own | tensors(own))
        return folder

    return copy


@pytest.fixture
def decoded(export_cache):
    """One weight, once the reference has been seen to decode it alike."""

    def decode(folder, **options):
        model = read_model(folder, export_cache, **options)
        weight = model.weights[WEIGHT].as_type("float32")
        assert weight.checksum() == oracle_of(model).checksums()[f"{WEIGHT}.values"]
        return weight.read()

    return decode


def inverted(tensors):
    return {key: 1 / scale for key, scale in tensors.items() if key.endswith("_scale_inv")}


def test_gptqmodels_fp8_scales_divide(changed, decoded):
    folder = changed(
        "fp8-blocks", inverted, weight_scale_semantics="inverse", weight_scale_method="block"
    )
    stored = load_file(folder / "model.safetensors")
    divisors = torch.kron(stored[f"{WEIGHT}_scale_inv"], torch.ones(32, 32))
    np.testing.assert_allclose(decoded(folder), stored[WEIGHT].float() / divisors, rtol=2e-7)


def test_weights_of_an_impossible_size_are_refused(changed, decoded):
    folder = changed("fp8-blocks", inverted)
    with pytest.raises(InputError, match=r"(?s)typically .* in size.*--allow odd-weights"):
        decoded(folder)
    assert np.abs(decoded(folder, allow=["odd-weights"])).max() > 1e5


def test_zero_points_of_the_other_version_are_refused(changed, decoded):
    with pytest.raises(InputError, match="so its zero points may mean something other"):
        decoded(changed("gptq-desc-act", checkpoint_format="gptq_v2"))


def from_eight_bits(change):
    """One 8-bit layer for the 4-bit fixture, which was rounded from the same weights."""
    eight = load_file(FIXTURES / "gptq-8" / "model.safetensors")
    own = {key: tensor for key, tensor in eight.items() if key.startswith(LAYER)}
    return lambda _: own | {f"{LAYER}.qzeros": change(own[f"{LAYER}.qzeros"])}


@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize(("release", "word"), [("5.6.12", 0x6F6F6F6F), ("7.3.2", 0x7F7F7F7F)])
def test_an_8_bit_layer_of_a_4_bit_model_has_its_own_zero_points(
    changed, decoded, release, word, sym
):
    folder = changed(
        "gptq",
        from_eight_bits(lambda zeros: torch.full_like(zeros, word)),
        dynamic={r"+:.*\.0\.mlp\.down_proj": {"bits": 8, "sym": sym}},
        meta={} if sym else {"quantizer": [f"gptqmodel:{release}"]},
    )
    np.testing.assert_array_equal(decoded(folder), decoded(FIXTURES / "gptq-8"))


def test_symmetric_zero_points_are_the_middle_code_or_are_refused(changed, decoded):
    key = f"{LAYER}.qzeros"
    second_version = changed("gptq", lambda own: {key: own[key] + 0x11111111})
    np.testing.assert_array_equal(decoded(second_version), decoded(FIXTURES / "gptq"))
    with pytest.raises(InputError, match=f"{key} holds zero points other than 8"):
        decoded(changed("gptq-desc-act", sym=True))


def biases(value):
    def beside_each(tensors):
        scales = ((key, t) for key, t in tensors.items() if key.endswith(".scales"))
        return {f"{key[:-7]}.bias": torch.full_like(t[0], value) for key, t in scales}

    return beside_each


def test_autogptqs_biases_of_zeros_are_left_out(changed, decoded):
    np.testing.assert_array_equal(decoded(changed("gptq", biases(0))), decoded(FIXTURES / "gptq"))


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("gptq", biases(0.5)),
        ("modelopt-nvfp4", lambda _: {f"{LAYER}.pre_quant_scale": torch.rand(96)}),
    ],
)
def test_leaving_out_a_part_of_a_layer_is_never_advised(changed, export_cache, name, tensors):
    with pytest.raises(InputError, match="change what they compute") as refusal:
        read_model(changed(name, tensors), export_cache)
    assert "--leave-out" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "key", "settings"),
    [("w4a16", f"{WEIGHT}_g_idx", {}), ("gptq", f"{LAYER}.g_idx", {"desc_act": True})],
)
def test_groups_of_minus_one_leave_the_columns_in_order(changed, decoded, name, key, settings):
    folder = changed(name, lambda _: {key: torch.full((96,), -1, dtype=torch.int32)}, **settings)
    np.testing.assert_array_equal(decoded(folder), decoded(FIXTURES / name))


@pytest.mark.parametrize("name", ["awq", "fp8-blocks", "gptq", "mxfp4", "nf4", "nvfp4", "w4a16"])
def test_an_unknown_setting_is_refused(changed, export_cache, name):
    with pytest.raises(InputError, match=r"--leave-out quantization_config\.hadamard_size\."):
        read_model(changed(name, hadamard_size=64), export_cache)


def test_an_unknown_setting_is_found_at_any_depth(changed, export_cache):
    with pytest.raises(InputError, match="may change what its codes stand for: shuffled"):
        read_model(changed("gptq", dynamic={"lm_head": {"shuffled": True}}), export_cache)
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "shuffled": True}
    with pytest.raises(InputError, match="may change what its codes stand for: shuffled"):
        read_model(changed("w4a16", config_groups={"a": {"weights": weights}}), export_cache)


def test_calibration_and_settings_that_are_named_change_nothing(changed, decoded):
    from transformers import GPTQConfig

    stock = GPTQConfig(bits=4, group_size=32, dataset="c4", model_seqlen=512).to_dict()
    folder = changed("gptq", **stock, iters=400, enable_norm_bias_tuning=True, later=None, own=3)
    np.testing.assert_array_equal(
        decoded(folder, leave_out=["quantization_config.own"]), decoded(FIXTURES / "gptq")
    )


def test_model_optimizers_own_file_of_settings_is_read(changed, decoded):
    folder = changed("modelopt-nvfp4")
    edit_json(folder / "config.json", quantization_config=None)
    own = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    settings = {"producer": {"name": "modelopt", "version": "0.23.0"}, "quantization": own}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    np.testing.assert_array_equal(decoded(folder), decoded(FIXTURES / "modelopt-nvfp4"))


def as_awq(weight, group=16):
    """AutoAWQ's tensors for a linear layer, and the values that they stand for."""
    blocks = weight.T.unflatten(0, (-1, group))
    scales = blocks.abs().amax(1, keepdim=True) / 7
    codes = (blocks / scales).round().int() + 8

    def words(rows):
        order = rows.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return (order << torch.arange(0, 32, 4)).sum(-1).int()

    zeros = words(torch.full_like(codes[:, 0], 8))
    parts = {"qweight": words(codes.flatten(0, 1)), "qzeros": zeros, "scales": scales[:, 0]}
    return parts, ((codes - 8) * scales).flatten(0, 1).T


@pytest.mark.parametrize(
    ("architecture", "activation", "after"),
    [
        ("GPTNeoXForCausalLM", "gpt_neox.layers.0.mlp.act", "dense_4h_to_h"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("BloomForCausalLM", "transformer.h.0.mlp.gelu_impl", "dense_4h_to_h"),
                ("FalconForCausalLM", "transformer.h.0.mlp.act", "dense_4h_to_h"),
                ("MptForCausalLM", "transformer.blocks.0.ffn.act", "down_proj"),
                ("Starcoder2ForCausalLM", "model.layers.0.mlp.act", "c_proj"),
            ]
        ),
    ],
)
def test_awqs_scaled_activations_are_divided(
    tmp_path, export_cache, monkeypatch, architecture, activation, after
):
    sizes = {"vocab_size": 96, "hidden_size": 32, "num_attention_heads": 4}
    monkeypatch.setitem(ARCHITECTURES, architecture, (architecture, sizes))
    wide = {"intermediate_size": 64, "num_key_value_heads": 4} if architecture[0] in "GS" else {}
    folder = tiny_checkpoint(tmp_path / "awq", architecture, layers=1, **wide)
    plain, path = plain_model(folder), f"{activation.rpartition('.')[0]}.{after}"
    weight = plain.get_submodule(path).weight.data
    divisors = torch.linspace(0.5, 3, weight.shape[1])
    parts, values = as_awq(weight * divisors)
    weight.copy_(values / divisors)
    own = {f"{path}.{key}": part.contiguous() for key, part in parts.items()}
    own[f"{activation}.scales"] = divisors
    edit_weights(folder, lambda t: {k: t[k] for k in t if k != f"{path}.weight"} | own)
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq", "group_size": 16})

    inputs = example_inputs(model := read_model(folder, export_cache))
    real, expected = inputs["attention_mask"] == 1, plain_output(plain, inputs)
    for found in (run(model, inputs), ask(model, inputs, wide=False)):
        assert worst_token(found["logits"][real], expected[real]) < 1e-5
    if architecture == "Starcoder2ForCausalLM":
        assert convert_directly(folder, tmp_path / "b", seq_len=16).validation.status == "passed"
