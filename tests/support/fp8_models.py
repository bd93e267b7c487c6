"""Small models that FP8's blocks divide, and a target on which their matmuls take each shape of the ring."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from soar.codegen import schedules
from soar.codegen.kernels.matmul.specialised import RingTiles
from soar.targets import TARGETS
from tests.support.families import expert_config, random_model, tiny_config
from tests.support.fp8 import publish
from tests.support.hybrids import hybrid_config, hybrid_model

BLOCK = 128, 128
WIDTHS = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
DENSE = WIDTHS | {"intermediate_size": 384, "num_hidden_layers": 1}
EXPERTS = {"moe_intermediate_size": 256, "num_experts": 3, "num_experts_per_tok": 2}
STATES = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "shared_expert_intermediate_size": 128}
MODELS = {
    "dense": lambda: random_model(tiny_config("llama", **DENSE)),
    "experts": lambda: random_model(expert_config("qwen3_moe", **DENSE | EXPERTS)),
    "hybrid": lambda: hybrid_model(hybrid_config("qwen3_5_moe_text", **WIDTHS | EXPERTS | STATES)),
}
RINGS = {96: (128, 2), 140: (256, 2), 200: (128, 1), 300: (256, 1)}  # by the rows of the bucket: n and split
RING_TARGET = replace(TARGETS["sm90"], sms=3, decode_buckets=(96,), mixed_buckets=(140, 200, 300))


def published_model(name, folder, block=BLOCK):
    return publish(MODELS[name](), folder, block, left_out=r"in_proj_[ab]\.")


@contextmanager
def every_ring():
    """With 3 SMs, a persistent program takes many tiles."""
    rule = schedules.choose

    def choose(problem, target):
        n, split = RINGS.get(problem.rows, (0, 0))
        rings = [
            each for each in schedules.candidates(problem, replace(target, sms=132)) if isinstance(each, RingTiles)
        ]
        fitting = [each for each in rings if each.n == n and each.split <= split]
        return fitting[-1] if fitting else rule(problem, target)

    with patch.object(schedules, "choose", choose):
        yield
