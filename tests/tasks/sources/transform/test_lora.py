"""Adapters are made, and merged for comparison, by PEFT itself."""

from __future__ import annotations

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hloflow.runtime import load
from hloflow.spec.errors import InputError
from hloflow.tasks.sources.reference.huggingface import deferred
from tests.adapters import save_adapter, train_adapter
from tests.checkpoints import VOCABULARY, tiny_checkpoint
from tests.pipeline import convert_directly, oracle_of
from tests.tasks.sources.read.huggingface.running import (
    ask,
    assert_agrees_with_reference,
    assert_computes,
    edit_json,
    example_inputs,
    plain_model,
    plain_output,
    read_model,
    worst_token,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": "all-linear"},
        {
            "target_modules": ["q_proj", "down_proj", "embed_tokens"],
            "use_rslora": True,
            "rank_pattern": {"down_proj": 2},
            "alpha_pattern": {"layers.1.self_attn.q_proj": 1},
            "modules_to_save": ["lm_head"],
        },
    ],
)
def test_adapter_folder_gives_the_merged_model(tmp_path, clean_llama, export_cache, config):
    merged = save_adapter(clean_llama, tmp_path, **config)
    assert_computes(read_model(tmp_path, export_cache), merged)


@pytest.mark.slow
def test_adapter_of_transposed_weights_is_merged(tmp_path, export_cache):
    base = tiny_checkpoint(tmp_path / "base", "gpt2", layers=1)
    merged = save_adapter(base, tmp_path / "adapter", target_modules=["c_attn", "c_proj"])
    assert_computes(read_model(tmp_path / "adapter", export_cache), merged)


def test_adapter_may_be_the_checkpoint_and_be_cast(tmp_path, clean_llama, export_cache):
    save_adapter(clean_llama, tmp_path)
    model = read_model(clean_llama, export_cache, checkpoint=str(tmp_path), dtype="f16")
    assert "merged into 4 weights" in model.notes[0]
    assert_agrees_with_reference(model)


def test_a_base_that_moved_is_named_with_checkpoint(tmp_path, clean_llama, export_cache):
    merged = save_adapter(clean_llama, tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(InputError, match="--checkpoint"):
        read_model(tmp_path, export_cache)
    assert_computes(read_model(tmp_path, export_cache, checkpoint=str(clean_llama)), merged)


@pytest.mark.parametrize(
    ("architecture", "targets", "config"),
    [
        ("llama", ["q_proj", "down_proj", "embed_tokens"], {"tie_word_embeddings": True}),
        pytest.param("gpt2", ["c_attn", "c_proj"], {}, marks=pytest.mark.slow),
        pytest.param("phi3", ["qkv_proj", "gate_up_proj", "lm_head"], {}, marks=pytest.mark.slow),
        pytest.param("vit", ["projection"], {}, marks=pytest.mark.slow),
    ],
)
def test_dora_gives_what_peft_computes(
    tmp_path, export_cache, monkeypatch, architecture, targets, config
):
    monkeypatch.setattr(deferred, "BLOCK_ELEMENTS", 500)
    base = tiny_checkpoint(tmp_path / "base", architecture, layers=1, **config)
    theirs = train_adapter(plain_model(base), tmp_path / "a", target_modules=targets, use_dora=True)
    assert_computes(read_model(tmp_path / "a", export_cache), theirs)
    edit_json(tmp_path / "a" / "adapter_config.json", use_dora=False)
    with pytest.raises(InputError, match="use_dora and its tensors disagree"):
        read_model(tmp_path / "a", export_cache)


BOTH = ["experts.down_proj", "experts.gate_up_proj"]
OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}


@pytest.mark.parametrize(
    ("architecture", "sizes", "config"),
    [
        ("mixtral", {}, {"target_parameters": BOTH, "alpha_pattern": {"down_proj": 2}}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("qwen3-moe", {}, {"target_parameters": [BOTH[1], "gate.weight"]}),
                ("qwen3-moe", {}, {"target_modules": "all-linear"}),
                ("GptOssForCausalLM", OSS, {"target_parameters": BOTH, "use_rslora": True}),
            ]
        ),
    ],
)
def test_adapter_of_fused_experts_gives_what_peft_computes(
    tmp_path, export_cache, architecture, sizes, config
):
    base = tiny_checkpoint(tmp_path / "base", architecture, layers=1, **sizes)
    config = {"target_modules": ["q_proj"], **config}
    theirs = train_adapter(plain_model(base), tmp_path / "adapter", **config)
    assert_computes(read_model(tmp_path / "adapter", export_cache), theirs)


@pytest.mark.slow
def test_adapter_from_before_experts_were_fused_gives_what_peft_loads(tmp_path, export_cache):
    base = tiny_checkpoint(tmp_path / "base", "mixtral", layers=1)
    names, factors = ["w1", "w2", "w3"], {}
    config = peft.LoraConfig(r=2, target_modules=names, base_model_name_or_path=str(base))
    config.save_pretrained(tmp_path / "a")
    for key, weight in load_file(base / "model.safetensors").items():
        if ".experts." in key:
            path = f"base_model.model.{key.removesuffix('.weight')}"
            factors[f"{path}.lora_A.weight"] = 0.1 * torch.randn(2, weight.shape[1])
            factors[f"{path}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 2)
    save_file(factors, tmp_path / "a" / "adapter_model.safetensors")
    theirs = peft.PeftModel.from_pretrained(plain_model(base), tmp_path / "a")
    assert_computes(read_model(tmp_path / "a", export_cache), theirs)


@pytest.mark.slow
def test_adapter_of_a_quantised_model_unpacks_only_what_it_changes(tmp_path):
    base = Path(__file__).parents[3] / "fixtures" / "quantised" / "nf4"
    like = tiny_checkpoint(tmp_path / "like", layers=2, hidden_size=64, head_dim=16)
    save_adapter(like, tmp_path / "a", target_modules=["q_proj"])
    convert_directly(tmp_path / "a", tmp_path / "b", checkpoint=base, forward_only=True, seq_len=8)
    packed = {name.split(".")[-2] for name in load(tmp_path / "b").manifest.packed}
    assert "k_proj" in packed and "q_proj" not in packed


def test_an_adapter_of_another_model_is_refused(tmp_path, clean_llama, export_cache):
    save_adapter(tiny_checkpoint(tmp_path / "deeper", layers=3), tmp_path / "adapter")
    with pytest.raises(InputError, match=r"layers\.2\..* the base model lacks"):
        read_model(clean_llama, export_cache, checkpoint=str(tmp_path / "adapter"))


def loaded_as(auto, base, **settings):
    torch.manual_seed(0)  # For the new head, and then the factors.
    return getattr(transformers, auto).from_pretrained(
        base, attn_implementation="eager", **settings
    )


@pytest.mark.parametrize(
    ("architecture", "task", "auto", "labels"),
    [
        ("llama", "SEQ_CLS", "AutoModelForSequenceClassification", 3),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("llama", "SEQ_CLS", "AutoModelForSequenceClassification", VOCABULARY),
                ("llama", "FEATURE_EXTRACTION", "AutoModel", 2),
                ("llama", None, "AutoModel", 2),
                ("bert", "TOKEN_CLS", "AutoModelForTokenClassification", 5),
                ("bert", "QUESTION_ANS", "AutoModelForQuestionAnswering", 2),
                ("t5", "SEQ_2_SEQ_LM", "AutoModelForSeq2SeqLM", 2),
            ]
        ),
    ],
)
def test_adapter_gives_the_model_of_its_own_task(
    tmp_path, export_cache, architecture, task, auto, labels
):
    base = tiny_checkpoint(tmp_path / "base", architecture, layers=1, pad_token_id=0)
    model = loaded_as(auto, base, num_labels=labels)
    trained = train_adapter(model, tmp_path / "adapter", task_type=task).merge_and_unload()
    assert_computes(read_model(tmp_path / "adapter", export_cache), trained)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("added_tokens", [0, 4])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["embed_tokens", "norm"]},
    ],
)
def test_adapter_of_embeddings_gives_what_peft_loads(
    tmp_path, export_cache, tied, added_tokens, config
):
    base = tiny_checkpoint(tmp_path / "base", layers=1, tie_word_embeddings=tied)
    models = plain_model(base), plain_model(base)
    for model in models:
        model.resize_token_embeddings(VOCABULARY + added_tokens, mean_resizing=False)
    train_adapter(models[0], tmp_path / "adapter", task_type="CAUSAL_LM", **config)
    theirs = peft.PeftModel.from_pretrained(models[1], tmp_path / "adapter")
    assert_computes(read_model(tmp_path / "adapter", export_cache), theirs)


@pytest.mark.slow
def test_adapter_of_convolutions_and_biases_is_merged(tmp_path, export_cache):
    base = tiny_checkpoint(tmp_path / "base", "vit", layers=1)
    config = {"target_modules": ["projection"], "bias": "all", "modules_to_save": ["classifier"]}
    trained = train_adapter(plain_model(base), tmp_path / "adapter", **config)
    assert_computes(read_model(tmp_path / "adapter", export_cache), trained)


@pytest.mark.slow
def test_bundle_of_a_classifier_adapter_validates(tmp_path):
    base = tiny_checkpoint(tmp_path / "base", layers=1, pad_token_id=0, dtype="bfloat16")
    model = loaded_as("AutoModelForSequenceClassification", base, num_labels=1)
    train_adapter(model, tmp_path / "adapter", task_type="SEQ_CLS")
    summary = convert_directly(tmp_path / "adapter", tmp_path / "b", seq_len=16)
    assert summary.validation.status == "passed"
    config = transformers.AutoConfig.from_pretrained(tmp_path / "b" / "assets")
    assert (config.architectures, config.num_labels) == (["LlamaForSequenceClassification"], 1)


@pytest.mark.parametrize(
    "setting", [{"init_lora_weights": "astra"}, {"kasa_config": {"beta": 1}}, {"use_later": True}]
)
def test_a_variant_that_is_not_known_to_be_plain_is_refused(
    tmp_path, clean_llama, export_cache, setting
):
    save_adapter(clean_llama, tmp_path)
    edit_json(tmp_path / "adapter_config.json", **setting)
    with pytest.raises(InputError, match=next(iter(setting))):
        read_model(tmp_path, export_cache)


@pytest.mark.parametrize(
    ("tied", "added_tokens", "tokens"),
    [
        (True, 0, [5, 3, 90]),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (False, 0, [5, 3, 90]),
                (True, 4, [VOCABULARY + 1, 7]),
                (False, 4, {"embed_tokens": [VOCABULARY], "lm_head": [VOCABULARY, 2]}),
                (True, 0, {"embed_tokens": [1, 2], "lm_head": [3]}),
                (True, 0, {"embed_tokens": [1, 2], "lm_head": [1, 2]}),
                (True, 0, {"lm_head": [3]}),
                (True, 4, {"embed_tokens": [VOCABULARY]}),
            ]
        ),
    ],
)
def test_trained_tokens_give_what_peft_loads(
    tmp_path, export_cache, monkeypatch, tied, added_tokens, tokens
):
    monkeypatch.setattr(deferred, "BLOCK_ELEMENTS", 1000)
    base = tiny_checkpoint(tmp_path / "base", layers=1, tie_word_embeddings=tied)
    models = plain_model(base), plain_model(base)
    for model in models:
        model.resize_token_embeddings(VOCABULARY + added_tokens, mean_resizing=False)
    train_adapter(models[0], tmp_path / "a", task_type="CAUSAL_LM", trainable_token_indices=tokens)
    theirs = peft.PeftModel.from_pretrained(models[1], tmp_path / "a")
    assert_computes(read_model(tmp_path / "a", export_cache), theirs)


def test_a_trained_token_that_the_base_lacks_is_refused(tmp_path, clean_llama, export_cache):
    save_adapter(clean_llama, tmp_path, trainable_token_indices=[3])
    edit_json(tmp_path / "adapter_config.json", trainable_token_indices=[VOCABULARY])
    with pytest.raises(InputError, match=f"token {VOCABULARY}, and .* has only {VOCABULARY} rows"):
        read_model(tmp_path, export_cache)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"target_modules": ["q_proj"]}, "v_proj, which its config doesn't target"),
        ({"layers_to_transform": [0]}, r"layers\.1\..* which its config doesn't target"),
        ({"exclude_modules": ["v_proj"]}, "v_proj, which its config doesn't target"),
        ({"r": 8}, r"lora_A.* is \[4, 32\], and its config makes that \[8, 32\]"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight"),
    ],
)
def test_tensors_that_peft_would_not_load_are_refused(
    tmp_path, clean_llama, export_cache, setting, message
):
    save_adapter(clean_llama, tmp_path)
    edit_json(tmp_path / "adapter_config.json", **setting)
    with pytest.raises(InputError, match=message):
        oracle_of(read_model(tmp_path, export_cache))


def test_a_square_weight_is_turned_only_where_peft_turns_it(tmp_path, clean_llama, export_cache):
    save_adapter(clean_llama, tmp_path, target_modules=["q_proj"])
    edit_json(tmp_path / "adapter_config.json", fan_in_fan_out=True)
    theirs = peft.PeftModel.from_pretrained(plain_model(clean_llama), tmp_path)
    assert_computes(read_model(tmp_path, export_cache), theirs)


def test_the_reference_takes_its_scale_from_peft(tmp_path, clean_llama, export_cache, monkeypatch):
    """As if a release of PEFT read the config otherwise than our reader does."""
    save_adapter(clean_llama, tmp_path)
    update_layer = peft.tuners.lora.LoraLayer.update_layer

    def doubled(layer, name, *arguments, **more):
        update_layer(layer, name, *arguments, **more)
        layer.scaling[name] *= 2

    monkeypatch.setattr(peft.tuners.lora.LoraLayer, "update_layer", doubled)
    theirs = peft.PeftModel.from_pretrained(plain_model(clean_llama), tmp_path)
    inputs = example_inputs(model := read_model(tmp_path, export_cache))
    assert worst_token(ask(model, inputs, wide=True)["logits"], plain_output(theirs, inputs)) < 1e-5


@pytest.mark.slow
def test_adapter_from_before_layers_were_renamed_is_merged(tmp_path, export_cache):
    base = tiny_checkpoint(tmp_path / "base", "mixtral", layers=1)
    weights, factors = load_file(base / "model.safetensors"), {}
    keys = [key for key in weights if key.endswith(("moe.gate.weight", "w1.weight"))]
    paths = [key.removesuffix(".weight") for key in keys]
    config = peft.LoraConfig(r=2, target_modules=paths, base_model_name_or_path=str(base))
    config.save_pretrained(tmp_path / "a")
    for key, path in zip(keys, paths, strict=True):
        a, b = 0.1 * torch.randn(2, weights[key].shape[1]), 0.1 * torch.randn(len(weights[key]), 2)
        factors |= {
            f"base_model.model.{path}.lora_{n}.weight": t for n, t in {"A": a, "B": b}.items()
        }
        weights[key] = weights[key] + config.lora_alpha / 2 * b @ a
    save_file(factors, tmp_path / "a" / "adapter_model.safetensors")
    by_hand = shutil.copytree(base, tmp_path / "merged")
    save_file(weights, by_hand / "model.safetensors", {"format": "pt"})
    assert_computes(read_model(tmp_path / "a", export_cache), plain_model(by_hand))
