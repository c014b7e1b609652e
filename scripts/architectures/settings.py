"""For each model type, what shrinking by name gets wrong, or its default config leaves unset."""

from typing import Any

_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"]}
_SHARED_BLOCKS = {
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "num_hidden_layers": 3,
    "attention_hidden_size": 64,
}
_ONE_CODEBOOK = {"num_codebooks": 1, "pad_token_id": 0}
_MROPE = {"rope_theta": 1e4, "rope_type": "default", "mrope_section": [2, 3, 3]}

SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 2, "decoder_layers": 2},
    "blt": {"num_hidden_layers": 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "hidden_size": 32, "moe_num_experts": 4},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {
        "partial_rotary_factor": 0.5,
        "rope_parameters": None,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    },
    "dory": {
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 1),
        "num_hidden_layers": 3,
        "layer_types": None,
    },
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "esm": {"vocab_size": 128, "pad_token_id": 1, "mask_token_id": 2},
    "esmc": {"vocab_size": 128},
    "funnel": {"block_sizes": [1, 1], "block_repeats": [1, 1]},
    "gpt_neo": {"window_size": 256},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1, "L_cycles": 1},
    "kolibri1_1": {
        **dict.fromkeys(("index_layers", "kv_source_layers", "layer_types")),
        **dict.fromkeys(("index_num_local_tokens", "index_num_sink_tokens"), 4),
        "index_compression": 4,
        "index_pool_size": 64,
        "index_num_heads": 2,
        "num_hidden_layers": 10,
    },
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4, "rope_parameters": None, "head_dim": 24},
    "musicgen_decoder": _ONE_CODEBOOK,
    "musicgen_melody_decoder": _ONE_CODEBOOK,
    "qwen4_exp_text": {
        "indexer_n_heads": 8,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "qwen4_moe_text": {
        **dict.fromkeys(("heads_per_ngram", "eos_token_id", "split_ngram_parts"), 2),
        "ple_layer_ids": [1],
        "number_of_conv_states": 3,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCKS,
    "zamba2": {
        **_SHARED_BLOCKS,
        "hybrid_layer_ids": [1, 2],
        "n_mamba_heads": 4,
        "attention_head_dim": 32,
        "kv_channels": 16,
    },
}
