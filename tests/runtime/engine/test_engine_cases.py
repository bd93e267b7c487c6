"""Faults of scheduling and of the KV pool that other engines have had, through `LLM` on tiny models."""

import logging

import numpy as np
import pytest

from soar import LLM
from soar.runtime.cache.manager import CacheManager
from soar.runtime.cache.spec import PAGE_TOKENS
from tests.support.engines import exactly, fill_pool_with_nan, is_idle, kv_buffers, record_slots, tokens
from tests.support.families import greedy, random_prompts


@pytest.fixture(scope="module")
def llama(tiny):
    return tiny("llama")


def start(tiny_model, backend="cpu", pages=32, **options):
    return LLM(tiny_model.artifact, backend=backend, kv_cache_tokens=pages * PAGE_TOKENS, **options)


@pytest.mark.parametrize("pages", [1, 3])
def test_the_same_prompt_of_whole_pages_twice(llama, pages, monkeypatch):
    llm, (prompt,) = start(llama), random_prompts([pages * PAGE_TOKENS])
    steps = record_slots(llm, monkeypatch)
    (first,) = llm.generate([prompt], exactly(5))
    cached = set(steps[0])
    steps.clear()
    again = llm.generate([prompt, prompt], exactly(5))
    assert tokens([first, *again]) == [greedy(llama.model, prompt, 5)] * 3
    assert [result.num_cached_tokens for result in again] == [len(prompt) - PAGE_TOKENS] * 2
    written = [slot for step in steps for slot in step]
    assert cached.isdisjoint(written) and len(set(written)) == len(written)


def test_a_reply_is_cached_for_the_next_turn(llama):
    llm, (prompt,) = start(llama), random_prompts([60])
    turn = prompt + tokens(llm.generate([prompt], exactly(75)))[0] + [5, 6]
    (result,) = llm.generate([turn], exactly(5))
    assert result.num_cached_tokens == 2 * PAGE_TOKENS
    assert tokens([result]) == [greedy(llama.model, turn, 5)]


def test_prefix_caching_can_be_switched_off(llama):
    llm, prompts = start(llama, enable_prefix_caching=False), random_prompts([150]) * 2
    results = llm.generate(prompts, exactly(3)) + llm.generate(prompts, exactly(3))
    assert {result.num_cached_tokens for result in results} == {0}
    assert tokens(results) == [greedy(llama.model, prompts[0], 3)] * 4


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize(
    "changes",
    [{}, {"temperature": 1, "seed": 7, "n": 2, "top_k": 20, "repetition_penalty": 1.3, "frequency_penalty": 0.5}],
    ids=["greedy", "seeded"],
)
def test_preemption_changes_no_token(llama, changes, caching):
    prompts, params = random_prompts([50, 63, 64, 30, 100]), exactly(45, **changes)
    roomy = start(llama)
    pressed = start(llama, pages=4, max_num_batched_tokens=48, enable_prefix_caching=caching)
    expected = tokens(roomy.generate(prompts, params)) if changes else [greedy(llama.model, p, 45) for p in prompts]
    assert tokens(pressed.generate(prompts, params)) == expected
    assert pressed.engine.scheduler.preemptions > 0 == roomy.engine.scheduler.preemptions
    assert is_idle(pressed)


@pytest.mark.parametrize("length", [128, 129, 190, 191])
def test_a_prompt_within_a_page_of_the_pool_runs_and_blocks_nobody(llama, length):
    llm, prompts = start(llama, pages=3), random_prompts([5, length, 7, length])
    prompts[3] = prompts[1]  # so that it meets its own pages in the cache
    counts = [min(4, 3 * PAGE_TOKENS - len(prompt)) for prompt in prompts]
    results = llm.generate(prompts, exactly(4))
    assert tokens(results) == [greedy(llama.model, *case) for case in zip(prompts, counts, strict=True)]
    assert {result.outputs[0].finish_reason for result in results} == {"length"}
    assert is_idle(llm)


@pytest.mark.parametrize("length", [192, 193, 5000])
def test_a_prompt_that_the_pool_cannot_hold_is_refused_at_once(llama, length):
    llm, (short, long) = start(llama, pages=3), random_prompts([5, length])
    with pytest.raises(ValueError, match=f"{length} tokens, and the context holds 192"):
        llm.generate([short, long], exactly(4))
    assert is_idle(llm)
    assert tokens(llm.generate([short], exactly(4))) == [greedy(llama.model, short, 4)]


def test_prefixes_with_one_hash_stay_apart(llama, monkeypatch):
    class Colliding(tuple):
        def __hash__(self):
            return 0

    key = CacheManager._key
    monkeypatch.setattr(CacheManager, "_key", lambda *args: Colliding(key(*args)))
    llm, (a, b, c) = start(llama), random_prompts([PAGE_TOKENS] * 3)
    prompts = [[*a, *c, 9], [*b, *c, 9], [*c, *a, 9], [*a, *b, 9]]  # equal pages, behind different ones
    results = [llm.generate([prompt], exactly(4))[0] for prompt in prompts]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, PAGE_TOKENS]
    assert tokens(results) == [greedy(llama.model, prompt, 4) for prompt in prompts]


def test_a_page_evicted_reused_and_asked_for(llama):
    llm, (first, small, large) = start(llama, pages=3), random_prompts([130, 70, 130])
    prompts = [first, first, small, first, large, first]
    results = [llm.generate([prompt], exactly(4))[0] for prompt in prompts]
    assert [result.num_cached_tokens // PAGE_TOKENS for result in results] == [0, 2, 0, 1, 0, 0]
    assert tokens(results) == [greedy(llama.model, prompt, 4) for prompt in prompts]


def test_padding_rows_write_nowhere(llama):
    llm = start(llama, "interpreter", pages=5, max_num_seqs=4, max_num_batched_tokens=64)
    backend, prompts = llm.engine.backend, random_prompts([3, 4, 5])
    llm.generate(random_prompts([6] * 4, seed=1), exactly(1))  # leaves live-looking slots in the padding rows
    llm.engine.reset()
    assert llm.engine.scheduler.cache.lend(1) == [[0]]  # so that no sequence owns slot 0
    fill_pool_with_nan(backend)
    assert backend.launcher.fitting("decode", 3).program.rows > 3
    assert tokens(llm.generate(prompts, exactly(3))) == [greedy(llama.model, prompt, 3) for prompt in prompts]
    for buffer in kv_buffers(backend):
        written = np.isfinite(backend.device.download(buffer).view(np.float32)).reshape(5, -1)
        assert (written.mean(1) * PAGE_TOKENS).tolist() == [0, 3 + 2, 4 + 2, 5 + 2, 0]


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_a_pool_full_of_nan_changes_nothing(llama, backend):
    llm, prompts = start(llama, backend, pages=4, max_num_batched_tokens=64), random_prompts([1, 63, 9])
    fill_pool_with_nan(llm.engine.backend)
    assert tokens(llm.generate(prompts, exactly(3))) == [greedy(llama.model, prompt, 3) for prompt in prompts]


@pytest.mark.parametrize(("steps_before", "computed"), [(0, 0), (2, 64), (8, 153)], ids=["queued", "prefill", "decode"])
def test_cancelling_stops_the_work_and_returns_the_pages(llama, steps_before, computed, monkeypatch):
    llm, (prompt,) = start(llama, max_num_batched_tokens=32), random_prompts([150])
    engine, steps = llm.engine, record_slots(llm, monkeypatch)
    (sequence,) = engine.make_sequences(prompt, exactly(100))
    engine.add(sequence)
    for _ in range(steps_before):
        engine.step()
    assert sequence.computed == computed
    engine.abort(sequence)
    assert sequence.finish_reason == "abort" and is_idle(llm)
    assert engine.step() == [] and not engine.has_work and len(steps) == steps_before
    (result,) = llm.generate([prompt], exactly(4))
    assert result.num_cached_tokens == computed // PAGE_TOKENS * PAGE_TOKENS
    assert tokens([result]) == [greedy(llama.model, prompt, 4)]


@pytest.mark.parametrize("end", [PAGE_TOKENS - 1, PAGE_TOKENS, PAGE_TOKENS + 1])
def test_output_and_cache_end_at_a_stop_token_though_a_step_was_in_flight(llama, end):
    llm, (prompt,) = start(llama), random_prompts([end - 3])
    reply = greedy(llama.model, prompt, 8)
    assert reply.index(reply[2]) == 2
    (output,) = llm.generate([prompt], exactly(8, stop_token_ids=[reply[2]], logprobs=0))[0].outputs
    assert (output.token_ids, output.finish_reason, output.stop_reason) == (reply[:3], "stop", reply[2])
    assert len(output.logprobs) == 3 and is_idle(llm)
    (longer,) = llm.generate([prompt + reply[:6]], exactly(2))
    assert longer.num_cached_tokens == end // PAGE_TOKENS * PAGE_TOKENS
    assert tokens([longer]) == [reply[6:]]


def test_a_default_context_that_does_not_fit_shrinks_and_says_so(llama, caplog):
    with caplog.at_level(logging.WARNING, "soar"):
        llm = start(llama, pages=1)
    assert "the context is 64 instead of the model's 1024" in caplog.text
    (prompt,) = random_prompts([55])
    assert tokens(llm.generate([prompt], exactly(None))) == [greedy(llama.model, prompt, 9)]


def test_a_context_that_was_asked_for_and_does_not_fit_is_refused(llama):
    with pytest.raises(ValueError, match="max_model_len is 65, but the KV pool holds 64"):
        start(llama, pages=1, max_model_len=65)


def test_the_last_position_of_the_model_is_reached_and_not_passed(tiny):
    gpt2, (prompt,) = tiny("gpt2"), random_prompts([1020])
    assert tokens(start(gpt2).generate([prompt], exactly(50))) == [greedy(gpt2.model, prompt, 4)]
