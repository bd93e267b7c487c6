"""Models at real widths, and the gate that the GPU tests hold them to."""

import json
from contextlib import closing

import torch
from transformers import AutoConfig

from soar import LLM
from tests.support.families import random_model
from tests.support.gate import GATE, Sweep, failing
from tests.support.paths import ROOT


def published(name, **changes):
    config = json.loads((ROOT / "benchmarks/configs" / name / "config.json").read_text())
    return config | SHORT_VOCABULARY | changes


def sized(family, hidden, intermediate, heads, kv_heads, **changes):
    widths = {"hidden_size": hidden, "intermediate_size": intermediate}
    widths |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": family} | widths | SHORT_VOCABULARY | changes


LIMITS = {"backend": "cuda", "max_num_seqs": 320, "kv_cache_tokens": 140_000}
SHORT_VOCABULARY = {"vocab_size": 16_000, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
WIDE = {  # two layers at the widths of published models; vocabularies are cut, unless tiles ship for them
    "llama": published("llama-3.1-8b", vocab_size=128_256, tie_word_embeddings=True),
    "llama-1b": published("llama-3.2-1b", vocab_size=128_256),
    "qwen2": published("qwen2.5-7b"),
    "qwen3": published("qwen3-0.6b", vocab_size=151_936),
    "gpt2": {"model_type": "gpt2"},
    "gpt_neox": {"model_type": "gpt_neox", "hidden_size": 2560, "num_attention_heads": 32, "intermediate_size": 10240},
    "mistral": published("mistral-7b-v0.3", sliding_window=1024),  # windows are cut too, so that the sweep passes them
    "gemma": sized("gemma", 2048, 16384, 8, 1),
    "gemma2": published("gemma-2-2b", sliding_window=1024),
    "gemma3": published("gemma-3-1b", sliding_window_pattern=2),
    "phi": sized("phi", 2048, 8192, 32, 32),
    "phi3": published("phi-3-mini-4k", sliding_window=1023),
    "olmo": sized("olmo", 2048, 8192, 16, 16),  # its norms have no gain, and give float32 unless that is narrowed
    "olmo2": sized("olmo2", 2048, 8192, 16, 16),
    "granite": sized("granite", 2048, 8192, 32, 8, residual_multiplier=0.22, attention_multiplier=0.1),
    "smollm3": sized("smollm3", 2048, 11008, 16, 4, no_rope_layer_interval=2),
    "cohere": sized("cohere", 4096, 14336, 32, 8),
    "starcoder2": sized("starcoder2", 3072, 12288, 24, 2, sliding_window=1024),
    "stablelm": sized("stablelm", 2560, 6912, 32, 32),
    "glm4": sized("glm4", 4096, 13696, 32, 2),
}
BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}
IN_GROUPS = {"n_routed_experts": 9, "num_experts_per_tok": 4, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
WIDE_EXPERTS = {  # likewise, with few enough experts to fit, and an odd number
    "mixtral": sized("mixtral", 4096, 14336, 32, 8, num_local_experts=3),
    "qwen2_moe": sized("qwen2_moe", 2048, 5632, 16, 16, num_experts=15),
    "qwen3_moe": sized("qwen3_moe", 2048, 6144, 32, 4, head_dim=128, num_experts=37, norm_topk_prob=True),
    "olmoe": sized("olmoe", 2048, 1024, 16, 16, num_experts=21),
    "gpt_oss": sized("gpt_oss", 2880, 2880, 64, 8, num_local_experts=7, **BOTH_KINDS),
    "gemma4": sized("gemma4_text", 2816, 2112, 16, 8, sliding_window=1024, **BOTH_KINDS)
    | {"enable_moe_block": True, "num_experts": 19, "top_k_experts": 8, "moe_intermediate_size": 704}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0},
    "glm4_moe": sized("glm4_moe", 4096, 10944, 96, 8, head_dim=128, **IN_GROUPS),
    "glm4_moe_lite": sized("glm4_moe_lite", 2048, 10240, 20, 20, n_routed_experts=13),
    "deepseek_v3": sized("deepseek_v3", 7168, 2048, 128, 128, **IN_GROUPS),
}


def wide_model(name, folder, device, **changes):
    settings = (WIDE | WIDE_EXPERTS)[name] | {"num_hidden_layers": 2} | changes
    model = random_model(AutoConfig.for_model(**settings), device=device)
    torch.cuda.empty_cache()  # the random numbers took up to twice the model's memory, which other workers need
    model.save_pretrained(folder)
    return model


def sweep(artifact, text=None, least_rows=32, seed=0, **options):
    llm = LLM(artifact, **LIMITS | options)
    with closing(llm):
        return Sweep(llm, min(llm.engine.max_length, 2048), least_rows, text, seed=seed).every_bucket()


def assert_passes(ratios):
    print(
        f"error over transformers': {min(ratios.values()):.2f} to {max(ratios.values()):.2f} in {len(ratios)} buckets"
    )
    assert not failing(ratios, GATE)
