"""Models for each kind of attention: at sizes that no tile divides, and at published widths.

None chooses among experts, so that no near tie can hide a fault of attention, or pass for one.
"""

from transformers import AutoConfig

from tests.support.families import TINY

BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}
EVERY_EXPERT = {"num_local_experts": 2, "num_experts_per_tok": 2, "max_position_embeddings": 131072}
GEMMA4 = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "attention_k_eq_v": True} | BOTH_KINDS


def heads(count, kv_heads, **others):
    return {"num_attention_heads": count, "num_key_value_heads": kv_heads} | others


def latent(count, rank, own, shared, values, **others):
    sizes = {"kv_lora_rank": rank, "qk_nope_head_dim": own, "qk_rope_head_dim": shared, "v_head_dim": values}
    return {"model_type": "deepseek_v3", "first_k_dense_replace": 2} | heads(count, count) | sizes | others


AWKWARD = {
    "sinks": {"model_type": "gpt_oss", "sliding_window": 47} | BOTH_KINDS | EVERY_EXPERT | heads(6, 2, head_dim=24),
    "latent": latent(6, 48, 24, 16, 20, q_lora_rank=40),
    "latent with no query rank": latent(18, 40, 12, 8, 8, q_lora_rank=None, rope_interleave=False),
    "two sizes": GEMMA4 | heads(4, 2, head_dim=16, global_head_dim=48, num_global_key_value_heads=1, sliding_window=47),
    "shared": GEMMA4
    | heads(4, 2, head_dim=16, global_head_dim=32, num_global_key_value_heads=1, sliding_window=47)
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": BOTH_KINDS["layer_types"] * 2},
}
WIDE = {  # the attention of gpt-oss, GLM-4.7-Flash, DeepSeek-V3 and Gemma 4 26B
    "sinks": AWKWARD["sinks"] | heads(64, 8, head_dim=64, hidden_size=2880, sliding_window=128),
    "latent": latent(20, 512, 192, 64, 256, q_lora_rank=768, hidden_size=2048),
    "latent of 128 heads": latent(128, 512, 128, 64, 128, q_lora_rank=1536, hidden_size=1024),
    "two sizes": GEMMA4
    | heads(16, 8, head_dim=256, global_head_dim=512, num_global_key_value_heads=2)
    | {"hidden_size": 2816, "sliding_window": 1024},
}


def awkward_config(name, **changes):
    return AutoConfig.for_model(**TINY | {"intermediate_size": 48, "pad_token_id": 0} | AWKWARD[name] | changes)


def wide_config(name, **changes):
    rest = {"intermediate_size": 1024, "vocab_size": 4000, "pad_token_id": 0, "max_position_embeddings": 32768}
    return AutoConfig.for_model(**TINY | rest | WIDE[name] | changes)
