"""Models of awkward sizes, run through every bucket in the interpreter."""

from soar import LLM
from tests.support.families import random_model
from tests.support.gate import Sweep
from tests.support.variants import LIMITS, compile_variants

AWKWARD = {  # sizes that no tile divides, and attention's options
    "llama": {"head_dim": 24, "hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6},
    "qwen2": {
        "hidden_size": 112,
        "num_attention_heads": 7,
        "use_sliding_window": True,
        "sliding_window": 47,
        "max_window_layers": 1,
    },
    "gemma2": {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 96, "attn_logit_softcapping": 2.0},
}


def sweep(folder, output, least_rows=1, **options):
    llm = LLM(compile_variants(folder, output, **options), backend="interpreter", **LIMITS)
    return Sweep(llm, 200, least_rows).every_bucket()


def saved(config, folder):
    model = random_model(config)
    model.save_pretrained(folder)
    return model
