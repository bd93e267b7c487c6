"""Models with random weights that make faults visible, and transformers as their oracle."""

import torch
from transformers import AutoConfig

from soar.models.kinds import auto_class

TINY = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": 101,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {"num_key_value_heads": 2, "intermediate_size": 96},
    "qwen2": {"num_key_value_heads": 1, "intermediate_size": 80, "tie_word_embeddings": True},
    "qwen3": {"num_key_value_heads": 2, "intermediate_size": 96, "head_dim": 32},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 96},
}
GROUPED = {"intermediate_size": 96, "pad_token_id": 0, "num_key_value_heads": 2}
SIZED = GROUPED | {"head_dim": 16}
WINDOW = {"sliding_window": 5}
BOTH_KINDS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
MORE_FAMILIES = {  # as changes for `tiny_config`, with each family's own features switched on
    "mistral": SIZED | WINDOW,
    "gemma": GROUPED | {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1},
    "gemma2": SIZED | BOTH_KINDS | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": SIZED | BOTH_KINDS,
    "phi": GROUPED | {"qk_layernorm": True},
    "phi3": GROUPED | WINDOW | {"hidden_size": 192, "num_attention_heads": 2, "partial_rotary_factor": 0.75},
    "olmo2": GROUPED,
    "granite": GROUPED | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    "smollm3": GROUPED | {"no_rope_layers": [1, 0]},
    "cohere": GROUPED | {"use_qk_norm": True, "logit_scale": 0.5},
    "starcoder2": GROUPED | WINDOW,
    "stablelm": GROUPED | {"qk_layernorm": True, "use_parallel_residual": True},
    "glm4": SIZED,
}
ROUTED = GROUPED | {"intermediate_size": 48, "num_experts_per_tok": 3}
ROUTED_IN_GROUPS = GROUPED | {
    "moe_intermediate_size": 48,
    "n_routed_experts": 9,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
}
GEMMA4_EXPERTS = (
    SIZED
    | BOTH_KINDS
    | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 48}
    | {"global_head_dim": 32, "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 101}
)
EXPERT_FAMILIES = {  # likewise, with an odd number of experts. What follows a colon names a variant.
    "mixtral": ROUTED | {"num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen2_moe": ROUTED | {"num_experts": 7, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 80},
    "qwen3_moe": ROUTED | {"num_experts": 7, "moe_intermediate_size": 48, "head_dim": 32, "norm_topk_prob": True},
    "olmoe": ROUTED | {"num_experts": 7},
    "granitemoe": ROUTED | {"num_local_experts": 7, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    "gpt_oss": ROUTED | BOTH_KINDS | {"num_local_experts": 7, "head_dim": 16, "max_position_embeddings": 131072},
    "glm4_moe": ROUTED_IN_GROUPS | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": ROUTED_IN_GROUPS | LATENT | {"n_group": 1, "topk_group": 1, "v_head_dim": 48},
    "deepseek_v3": ROUTED_IN_GROUPS | LATENT,
    "gemma4_text": GEMMA4_EXPERTS
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    "gemma4_text:shared": GEMMA4_EXPERTS
    | {"num_hidden_layers": 4, "layer_types": BOTH_KINDS["layer_types"] * 2}
    | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8},
}


def tiny_config(family, **changes):
    return AutoConfig.for_model(family, **TINY | FAMILIES.get(family, {}) | changes)


def expert_config(name, **changes):
    """Returns the tiny config of one of EXPERT_FAMILIES."""
    return tiny_config(name.partition(":")[0], **EXPERT_FAMILIES[name] | changes)


def random_model(config, seed=0, device="cpu"):
    """Returns a float32 model, with values that bfloat16 holds exactly.

    Transformers' own initialisation has gains of 1, biases of 0 and flat attention, which would hide a dropped gain,
    bias, rotation or page. Here projections amplify, so that attention is peaked.
    """
    with torch.device(device):
        model = auto_class(config).from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    generator = torch.Generator(device).manual_seed(seed)
    stored = model.state_dict().keys()  # of buffers, such as the bias with which a router chooses
    buffers = [(name, each) for name, each in model.named_buffers() if name in stored and each.is_floating_point()]
    for name, parameter in (*model.named_parameters(), *buffers):
        noise = torch.randn(parameter.shape, generator=generator, device=device)
        if parameter.ndim == 1:
            values = 0.3 * noise + (0 if name.endswith("bias") else 1)
        else:
            values = 1.5 * noise * getattr(config.get_text_config(), "hidden_size", TINY["hidden_size"]) ** -0.5
        parameter.data = values.bfloat16().float()
    return model.eval().requires_grad_(False)


def random_prompts(lengths, vocab=TINY["vocab_size"], seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocab, (length,), generator=generator).tolist() for length in lengths]


def logits(model, tokens):
    """Returns transformers' logits in float32, as [len(tokens), vocabulary]."""
    with torch.no_grad():
        return model(torch.tensor([tokens], device=model.device)).logits[0].float()


def greedy(model, prompt, count):
    """Returns transformers' greedy continuation, past any end token."""
    ids = torch.tensor([prompt], device=model.device)
    settings = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist()
