"""Adapters are made, and merged for comparison, by PEFT itself."""

from __future__ import annotations

import peft
import pytest
import torch

from hloflow.spec.errors import InputError
from tests.checkpoints import tiny_checkpoint
from tests.tasks.read.pytorch.running import (
    assert_agrees_with_reference,
    assert_computes,
    edit_json,
    plain_model,
    read_model,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(base, folder, **config):
    """Returns the merged model."""
    model = peft.get_peft_model(plain_model(base), peft.LoraConfig(r=4, lora_alpha=6, **config))
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    return model.merge_and_unload().eval()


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


def test_an_adapter_that_is_not_a_plain_sum_is_refused(tmp_path, clean_llama, export_cache):
    save_adapter(clean_llama, tmp_path, use_dora=True)
    with pytest.raises(InputError, match="use_dora"):
        read_model(tmp_path, export_cache)


def test_an_adapter_of_another_model_is_refused(tmp_path, clean_llama, export_cache):
    save_adapter(tiny_checkpoint(tmp_path / "deeper", layers=3), tmp_path / "adapter")
    with pytest.raises(InputError, match=r"layers\.2\..* the base model lacks"):
        read_model(clean_llama, export_cache, checkpoint=str(tmp_path / "adapter"))
