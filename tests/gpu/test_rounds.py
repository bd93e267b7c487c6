"""Rounds as CUDA graphs, and MTP heads against transformers."""

from contextlib import closing
from dataclasses import replace

import pytest
from transformers import AutoConfig

import soar
from soar import LLM, SamplingParams
from soar.planning.tile_tables import with_known_tiles
from soar.runtime.backends import choose_backend, round_graphs
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.targets import TARGETS
from soar.tools.verify.rounds import checks
from tests.support.constraints import byte_model_with_head, check_a_mixed_batch
from tests.support.drafters import MTP, WithHead, record_guesses, worst_error
from tests.support.engines import NGRAM, exactly, fill_pool_with_nan, tokens
from tests.support.families import expert_config, greedy, random_prompts
from tests.support.hybrids import hybrid_config
from tests.support.wide_hybrids import WIDE_HYBRIDS

pytestmark = pytest.mark.gpu

LIMITS = {"max_num_batched_tokens": 64, "max_num_seqs": 8, "kv_cache_tokens": 4096, "num_state_slots": 16}
EXACT = {"disable_pass": ["narrow_draft_output"]}


@pytest.fixture
def few():
    target = with_known_tiles(TARGETS[choose_backend("cuda")[1]])
    return replace(target, decode_buckets=(1, 4, 16), mixed_buckets=(64,))


def guesses_of(artifact, vocab, monkeypatch):
    """Those after chunked prefill, after a prefix hit, and after rejections."""
    first, ending, short = random_prompts([PAGE_TOKENS + 30, 5, 1], vocab)
    with closing(LLM(artifact, speculative_config=MTP, enforce_eager=True, **LIMITS)) as llm:
        fill_pool_with_nan(llm.engine.backend.drafter)
        guesses = record_guesses(llm, monkeypatch)
        llm.generate([first], exactly(6))
        results = llm.generate([first[: PAGE_TOKENS + 1] + ending, short], exactly(6))
        assert results[0].num_cached_tokens == PAGE_TOKENS and len(guesses) > 15
    return guesses


def test_the_kernels_match_their_twins(few, tmp_path):
    hybrid_config("lfm2", max_position_embeddings=9000).save_pretrained(tmp_path / "model")
    target = replace(few, decode_buckets=(1, 256), mixed_buckets=(256,))
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target=target, random_weights=True)
    config, limits = NGRAM | {"num_speculative_tokens": 32}, {"max_num_batched_tokens": 256, "max_num_seqs": 100}
    with closing(LLM(artifact, speculative_config=config, kv_cache_tokens=512, **limits)) as llm:
        assert [check() for _, check in checks(llm.engine.backend, range(60))] == [(True, "exact")] * 4


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "deepseek_v3"])
def test_a_head_gives_transformers_logits_and_changes_no_token(name, few, tmp_path, always, monkeypatch):
    is_hybrid = name != "deepseek_v3"
    oracle = WithHead.random(hybrid_config(name) if is_hybrid else expert_config(name))
    folder = oracle.save(tmp_path / "model", "mtp" if is_hybrid else "last layer")
    artifact = soar.compile(folder, tmp_path / "artifact", target=few, **EXACT)
    assert worst_error(guesses_of(artifact, 101, monkeypatch), oracle) < 2e-3

    # A hot temperature lets a random head agree often, since the two share their noise.
    monkeypatch.setattr(round_graphs, "MOST_GRAPHS", 2)
    prompts, hot = random_prompts([1, 60, 200, 600]), SamplingParams(temperature=9, seed=1, max_tokens=150, top_p=0.99)
    with closing(LLM(artifact, **LIMITS)) as plain:
        expected = tokens(plain.generate(prompts, hot))
    counts = set()
    for options in {}, {"enforce_eager": True}, {"kv_cache_tokens": 768}:
        with closing(LLM(artifact, speculative_config=MTP, **LIMITS | options)) as llm:
            assert tokens(llm.generate(prompts, hot)) == expected
            assert 0.3 < llm.get_draft_counts().acceptance < 1
            counts |= set() if "kv_cache_tokens" in options else {llm.get_draft_counts()}
            assert tokens(llm.generate(prompts[:2], exactly(20))) == [
                greedy(oracle.model, ids, 20) for ids in prompts[:2]
            ]
    assert len(counts) == 1  # a graph's overlapping launches make the same guesses


def test_a_head_at_real_widths(few, tmp_path, always, monkeypatch, oracle_device):
    """In bfloat16 it is as near to float32 as transformers is. Its 4-bit output matrix adds a known error."""
    config = AutoConfig.for_model(**WIDE_HYBRIDS["qwen3_5"])
    oracle = WithHead.random(config)
    folder = oracle.save(tmp_path / "model", "mtp")
    oracle.model.to(oracle_device), oracle.head.to(oracle_device)
    exact, narrow = (
        guesses_of(soar.compile(folder, tmp_path / name, target=few, dtype="bfloat16", **options), 101, monkeypatch)
        for name, options in {"exact": EXACT, "narrow": {}}.items()
    )
    errors = worst_error(exact, oracle), worst_error(narrow, oracle)
    rounded = oracle.in_bfloat16()
    theirs = worst_error([each._replace(logits=rounded.guess(each)) for each in exact], oracle)
    print(f"errors of {errors}, and transformers' own of {theirs}")
    assert errors[0] < 1.5 * theirs and errors[1] < 1.5 * theirs + 0.5  # five deviations of int4's error of a tenth


def test_constraints_with_a_head_give_transformers_tokens(few, tmp_path, always):
    model, artifact = byte_model_with_head(tmp_path, target=few)
    with closing(LLM(artifact, speculative_config=MTP, **LIMITS)) as llm:
        check_a_mixed_batch(llm, model, [290, 3, 50, 52, 1, 9])
        assert llm.get_draft_counts().drafts
