"""Models with random weights that make faults visible, and transformers as their oracle."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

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


def tiny_config(family, **changes):
    return AutoConfig.for_model(family, **TINY | FAMILIES.get(family, {}) | changes)


def random_model(config, seed=0, device="cpu"):
    """Returns a float32 model, with values that bfloat16 holds exactly.

    Transformers' own initialisation has gains of 1, biases of 0 and flat attention, which would hide a dropped gain,
    bias, rotation or page. Here projections amplify, so that attention is peaked.
    """
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    generator = torch.Generator(device).manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator, device=device)
        if parameter.ndim == 1:
            values = 0.3 * noise + (0 if name.endswith("bias") else 1)
        else:
            values = 1.5 * noise * getattr(config, "hidden_size", TINY["hidden_size"]) ** -0.5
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
