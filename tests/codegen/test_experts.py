"""The kernels of routing and of indexed matmuls, in Triton's interpreter."""

from dataclasses import replace
from functools import partial

import pytest

import soar
from soar import LLM
from soar.targets import TARGETS
from tests.support.experts import (
    ROUNDING,
    ForcedLayer,
    by_head,
    check_routing,
    grouped_routing,
    plain_routing,
    softmax_routing,
)
from tests.support.families import expert_config, greedy, random_prompts
from tests.support.gate import GATE, failing
from tests.support.loads import logprobs_under_load
from tests.support.small_graphs import assert_kernels_agree, f, turn
from tests.support.sweeps import saved, sweep
from tests.support.variants import GROUPED, PICKED_ROWS, SMALL, every_variant

INTERPRETED = replace(SMALL, capability=None)
STEPS = [(1, "even"), (2, "even"), (3, "even"), (5, "even"), (19, "one expert"), (57, "the same experts"), (61, "even")]
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("width", "inner", "dtype", "weight_format", "biased"),
    [
        (72, 20, "float32", None, False),
        (64, 64, "bfloat16", "exact12", False),
        slow(72, 20, "float32", None, True),
        slow(80, 48, "bfloat16", "fp8", True),
        slow(80, 48, "float16", "fp8", False),
    ],
)
def test_every_variant_with_the_routing_forced(width, inner, dtype, weight_format, biased):
    layer = ForcedLayer(width, inner, 5, 3, dtype, weight_format, biased)
    with every_variant():
        assert not failing(layer.worst_errors(INTERPRETED, (1, *GROUPED), STEPS), ROUNDING[dtype])


@pytest.mark.parametrize(
    ("width", "inner", "dtype", "weight_format", "biased"),
    [
        (72, 20, "float32", None, True),
        slow(80, 48, "bfloat16", "fp8", False),
        slow(64, 64, "bfloat16", "exact12", False),
    ],
)
def test_a_few_rows_each_read_their_own_experts(width, inner, dtype, weight_format, biased):
    layer = ForcedLayer(width, inner, 5, 3, dtype, weight_format, biased)
    steps = [(PICKED_ROWS, "even"), (PICKED_ROWS - 1, "the same experts"), (1, "one expert")]
    with every_variant():
        assert not failing(layer.worst_errors(INTERPRETED, (PICKED_ROWS,), steps), ROUNDING[dtype])


@pytest.mark.parametrize(
    ("route", "experts", "picks"),
    [
        (softmax_routing, 7, 3),
        (softmax_routing, 8, 1),
        (grouped_routing, 15, 3),
        (grouped_routing, 12, 4),
        (plain_routing, 12, 9),
    ],
)
def test_routing_is_one_launch_and_picks_as_torch_does(route, experts, picks):
    check_routing(route, experts, picks, TARGETS["cpu"], (1, 128), (1, 70))


@pytest.mark.parametrize("after", [partial(f, "silu"), partial(turn, head_size=6)])
def test_a_matrix_for_each_head(after, tmp_path):
    assert_kernels_agree(lambda x: f("neg", after(by_head(x, 2, 6))), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "gemma4_text"])
def test_every_variant_passes_the_gate_in_bfloat16(family, tmp_path):
    model = saved(expert_config(family), tmp_path / "model")
    done = sweep(tmp_path / "model", tmp_path / "artifact", least_rows=16, dtype="bfloat16")
    assert not failing(done.routed_ratios(model), GATE)


@pytest.mark.parametrize("backend", ["cpu", slow("interpreter")])
def test_deterministic_experts_give_one_set_of_logprobs_with_drafts_and_preemption(backend, tmp_path, always):
    model, (prompt,) = saved(expert_config("qwen3_moe"), tmp_path / "model"), random_prompts([35])
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", deterministic=True)
    engines = (
        LLM(artifact, backend=backend, kv_cache_tokens=256, max_num_batched_tokens=24),
        LLM(artifact, backend=backend, kv_cache_tokens=512, speculative_config={"method": "ngram"}),
    )
    (only,) = {logprobs_under_load(llm, prompt * 2, 4, seed, 2, 9) for seed, llm in enumerate(engines)}
    assert [token for token, _ in only[::5]] == greedy(model, prompt * 2, 4)
