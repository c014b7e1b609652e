"""Tiny seeded checkpoints, saved by transformers itself."""

from __future__ import annotations

from pathlib import Path
from typing import Any

VOCABULARY = 96

_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
_DECODER = {
    **_ENCODER,
    "vocab_size": VOCABULARY,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WINDOWED = {**_DECODER, "sliding_window": 5}
_GEMMA = {**_WINDOWED, "query_pre_attn_scalar": 8}
_EXPERTS = {**_DECODER, "num_experts_per_tok": 2}

ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", _WINDOWED),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "gemma2": ("Gemma2ForCausalLM", _GEMMA),
    "gemma3": ("Gemma3ForCausalLM", {**_GEMMA, "sliding_window_pattern": 2}),
    "phi3": ("Phi3ForCausalLM", _DECODER),
    "mixtral": ("MixtralForCausalLM", {**_EXPERTS, "num_local_experts": 4}),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 24},
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        {
            "vocab_size": VOCABULARY,
            "n_embd": 32,
            "n_head": 4,
            "n_positions": 128,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
    ),
    "bert": (
        "BertForMaskedLM",
        {**_ENCODER, "vocab_size": VOCABULARY, "max_position_embeddings": 128},
    ),
    "vit": (
        "ViTForImageClassification",
        {**_ENCODER, "image_size": 16, "patch_size": 4, "num_labels": 10},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4},
    ),
}


def tiny_model(
    architecture: str = "llama", *, layers: int = 3, seed: int = 0, **config: Any
) -> Any:
    """An f32 model whose every weight matters to its output.

    transformers' own initialisation leaves norms at one, biases at zero and attention uniform,
    which would hide most faults. `architecture` may also be any model class's name.
    """
    import torch
    import transformers

    class_name, defaults = ARCHITECTURES.get(architecture, (architecture, _DECODER))
    model_class = getattr(transformers, class_name)
    depth = "num_layers" if architecture == "t5" else "num_hidden_layers"
    model = model_class(model_class.config_class(**{**defaults, depth: layers, **config}))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim == 1:
                centre = 1.0 if bool((weight == 1).all()) else 0.0
                weight.copy_(centre + 0.2 * noise)
            else:
                fan_in = weight[0].numel() if weight.ndim == 4 else weight.shape[-1]
                weight.copy_(noise / fan_in**0.5)
    return model.eval()


def tiny_checkpoint(
    folder: Path | str,
    architecture: str = "llama",
    *,
    dtype: str = "float32",
    layers: int = 3,
    seed: int = 0,
    max_shard_size: str = "1GB",
    **config: Any,
) -> Path:
    """Save a `tiny_model` in `folder`. A `max_shard_size` such as "40KB" gives indexed shards."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = tiny_model(architecture, layers=layers, seed=seed, **config)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    return Path(folder)
