"""The resident loop: its control kernel against the host's scheduler, and the whole of it against transformers."""

import random
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest

from soar import LLM, SamplingParams
from soar.runtime.artifact.state import MAX_BANS
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.engine.resident import layout
from soar.runtime.errors import SoarError
from soar.targets import TARGETS
from tests.support.constraints import GREEDY_WORD, byte_model, greedy_word
from tests.support.fake_backend import POISON
from tests.support.families import greedy, random_prompts
from tests.support.resident_simulation import start_resident
from tests.support.simulation import add, alone, check_result, drain, random_tokens, simulate, start


def blind():
    """For a host that reads nothing until the loop has ended by itself."""
    return True


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 12), marks=pytest.mark.slow)], ids=["few", "many"])
def test_random_traffic(seeds, tmp_path, monkeypatch):
    seen = Counter()
    for pages, max_seqs, max_tokens, caching, ring_steps in [
        (7, 8, 300, True, 256),
        (12, 16, 200, False, 3),
        (64, 16, 300, True, 8),
    ]:
        monkeypatch.setattr(layout, "RING_STEPS", ring_steps)
        for seed in seeds:
            rng = random.Random(f"{pages} {seed}")
            engine = start_resident(tmp_path, lambda rng=rng: rng.random() < 0.6, pages, max_seqs, max_tokens, caching)
            seen += simulate(engine, rng, requests=7, turns=3) + Counter(loop_steps=len(engine.backend.loop_steps))
    assert seen.keys() >= {"loop_steps", "stop", "length", "error", "abort in decode", "hit", "preemption"}


@pytest.mark.parametrize("seed", range(2))
def test_each_step_is_the_one_that_the_scheduler_makes(seed, tmp_path):
    """The host notices a stop token a step late, and drops that step's result. The device never runs it."""
    host, resident = start(64, 12, 999), start_resident(tmp_path, blind, 64, 12, 999)
    for engine in host, resident:
        rng, sequences = random.Random(seed), []
        for length in [1, 40, 63, 64, 65, 90, 99, 120, 128, 180]:
            params = SamplingParams(
                seed=0, max_tokens=rng.randint(2, 45), stop_token_ids=random_tokens(rng, length % 3)
            )
            sequences += engine.make_sequences(random_tokens(rng, length), params)
            engine.add(sequences[-1])
        drain(engine)
        for sequence in sequences:
            check_result(sequence)
        assert {sequence.finish_reason for sequence in sequences} == {"stop", "length"}
        if engine is host:
            samples = map(host.backend.samples, host.backend.submitted)
            steps = [{(index, at) for index, at in each if at < len(sequences[index].tokens)} for each in samples]
    assert len(resident.backend.submitted) == 1
    assert list(map(set, resident.backend.loop_steps)) == list(filter(None, steps[1:]))


def first_run(engine, tokens=20):
    """The steps that the loop takes with no word from the host."""
    sequence = add(engine, [7] * (PAGE_TOKENS - 4), tokens)
    for _ in range(3):
        engine.step()
    steps = len(engine.backend.loop_steps)
    drain(engine)
    check_result(sequence)
    assert engine.scheduler.cache.usage == 0
    return steps


@pytest.mark.parametrize(
    ("limit", "value", "steps"), [("RING_STEPS", 6, 6), ("MAX_STEPS", 7, 7), ("MAX_STEPS", 99, 19)]
)
def test_the_loop_ends_by_itself(limit, value, steps, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, limit, value)
    assert first_run(start_resident(tmp_path, blind)) == steps


def test_out_of_pages_the_loop_hands_back_for_the_host_to_preempt(tmp_path):
    engine = start_resident(tmp_path, blind, pages=3)
    sequences = [add(engine, [token] * (PAGE_TOKENS - token), 9) for token in (3, 5)]
    for _ in range(3):
        engine.step()
    assert (len(engine.backend.loop_steps), engine.scheduler.preemptions) == (5, 1)
    drain(engine)
    for sequence in sequences:
        check_result(sequence)


def test_the_host_finishes_a_preempted_sequence_that_has_one_token_left_to_compute(tmp_path):
    """It holds that token's page already, and the device would take another."""
    engine = start_resident(tmp_path, pages=2, max_tokens=PAGE_TOKENS, caching=False)
    sequences = add(engine, [3], 9), add(engine, [4] * (PAGE_TOKENS - 2), 9)
    drain(engine)
    assert PAGE_TOKENS in [step.tokens for step in engine.backend.submitted]
    for sequence in sequences:
        check_result(sequence)


def test_a_new_request_waits_for_no_step_but_the_one_that_runs(tmp_path):
    engine = start_resident(tmp_path)
    running = add(engine, [3, 4])
    for _ in range(5):
        engine.step()
    steps, new = len(engine.backend.loop_steps), add(engine, [9] * 20)
    engine.step()
    assert len(engine.backend.loop_steps) == steps + 1 > 1
    assert [index for index, _ in engine.backend.samples(engine.backend.submitted[-1])] == [
        running.state_index,
        new.state_index,
    ]


def test_a_cancelled_sequence_leaves_at_the_next_step_and_the_last_returns_the_pages(tmp_path):
    engine = start_resident(tmp_path)
    first, second = add(engine, [3] * 62, 200), add(engine, [4] * 9, 200)
    for _ in range(4):
        engine.step()
    engine.abort(first)  # in a step that the host has not read, it has taken a page
    for _ in range(2):
        engine.step()
    assert list(map(len, engine.backend.loop_steps)) == [2, 2, 2, 1]
    engine.abort(second)
    assert engine.scheduler.cache.usage == 0
    drain(engine)
    assert len(engine.backend.loop_steps) == 5  # the last was chosen before the command came


def test_a_stop_token_that_the_device_does_not_know_still_stops(tmp_path):
    engine = start_resident(tmp_path, blind)
    sequence = add(engine, [3, 4], 9)
    tokens, _ = alone(sequence)
    sequence.stop_tokens = frozenset([*range(-MAX_BANS - 1, -1), tokens[5]])
    drain(engine)
    assert (sequence.tokens, sequence.finish_reason, len(engine.backend.loop_steps)) == (tokens[:6], "stop", 8)


def test_a_sequence_that_fails_on_borrowed_kv_starts_again(tmp_path):
    engine, prefix = start_resident(tmp_path, blind, max_tokens=300), [7] * PAGE_TOKENS
    _, sound = add(engine, [*prefix, POISON], 6), add(engine, [*prefix, 5], 6)
    drain(engine)
    check_result(sound)
    assert not sound.may_hit_prefix and engine.backend.loop_steps


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Contexts from 66 tokens on take split attention."""
    target = replace(TARGETS["cpu"], decode_buckets=(1, 4), mixed_buckets=(160,), split_context=33)
    model, artifact = byte_model(tmp_path_factory.mktemp("resident"), target=target)
    limits = {"kv_cache_tokens": 1024, "max_num_batched_tokens": 160}
    return model, LLM(artifact, backend="interpreter", resident=True, **limits), LLM(artifact, backend="cpu", **limits)


def test_replies_are_those_of_transformers_and_of_the_host_loop(served):
    model, llm, host = served
    prompts = random_prompts([62, 3, 9])
    expected = greedy(model, prompts[0], 6)
    params = [
        SamplingParams(temperature=0, max_tokens=9, stop_token_ids=expected[-1:]),
        SamplingParams(seed=1, top_p=0.8, repetition_penalty=1.5, logprobs=2, max_tokens=5),
        replace(GREEDY_WORD, max_tokens=2),  # the host steps for as long as it runs
    ]
    ours, theirs = ([result.outputs[0] for result in each.generate(prompts, params)] for each in (llm, host))
    assert ours[0].token_ids == expected and ours[2].token_ids == greedy_word(model, prompts[2])[:2]
    assert [(each.token_ids, each.text) for each in ours] == [(each.token_ids, each.text) for each in theirs]
    for got, wanted in zip(ours[1].logprobs, theirs[1].logprobs, strict=True):
        assert {token: entry.logprob for token, entry in got.items()} == pytest.approx(
            {token: entry.logprob for token, entry in wanted.items()}, abs=1e-4
        )
    assert llm.engine.stepper.rings.published == 3


def test_ctrl_c_ends_the_loop_and_the_next_call_works(served):
    model, llm, _ = served
    (prompt,) = random_prompts([5])
    with (
        patch.object(llm.engine.stepper.rings, "steps", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        llm.generate([prompt], SamplingParams(max_tokens=500, ignore_eos=True))
    llm.engine.stepper.rings._loop.wait(lambda: llm.engine.stepper.rings.has_ended)
    assert llm.engine.stepper.rings.published == 2
    (result,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=3, ignore_eos=True))
    assert result.outputs[0].token_ids == greedy(model, prompt, 3)
    assert llm.engine.scheduler.cache.usage == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cpu"}, "cuda or interpreter"),
        ({"enforce_eager": True}, "enforce_eager"),
        ({"speculative_config": {"method": "ngram"}}, "speculative_config"),
        ({"resident": "yes"}, "True or False"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(options, message, served):
    with pytest.raises(SoarError, match=message):
        LLM(served[1].artifact.path, **{"backend": "interpreter", "resident": True} | options)
