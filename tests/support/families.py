"""A tiny config for each family, with windows and original contexts that a short text outruns."""

from support import models

ORIGINAL = 40
SHORT = {"original_max_position_embeddings": ORIGINAL, "rope_theta": 5000.0}
LONG_ROPE = SHORT | {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}
YARN = SHORT | {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "logits_scaling": 4.0,
}
GRANITE4 = GRANITE | {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 96,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GRANITE_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 32}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}

# Each has a model type, its settings, and a change of config.json that the checks must notice.
FAMILIES = {
    "mistral": ("mistral", {"sliding_window": 9}, {"sliding_window": None}),
    "ministral": ("ministral", ALTERNATING, {"sliding_window": 10}),
    "ministral3": (
        "ministral3",
        {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}, "max_position_embeddings": 160},
        {"rope_parameters": YARN | {"llama_4_scaling_beta": 0}},
    ),
    "phi3": (
        "phi3",
        {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": ORIGINAL},
        {"rope_parameters": LONG_ROPE | {"long_factor": LONG_ROPE["short_factor"]}},
    ),
    "gemma2": (
        "gemma2",
        {"sliding_window": 9, "query_pre_attn_scalar": 16, **CAPS},
        {"attn_logit_softcapping": None},
    ),
    "gemma3": (
        "gemma3_text",
        ALTERNATING | {"rope_parameters": GEMMA3_ROPE, "query_pre_attn_scalar": 16},
        {"rope_parameters": dict.fromkeys(GEMMA3_ROPE, GEMMA3_ROPE["full_attention"])},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}, {"no_rope_layers": [1, 1]}),
    "granite": ("granite", GRANITE, {"attention_multiplier": 0.25}),
    "granite4": ("granitemoehybrid", GRANITE4, {"position_embedding_type": "nope"}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}, {"norm_topk_prob": True}),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        EXPERTS | DELTA | {"shared_expert_intermediate_size": 48},
        {"num_experts_per_tok": 3},
    ),
    "granite-moe": ("granitemoe", GRANITE | GRANITE_EXPERTS, {"num_experts_per_tok": 2}),
    "granite4-moe": ("granitemoehybrid", GRANITE4 | GRANITE_EXPERTS, {"num_experts_per_tok": 1}),
    "dynamic": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 40},
        {"max_position_embeddings": 160},
    ),
}


def save_family(folder, name, **changes):
    model_type, config, _ = FAMILIES[name]
    return models.save_tiny_model(folder, model_type, pad_token_id=None, **config | changes)
