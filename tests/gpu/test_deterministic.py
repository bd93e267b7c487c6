"""`--deterministic`: a request's logprobs are the same bit for bit, whatever else runs."""

from contextlib import closing

import pytest

import soar
from soar import LLM
from tests.support.families import random_prompts
from tests.support.loads import in_each_stage, logprobs_under_load
from tests.support.wide_models import assert_passes, sweep, wide_model

pytestmark = pytest.mark.gpu

PROMPT = random_prompts([350], vocab=16_000)[0] * 2
ENGINES = (  # and the most other requests that each is given
    ({"kv_cache_tokens": 100_000}, 300),
    ({"kv_cache_tokens": 100_000, "max_num_batched_tokens": 300}, 100),
    ({"kv_cache_tokens": 1280, "max_num_batched_tokens": 100}, 12),
    ({"kv_cache_tokens": 50_000, "speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}, 30),
)


def results_of_100_loads(artifact):
    found, preemptions, drafts = set(), 0, 0
    for number, (options, most_others) in enumerate(ENGINES):
        with closing(LLM(artifact, **options)) as llm:
            seeds = range(25 * number, 25 * number + 25)
            found |= {logprobs_under_load(llm, PROMPT, 70, seed, most_others, 200) for seed in seeds}
            preemptions += llm.engine.scheduler.preemptions
            drafts += llm.get_draft_counts().drafts if "speculative_config" in options else 0
    assert preemptions and drafts
    print(f"{len(found)} sets of logprobs, with {preemptions} preemptions and {drafts} drafts")
    return found


@pytest.mark.gate
@pytest.mark.parametrize(
    ("name", "weight_format"),
    [
        ("llama", "auto"),
        ("qwen3", "exact12"),
        ("gemma3", "fp8"),
        ("qwen3", "int4"),
        ("gpt2", "auto"),
        ("glm4_moe_lite", "auto"),
    ],
)
def test_one_set_of_logprobs_in_100_loads(name, weight_format, always, tmp_path, oracle_device):
    model = wide_model(name, tmp_path / "model", oracle_device, vocab_size=16_000)
    options = {"dtype": "bfloat16", "weight_format": weight_format, "deterministic": True}
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", **options)
    assert len(results_of_100_loads(artifact)) == 1
    with closing(LLM(artifact, kv_cache_tokens=120_000)) as llm:  # its splits take their turns more than once
        done = in_each_stage(llm, min(llm.engine.max_length - 2, 32_000))
    assert len({rows[-1].tobytes() for rows in done.logits().values()}) == 1
    if name == "llama":
        assert_passes(sweep(artifact).ratios(model))


def test_the_usual_kernels_give_several_sets(always, tmp_path, oracle_device):
    """This shows that the loads would reveal a dependence on the batch."""
    wide_model("llama", tmp_path / "model", oracle_device, vocab_size=16_000)
    assert len(results_of_100_loads(soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16"))) > 1
