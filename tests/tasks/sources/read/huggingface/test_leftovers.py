"""Every trained tensor is used, known not to matter, left out by name, or refused."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from hloflow.spec.errors import InputError
from tests.checkpoints import tiny_checkpoint, tiny_model
from tests.tasks.sources.read.huggingface.running import (
    assert_computes,
    edit_json,
    edit_weights,
    plain_model,
    read_model,
)


def with_extra(folder, *names):
    edit_weights(folder, lambda tensors: tensors | {name: torch.ones(4) for name in names})


def test_reward_model_as_fsdp_saves_it_gives_its_score(tmp_path, export_cache):
    settings = {"num_labels": 1, "tie_word_embeddings": True, "pad_token_id": 0}
    folder = tiny_checkpoint(tmp_path, "Qwen2ForSequenceClassification", layers=1, **settings)
    plain = plain_model(folder)
    edit_json(folder / "config.json", architectures=["FSDPQwen2ForSequenceClassification"])
    model = read_model(folder, export_cache)
    assert [output.shape for output in model.functions["forward"].outputs] == [(2, 1)]
    assert_computes(model, plain)


def test_layers_past_the_configs_count_are_refused_unless_named(llama, export_cache):
    edit_json(llama / "config.json", num_hidden_layers=1)
    with pytest.raises(InputError, match=r"(?s)model\.layers\.1\..*number of layers") as caught:
        read_model(llama, export_cache)
    assert "--leave-out 'model.layers.1.*'" in str(caught.value)
    with pytest.raises(InputError, match="self_attn"):
        read_model(llama, export_cache, leave_out=["*.mlp.*", "*norm*"])
    model = read_model(llama, export_cache, leave_out=["model.layers.1"])
    assert_computes(model, plain_model(llama))
    assert "--leave-out" in model.notes[0]


def test_only_what_cannot_change_the_answer_is_left_out_unasked(llama, clean_llama, export_cache):
    harmless = (
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "optimizer.state.0.exp_avg",
        "mtp.fc.weight",
        "model.layers.2.eh_proj.weight",
        "vision_tower.patch_embedding.weight",
    )
    with_extra(llama, *harmless, "v_head.weight", "model.layers.0.mlp.up_proj.bias")
    edit_json(llama / "config.json", num_nextn_predict_layers=1)
    with pytest.raises(InputError) as caught:
        read_model(llama, export_cache)
    assert caught.value.details["unused"] == ["model.layers.0.mlp.up_proj.bias", "v_head.weight"]
    model = read_model(llama, export_cache, leave_out=["v_head.*", "*.bias"])
    assert all(name in " ".join(model.notes) for name in harmless)
    assert_computes(model, plain_model(clean_llama))


def test_a_head_saved_beside_the_model_is_refused(llama, export_cache):
    save_file({"v_head.summary.weight": torch.ones(1, 32)}, llama / "value_head.safetensors")
    with pytest.raises(InputError, match=r"--leave-out value_head\.safetensors"):
        read_model(llama, export_cache)
    assert read_model(llama, export_cache, leave_out=["value_head.*"]).weights


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LLaMAForCausalLM", "FSDPLlamaForCausalLM", "Trainee", None])
def test_a_language_model_under_another_name_converts(llama, clean_llama, export_cache, name):
    edit_json(llama / "config.json", architectures=name and [name])
    assert_computes(read_model(llama, export_cache), plain_model(clean_llama))


@pytest.mark.slow
def test_a_class_that_the_weights_do_not_bear_out_is_refused(tmp_path, export_cache):
    folder = tiny_checkpoint(tmp_path, layers=1, tie_word_embeddings=True)
    edit_json(folder / "config.json", architectures=["LlamaBiEncoder"])
    with pytest.raises(InputError, match="Set architectures"):
        read_model(folder, export_cache)
    with_extra(folder, "score.weight")
    with pytest.raises(InputError, match=r"doesn't use: score\.weight"):
        read_model(folder, export_cache)


@pytest.mark.slow
def test_model_type_decides_as_it_does_for_an_auto_class(tmp_path, export_cache):
    folder = tiny_checkpoint(tmp_path, "mistral", layers=1)
    edit_json(folder / "config.json", architectures=["LlamaForCausalLM"])
    auto = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert_computes(read_model(folder, export_cache), auto)


@pytest.mark.slow
def test_the_heads_of_pre_training_are_left_out(tmp_path, export_cache):
    tiny_model("BertForPreTraining", layers=1).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["BertForMaskedLM"])
    model = read_model(tmp_path, export_cache)
    assert "cls.seq_relationship.weight" in model.notes[0]
    assert_computes(model, plain_model(tmp_path))
    with_extra(tmp_path, "classifier.weight")
    with pytest.raises(InputError, match=r"doesn't use: classifier\.weight"):
        read_model(tmp_path, export_cache)


@pytest.mark.slow
def test_the_weights_file_that_the_config_names_is_the_one_read(llama, tmp_path, export_cache):
    other = tiny_checkpoint(tmp_path / "other", layers=2, seed=1)
    (llama / "tuned.safetensors").write_bytes((other / "model.safetensors").read_bytes())
    edit_json(llama / "config.json", transformers_weights="tuned.safetensors")
    assert_computes(read_model(llama, export_cache), plain_model(other))
