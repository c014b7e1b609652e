"""LoRA adapters, written by PEFT."""

import peft
import torch

from tests.tasks.sources.read.huggingface.running import (
    plain_model,
)


def save_adapter(base, folder, **config):
    """Returns the merged model."""
    return train_adapter(plain_model(base), folder, **config).merge_and_unload().eval()


def train_adapter(model, folder, **config):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **config))
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    return model.eval()
