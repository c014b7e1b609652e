"""Configs of the less common architectures, and of each kind of RoPE."""

ROPES = {
    "linear": {"factor": 2.0},
    "dynamic": {"factor": 2.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 64},
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    "longrope": {
        "factor": 32.0,
        "short_factor": [1.0, 1.1, 1.2, 1.3],
        "long_factor": [2.0, 3.0, 4.0, 5.0],
        "original_max_position_embeddings": 8,
    },
}

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}

OTHERS = {
    "BartForConditionalGeneration": {
        "pad_token_id": 0,
        "decoder_layers": 2,
        "decoder_attention_heads": 4,
    },
    "BloomForCausalLM": {},
    "CohereForCausalLM": {},
    "DeepseekV3ForCausalLM": {
        **_EXPERTS,
        **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim"), 8),
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 8),
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
    },
    "GPTJForCausalLM": {"rotary_dim": 4},
    "GPTNeoXForCausalLM": {},
    "GptOssForCausalLM": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "OPTForCausalLM": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "PhiForCausalLM": {},
    "Qwen2MoeForCausalLM": {**_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "RobertaForMaskedLM": {"pad_token_id": 1},
}
