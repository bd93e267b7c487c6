"""Sampling and logprobs on the CPU backend, judged by transformers and by its logits processors."""

import copy
import math

import numpy as np
import pytest
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
)

import soar
from soar import LLM, SamplingParams
from soar.runtime.artifact.state import VOCAB_CHUNK, StateLayout
from soar.runtime.backends import engine_reference
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.engine.core import Engine
from soar.runtime.engine.stepper import OverlappedStepper
from soar.runtime.options import EngineOptions
from tests.support.distributions import distribution, fits
from tests.support.families import TINY, greedy, logits, random_prompts

VOCAB, EOS = TINY["vocab_size"], TINY["eos_token_id"]
(PROMPT,) = random_prompts([12])
POISON = 13  # a token whose embedding is not finite


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama").model


@pytest.fixture
def llm(tiny):
    return LLM(tiny("llama").artifact, backend="cpu", kv_cache_tokens=4096)


def exactly(count, **changes):
    return SamplingParams(max_tokens=count, ignore_eos=True, **changes)


def reply(llm, params, prompt=PROMPT):
    return llm.generate([prompt], params)[0].outputs[0]


def tokens(results):
    return [output.token_ids for result in results for output in result.outputs]


class FixedLogits:
    """A backend whose model gives the same logits at every position."""

    layout, pages, span_tokens, head_rows = StateLayout(64, 64, 64), 64, 64, 64
    drafter = None

    def __init__(self, row):
        self.row, self.words = np.asarray(row, np.float32), np.zeros(self.layout.words, np.int32)

    def forward(self, step):
        self.words[step.message[:, 0]] = step.message[:, 1]

    def sample(self, step):
        results = engine_reference.sample(self.layout.arrays(self.words), np.tile(self.row, (step.samples, 1)))
        return lambda: results

    def synchronise(self):
        pass


def sample_from(row, params):
    engine = Engine(FixedLogits(row), OverlappedStepper(), EngineOptions(), len(row))
    sequences = engine.make_sequences([0], params)
    for sequence in sequences:
        engine.add(sequence)
    while engine.has_work:
        engine.step()
    return sequences


def draws(row, params):
    """[choices, positions]"""
    return np.array([sequence.tokens[1:] for sequence in sample_from(row, params)])


def random_row(vocab):
    """A few likely tokens, at the edges of chunks among others, and a tail that matters."""
    rng = np.random.default_rng(0)
    row = rng.normal(size=vocab).astype(np.float32)
    likely = [token for token in (0, 7, 30, VOCAB_CHUNK - 1, VOCAB_CHUNK, 3000, vocab - 1) if token < vocab]
    row[likely] = math.log(vocab) - rng.permutation(len(likely)) * 0.5
    return row


@pytest.mark.parametrize("vocab", [50, 2 * VOCAB_CHUNK + 300])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_p": 0.6},
        {"min_p": 0.2, "temperature": 1.5},
        {"temperature": 1.8, "min_p": 0.01, "top_k": 20, "top_p": 0.8},
    ],
    ids=lambda settings: "+".join(settings) or "plain",
)
def test_draws_follow_the_distribution(vocab, settings):
    row = random_row(vocab)
    drawn = draws(row, exactly(40, n=50, seed=1, **settings))
    assert fits(drawn, distribution(row, **settings))
    assert not fits(drawn, distribution(row, **settings | {"temperature": settings.get("temperature", 1) * 0.7}))


def test_draws_are_independent_across_positions_choices_and_both_halves_of_the_seed():
    drawn, low, high = (draws([0] * 4, exactly(30, n=30, seed=seed)) for seed in (0, 1, 1 << 32))
    for first, second in [(drawn[:, ::2], drawn[:, 1::2]), (drawn[::2], drawn[1::2]), (drawn, low), (drawn, high)]:
        assert fits(4 * first + second, np.full(16, 1 / 16))


def test_philox_gives_the_published_answers():
    ones = 0xFFFFFFFF
    assert engine_reference.philox([0, 0], [0] * 4) == 0x6627E8D5
    assert engine_reference.philox([ones] * 2, [ones] * 4) == 0x408F276D


def test_a_model_s_first_token_follows_its_distribution(llm, model):
    drawn = np.array(tokens(llm.generate([PROMPT[:2]], exactly(1, n=1000, temperature=0.8, top_p=0.9))))
    assert fits(drawn, distribution(logits(model, PROMPT[:2])[-1], temperature=0.8, top_p=0.9))


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-40}, {"temperature": 2e-5}, {"top_p": 1e-40}, {"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1}],
    ids=str,
)
def test_settings_that_leave_one_token_are_greedy(llm, model, settings):
    assert reply(llm, exactly(8, **settings)).token_ids == greedy(model, PROMPT, 8)


@pytest.mark.parametrize(
    "settings", [{"top_k": VOCAB}, {"top_k": 10**30}, {"top_k": -1}, {"min_p": 1e-40}, {"top_p": 1 - 1e-12}], ids=str
)
def test_settings_that_remove_no_token_change_nothing(llm, settings):
    assert reply(llm, exactly(8, seed=3, **settings)) == reply(llm, exactly(8, seed=3))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e300, "min_p": 1e-30},
        {"repetition_penalty": 1e300},
        {"repetition_penalty": 1e-300, "temperature": 2e-5, "top_p": 0.5},
        {"logit_bias": {3: 1e300, 4: -1e300}},
    ],
    ids=str,
)
def test_extreme_finite_settings_work(llm, settings):
    output = reply(llm, exactly(8, **settings))
    assert output.finish_reason == "length" and all(0 <= token < VOCAB for token in output.token_ids)


def test_every_bit_of_a_seed_counts_and_repeats(llm):
    each = [exactly(8, seed=seed) for seed in (0, 1, 2**31, 2**32, 2**63, 2**64 - 1, -2, np.uint64(2**63 + 1))]
    first, again = (tokens(llm.generate([PROMPT] * len(each), each)) for _ in range(2))
    assert first == again and len(set(map(tuple, first))) == len(each)


def test_choices_with_a_seed_are_distinct_and_repeatable(llm):
    first, again = (llm.generate([PROMPT], exactly(12, n=3, seed=5))[0].outputs for _ in range(2))
    assert first == again and [output.index for output in first] == [0, 1, 2]
    assert len({tuple(output.token_ids) for output in first}) == 3
    assert first[0] == reply(llm, exactly(12, seed=5))


@pytest.mark.parametrize("unseeded", [None, -1])
def test_requests_without_a_seed_differ_and_follow_the_engine_s(tiny, unseeded):
    def run(seed):
        llm = LLM(tiny("llama").artifact, backend="cpu", seed=seed)
        return tokens(llm.generate([PROMPT] * 2, exactly(12, seed=unseeded)))

    assert run(1) == run(np.int64(1)) != run(2)
    assert run(None) != run(None)
    assert len(set(map(tuple, run(1)))) == 2


@pytest.mark.parametrize("rows", [256, 2], ids=["together", "reusing rows"])
def test_rows_never_affect_each_other(tiny, llm, model, rows):
    each = [
        exactly(10, seed=1, logit_bias={5: 4}, repetition_penalty=1.5, presence_penalty=1),
        exactly(7, seed=2, top_k=3, logprobs=2),
        exactly(9, temperature=0),
        exactly(12, seed=3, min_tokens=12, stop_token_ids=list(range(50))),
        exactly(11, seed=4, temperature=1.5, frequency_penalty=0.1),
        exactly(8, seed=5, min_p=0.3, prompt_logprobs=1),
    ]
    prompts = random_prompts([3, 9, 70, 1, 20, 5])
    together = tokens(LLM(tiny("llama").artifact, backend="cpu", max_num_seqs=rows).generate(prompts, each))
    assert together == [reply(llm, params, prompt).token_ids for params, prompt in zip(each, prompts, strict=True)]
    assert together[2] == greedy(model, prompts[2], 9)


def adjusted_greedy(model, count, repetition_penalty=1.0, presence_penalty=0, frequency_penalty=0, logit_bias=None):
    """Repetition counts the prompt too; presence and frequency, as in OpenAI's formula, only the output."""
    output = []
    for _ in range(count):
        scores = logits(model, PROMPT + output)[-1]
        for token, bias in (logit_bias or {}).items():
            scores[int(token)] += bias
        scores = RepetitionPenaltyLogitsProcessor(repetition_penalty)(torch.tensor([PROMPT + output]), scores[None])[0]
        for token in set(output):
            scores[token] -= presence_penalty + frequency_penalty * output.count(token)
        output.append(int(scores.argmax()))
    return output


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.6},
        {"repetition_penalty": 0.6},
        {"presence_penalty": 0.8},
        {"presence_penalty": -1.0},
        {"frequency_penalty": 0.5},
        {"frequency_penalty": -0.5},
        {"logit_bias": {0: 2.5, "17": 2, VOCAB - 1: 3.0}},
        {"repetition_penalty": 1.2, "presence_penalty": -1.5, "frequency_penalty": 0.7, "logit_bias": {PROMPT[0]: 4}},
    ],
    ids=str,
)
def test_penalties_and_biases(llm, model, settings):
    expected = adjusted_greedy(model, 40, **settings)
    assert reply(llm, exactly(40, temperature=0, **settings)).token_ids == expected != greedy(model, PROMPT, 40)


def test_biases_come_before_temperature_and_filters():
    row, bias, settings = random_row(50), {3: 5.0, 7: -100.0}, {"temperature": 0.7, "top_k": 4}
    drawn = draws(row, exactly(40, n=25, seed=0, logit_bias=bias, **settings))
    row[list(bias)] += list(bias.values())
    assert fits(drawn, distribution(row, **settings))


@pytest.mark.parametrize("least", [0, 1, 6])
@pytest.mark.parametrize(("stop", "stop_token_ids"), [(EOS, []), (40, [40])], ids=["eos", "stop token"])
def test_min_tokens_holds_back_the_end(llm, model, least, stop, stop_token_ids):
    params = SamplingParams(temperature=0, min_tokens=least, logit_bias={stop: 100}, stop_token_ids=stop_token_ids)
    output = reply(llm, params)
    assert output.token_ids == [*adjusted_greedy(model, least, logit_bias={EOS: -1e9, stop: -1e9}), stop]
    assert (output.finish_reason, output.stop_reason) == ("stop", stop if stop_token_ids else None)


def test_ignore_eos_goes_past_the_end_token(llm):
    assert reply(llm, exactly(3, logit_bias={EOS: 100})).token_ids == [EOS] * 3


def check_logprobs(reported, expected, chosen, top):
    """Each position has its own token and the `top` likeliest, with their logprobs and ranks."""
    for entries, row, token in zip(reported, expected, chosen, strict=True):
        ordered = row.sort(descending=True).values
        assert token in entries and len(entries) <= top + 1
        assert {entry.rank for entry in entries.values()} == {*range(1, top + 1), entries[token].rank}
        for each, entry in entries.items():
            assert entry.logprob == pytest.approx(float(row[each]), abs=2e-4)
            assert entry.logprob == pytest.approx(float(ordered[entry.rank - 1]), abs=2e-4)


def check_result(model, result, params):
    prompt = result.prompt_token_ids
    assert result.prompt_logprobs[0] is None
    for output in result.outputs:
        expected = logits(model, prompt + output.token_ids[:-1]).log_softmax(1)
        check_logprobs(result.prompt_logprobs[1:], expected[: len(prompt) - 1], prompt[1:], params.prompt_logprobs)
        check_logprobs(output.logprobs, expected[len(prompt) - 1 :], output.token_ids, params.logprobs)
        total = expected[len(prompt) - 1 :].gather(1, torch.tensor(output.token_ids)[:, None]).sum()
        assert output.cumulative_logprob == pytest.approx(float(total), abs=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"logprobs": 0, "prompt_logprobs": 20, "temperature": 0},
        {"logprobs": 20, "prompt_logprobs": 0, "n": 2},
        {"logprobs": 3, "prompt_logprobs": 1, "top_k": 1, "temperature": 0.3, "logit_bias": {9: 50}},
        {"logprobs": True, "prompt_logprobs": True, "repetition_penalty": 2},
    ],
    ids=str,
)
def test_logprobs_are_the_model_s_own(llm, model, settings):
    params = exactly(6, **settings)
    for result in llm.generate(random_prompts([1, 2, 30]), params):
        check_result(model, result, params)


@pytest.mark.parametrize(
    ("options", "lengths", "preempts"),
    [
        ({}, [300, 257, 40], False),
        ({"max_num_batched_tokens": 16}, [16, 17, 33, 70], False),
        ({"max_num_batched_tokens": 16, "kv_cache_tokens": 4 * PAGE_TOKENS}, [58, 150, 63, 62], True),
    ],
    ids=["more rows than a head", "chunked", "preempted"],
)
def test_prompt_logprobs_of_long_prompts(tiny, model, options, lengths, preempts):
    llm, params = LLM(tiny("llama").artifact, backend="cpu", **options), exactly(12, logprobs=1, prompt_logprobs=2)
    prompts = random_prompts(lengths)
    llm.generate(prompts[:2], exactly(1))  # the cache must not stand in for computing them
    before = llm.engine.scheduler.preemptions
    for result in llm.generate(prompts, params):
        check_result(model, result, params)
    assert (llm.engine.scheduler.preemptions > before) == preempts


def test_logprobs_are_absent_unless_asked_for(llm):
    (result,) = llm.generate([PROMPT], exactly(2))
    assert result.prompt_logprobs is result.outputs[0].logprobs is result.outputs[0].cumulative_logprob is None


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, np.float32("inf"), 10**400, "1", [1]], ids=type)
@pytest.mark.parametrize(
    "name",
    [
        *("n", "temperature", "top_p", "top_k", "min_p", "seed", "max_tokens", "min_tokens"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "logprobs", "prompt_logprobs"),
    ],
)
def test_what_is_no_finite_number_is_refused(name, bad):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: bad})


@pytest.mark.parametrize(
    ("prompt", "changes", "message"),
    [
        ([], {}, "empty"),
        ([3, VOCAB], {}, f"{VOCAB} in the prompt"),
        ([-1, 3], {}, "-1 in the prompt"),
        ([2**64], {}, "in the prompt"),
        ([3, math.nan], {}, "list of integers"),
        ([3], {"stop_token_ids": [VOCAB]}, "in stop_token_ids"),
        ([3], {"stop_token_ids": [-1]}, "stop_token_ids"),
        ([3], {"logit_bias": {VOCAB: 1}}, "in logit_bias"),
        ([3], {"logit_bias": {"-1": 1}}, "logit_bias"),
        ([3], {"logit_bias": {3: math.nan}}, "logit_bias"),
        ([3], {"logit_bias": {3: -math.inf}}, "logit_bias"),
        ([3], {"logprobs": 10**6}, "at most 20"),
        ([3], {"prompt_logprobs": 10**6}, "at most 20"),
        ([3], {"temperature": math.nan}, "temperature"),
    ],
)
def test_a_bad_request_never_reaches_the_device(llm, model, prompt, changes, message):
    params = exactly(3, temperature=0)
    vars(params).update(changes)  # after its own check
    with pytest.raises(ValueError, match=message):
        llm.generate([PROMPT, {"prompt_token_ids": prompt}], [exactly(3), params])
    assert not llm.engine.has_work and not llm.engine.backend.state["step"].any()
    assert reply(llm, exactly(3, temperature=0)).token_ids == greedy(model, PROMPT, 3)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_logit_that_is_not_finite_fails_the_request(bad, caplog):
    (sequence,) = sample_from([0, 1, bad], exactly(3))
    assert (sequence.tokens, sequence.finish_reason) == ([0], "error")
    assert "not finite" in caplog.text


@pytest.fixture(scope="module")
def poisoned(model, tmp_path_factory):
    root, broken = tmp_path_factory.mktemp("poisoned"), copy.deepcopy(model)
    broken.get_input_embeddings().weight[POISON] = math.nan
    broken.save_pretrained(root / "model")
    return soar.compile(root / "model", root / "artifact", target="cpu")


def test_logits_that_are_not_finite_fail_only_their_request(poisoned, model):
    llm, good = LLM(poisoned, backend="cpu"), exactly(4, temperature=0)
    each = [good, exactly(4, top_p=0.5), exactly(4, prompt_logprobs=1), exactly(4, logit_bias={POISON: 100}), good]
    results = llm.generate([[5, 6], [5, POISON], [5, POISON, 6, 7], [5, 6], [7, 8]], each)
    assert [result.outputs[0].finish_reason for result in results] == ["length", "error", "error", "error", "length"]
    assert tokens(results) == [greedy(model, [5, 6], 4), [], [], [POISON], greedy(model, [7, 8], 4)]
    assert llm.engine.scheduler.cache.usage == 0


def test_a_failing_request_does_not_take_down_those_that_share_its_prefix(poisoned, model):
    llm, prefix = LLM(poisoned, backend="cpu"), list(range(20, 20 + PAGE_TOKENS))
    prompts = [[*prefix, POISON], [*prefix, 5], [*prefix, POISON, 6]]
    results = llm.generate(prompts, exactly(4, temperature=0)) + llm.generate(prompts[1], exactly(4, temperature=0))
    assert [result.outputs[0].finish_reason for result in results] == ["error", "length", "error", "length"]
    assert tokens(results[1::2]) == [greedy(model, prompts[1], 4)] * 2
