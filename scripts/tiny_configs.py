"""A full-size and a tiny config for any model type, made from transformers' defaults."""

import re
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from soar.models.kinds import is_multimodal

# Each applies to the types whose config has that field.
SIZES = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "ffn_dim": 96,
    "dff": 96,
    "word_embed_proj_dim": 32,
    "embedding_size": 32,
    "rotary_dim": 8,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 101,
    "hidden_size_per_layer_input": 8,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "shape_vocab_size": 101,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 9),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k"), 3),
    **dict.fromkeys(("moe_intermediate_size", "expert_ffn_hidden_size", "shared_expert_intermediate_size"), 48),
    **dict.fromkeys(("dense_intermediate_size", "shared_intermediate_size", "ffn_hidden_size"), 96),
    **dict.fromkeys(("first_k_dense_replace", "num_dense_layers", "num_dense_blocks", "moe_layer_start_index"), 1),
    "n_group": 3,
    "topk_group": 2,
    **dict.fromkeys(("linear_key_head_dim", "linear_head_dim", "mamba_d_state", "ssm_state_size", "state_size"), 16),
    **dict.fromkeys(("linear_value_head_dim", "mamba_d_head", "mamba_head_dim"), 32),
    **dict.fromkeys(("linear_num_value_heads", "linear_num_heads", "mamba_n_heads", "mamba_num_heads"), 4),
    **dict.fromkeys(("linear_num_key_heads", "mamba_n_groups", "n_groups"), 2),
    **dict.fromkeys(("mamba_dt_rank", "time_step_rank", "mamba_chunk_size"), 16),
    "mamba_d_ssm": 128,
    "moe_shared_expert_intermediate_size": 48,
}
# For the towers of other media, which text never reaches.
TOWER_SIZES = {"depth": 1, "num_heads": 4, "embed_dim": 64, "d_model": 64, "out_hidden_size": 64}
TOWER_SIZES |= {"encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 96}
WINDOW = 5
MAX_LAYERS = 4
ROTARY = {"rope_type": "default", "rope_theta": 1e4}
YARN = ROTARY | {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 32}
LATENT = {"head_dim": 8, "num_key_value_heads": 4, "qk_head_dim": 24}
M_ROPE = {"rope_parameters": ROTARY | {"mrope_section": [2, 3, 3]}}
SHARED_ATTENTION = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]}
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
NO_LAYER_INPUTS = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
# Where the defaults alone give no model, or one of another kind than the published ones.
PUBLISHED: dict[str, dict[str, Any]] = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROTARY}},
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 3},
    "gemma4_assistant": {"text_config": NO_LAYER_INPUTS},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2": {"full_attn_idxs": [2]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "lfm2_vl": {"text_config": {"model_type": "lfm2", "full_attn_idxs": [2]}},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp_text": INDEXER,
}
# Where other fields must follow SIZES.
TINY: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 101},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROTARY | {"mrope_section": [3, 3, 2]}}},
    "dory": {"n_input_layers": 1, "n_output_layers": 0},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_assistant": {"text_config": SIZES | NO_LAYER_INPUTS},
    "gemma4_unified_assistant": {"text_config": SIZES | NO_LAYER_INPUTS},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "minicpm3": {"scale_emb": 12.0},
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
    "kolibri1_1": {"index_num_heads": 2},
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "qwen3_vl_text"), M_ROPE),
    **dict.fromkeys(("glm4v_text", "glm_ocr_text", "paddleocr_vl_text", "cosmos3_edge_text"), M_ROPE),
    "glm4v_moe_text": {"rope_parameters": ROTARY | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "qwen4_exp_text": INDEXER,
    "xmod": {"default_language": "en_XX"},
    **dict.fromkeys(("zamba", "zamba2"), SHARED_ATTENTION),
}


def full_config(model_type: str) -> PreTrainedConfig:
    config = AutoConfig.for_model(model_type, **PUBLISHED.get(model_type, {}))
    if hasattr(config, "is_decoder") and not config.is_encoder_decoder:
        config.is_decoder = True
    return config


def tiny_config(model_type: str) -> PreTrainedConfig:
    """It has a layer of each kind that the full model has, and a window that short prompts pass."""
    return AutoConfig.for_model(model_type, **_changes(full_config(model_type)))


def _changes(full: PreTrainedConfig) -> dict[str, Any]:
    fields = full.to_dict() | {name: value for name, value in vars(full).items() if isinstance(value, list | int)}
    sizes = SIZES | (LATENT if fields.get("kv_lora_rank") else {})
    changes: dict[str, Any] = {
        name: size for name, size in sizes.items() if name in fields or name in full.attribute_map
    }
    for name in full.sub_configs:
        if (section := getattr(full, name)) is not None:
            is_text = section is full.get_text_config()
            changes[name] = (_changes if is_text else _tower)(section) | {"model_type": section.model_type}
    if is_multimodal(full):  # so that prompts have placeholders for media
        placeholders = [name for name in fields if re.fullmatch("(image|video|audio)_token_(id|index)", name)]
        changes |= {name: SIZES["vocab_size"] - 1 - number for number, name in enumerate(placeholders)}
    if "is_decoder" in fields:
        changes["is_decoder"] = True
    if fields.get("sliding_window"):
        changes["sliding_window"] = WINDOW
    changes |= _one_layer_of_each_kind(fields)
    return {full.attribute_map.get(name, name): value for name, value in changes.items()} | TINY.get(
        full.model_type, {}
    )


def _one_layer_of_each_kind(fields: dict[str, Any]) -> dict[str, Any]:
    """Shortens the settings that have a value for each layer."""
    depth = fields.get("num_hidden_layers")
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and len(value) == depth}
    kinds = [str(kind) for kind in zip(*lists.values(), strict=True)]
    layers = [kinds.index(kind) for kind in dict.fromkeys(kinds)][:MAX_LAYERS]
    if not layers:
        return {}
    layers *= 2 if len(layers) == 1 else 1
    shortened = {name: [value[layer] for layer in layers] for name, value in lists.items()}
    return shortened | {"num_hidden_layers": len(layers)}


def _tower(section: PreTrainedConfig) -> dict[str, Any]:
    fields = section.to_dict()
    return {
        name: size for name, size in (SIZES | TOWER_SIZES).items() if type(fields.get(name)) is int and fields[name]
    }
