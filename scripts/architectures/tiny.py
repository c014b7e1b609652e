"""A tiny seeded model of any architecture, made by shrinking its default config."""

from __future__ import annotations

import copy
import re
from typing import Any

import torch
import transformers

from scripts.architectures.settings import SETTINGS

VOCABULARY, END = 128, 2
LAYERS = 2

_SIZES = {
    r".*vocab_size.*|vocabulary_size|.*_vocab": VOCABULARY,
    r"(hidden|embedding|embed|emb|model|attention_hidden)_(size|dim)|d_model|n_embd": 32,
    r"dim|d_embed|true_hidden_size|intra_bottleneck_size|pooler_hidden_size|d_latents": 32,
    r"hidden_size_global|adapter_.*(dim|size)|downsample_hidden_size": 32,
    r"word_embed_proj_dim|lru_width|(in|out)put_embedding_size|out_hidden_size|ple_embed_dim": 32,
    r"(qk_rope|qk_nope)_head_dim|rotary_dim": 8,
    r"index(er)?_head_dim|qk_head_dim": 16,
    r".*head_?dim|d_kv|d_head|dim_head|kv_channels|mamba_d_head|(attention_)?head_size": 16,
    r"index(er)?_(n|num)_heads": 8,
    r"index(er)?_kv_heads": 1,
    r"linear_num_value_heads|mamba_(n|num)_heads": 4,
    r".*heads?(_kv)?": 2,
    r".*(intermediate|ffn|ff|inner|ffn_hidden|mlp)_(size|dim).*|d_ff|n_inner|d_inner|dff": 48,
    r".*_rank|.*latent_size|hidden_size_per_layer_input": 16,
    r"mamba_d_ssm|.*lowrank": 64,
    r".*state_size|mamba_d_state": 8,
    r".*experts_per_tok(en)?|moe_topk|moe_k|top_k(_experts)?|moe_top_k|num_selected_experts": 2,
    r"(?!.*shared).*experts|zero_expert_num": 4,
    r"(mamba_)?n_groups?|topk_group|mamba_ngroups|o_groups|num_expert_group": 1,
    r"first_k_dense_replace|num_dense_layers|(moe_)?layer_start_index": 1,
    r".*sliding_window.*|attention_chunk_size|(attention_)?window_size": 24,
    r"index(er)?_(topk|budget)": 16,
    r"(mamba_)?chunk_size|block_size": 16,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"(attn|expert)_layer_period|full_attention_interval": 2,
    r"(attn|expert)_layer_offset": 1,
    r"hc_sinkhorn_iters|hc_mult": 2,
}
_DEPTH = re.compile(r"(n|num)(_hidden|_(de|en)coder)?_(layers?|blocks)|(de|en)coder_layers|depth")
_DERIVED = re.compile(r"_.*|per_layer_config|ignore_keys.*")
_TOKEN = re.compile(r".*token_(id|index)|(pad|bos|eos|unk|mask)_index")


def _shrunk(config: Any, own: dict[str, Any]) -> dict[str, Any]:
    fields = {n: v for n, v in vars(config).items() if not _DERIVED.fullmatch(n)}
    depth = getattr(config, "num_hidden_layers", None)
    lists = {n: v for n, v in fields.items() if isinstance(v, list | tuple) and len(v) == depth}
    kinds = [repr([v[i] for n, v in lists.items() if "type" in n]) for i in range(depth or 0)]
    firsts = {kinds.index(kind) for kind in kinds}
    kept = sorted(
        [*firsts, *(i for i in range(LAYERS) if i not in firsts)][: max(LAYERS, len(firsts))]
    )
    for name, value in fields.items():
        size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            text = "vision" not in name and "audio" not in name
            fields[name] = type(value)(**_shrunk(value, own if text else {}))
        elif name in lists:
            fields[name] = [
                size if size and type(value[i]) is int else value[i] for i in kept if i < len(value)
            ]
        elif _TOKEN.fullmatch(name) and value is not None:
            first = value[0] if isinstance(value, list | tuple) else value
            special = name.startswith(("pad", "bos", "eos"))
            fields[name] = first if first < 3 else END if special else VOCABULARY + first % 7
        elif type(value) is int and _DEPTH.fullmatch(name):
            fields[name] = min(value, len(kept) or LAYERS)
        elif type(value) is int and size is not None and value > 0:
            fields[name] = size if "head" in name else min(value, size)
    for name in fields.keys() & {"head_dim", "num_key_value_heads"}:
        fields[name] = fields[name] or (16 if name == "head_dim" else 2)
    if (
        0
        < (vars(config).get("num_key_value_heads") or 0)
        < vars(config).get("num_attention_heads", 0)
    ):
        fields["num_key_value_heads"] = 1
    if fields.get("qk_rope_head_dim") and vars(config).get("head_dim") == config.qk_rope_head_dim:
        fields["head_dim"] = fields["qk_rope_head_dim"]
    nested = any(
        isinstance(value, transformers.PreTrainedConfig)
        for n, value in fields.items()
        if "text" in n
    )
    return fields | ({} if nested else copy.deepcopy(own))


def tiny_model(model_class: Any, seed: int = 0, **settings: Any) -> Any:
    """In f32, with weights that all matter to its output."""
    config_class = model_class.config_class
    default = config_class()
    own = SETTINGS.get(default.get_text_config().model_type, {}) | settings
    if hasattr(default, "is_decoder") and model_class.can_generate():
        own["is_decoder"] = not default.is_encoder_decoder or default.is_decoder
    config = config_class(**_shrunk(default, own))
    with torch.device("meta"):
        size = sum(weight.numel() for weight in model_class(copy.deepcopy(config)).parameters())
    if size > 40_000_000:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(seed)
    model = model_class(config).float().eval()
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.is_floating_point()):
            noise = torch.randn(weight.shape)
            if weight.ndim < 2:
                start = weight.nan_to_num(0, 0, 0).clamp(-5, 5)
                weight.copy_(start + 0.2 * noise * (min(start.abs().mean(), 1) or 1))
            else:
                weight.copy_(noise / weight.shape[-1] ** 0.5)
    return model
