"""Speculation changes no token: in seeded simulation, and on tiny models against transformers."""

import copy
import json
import random
from collections import Counter

import numpy as np
import pytest
import torch

import soar
from soar import LLM, SamplingParams, SoarError
from soar.runtime.artifact.reader import Artifact
from soar.runtime.cache.spec import PAGE_TOKENS, page_bytes
from soar.runtime.engine.sequence import Sequence
from soar.runtime.engine.speculation.draft_model import DraftModel, _imitate
from soar.runtime.engine.speculation.ngram import NgramLookup
from soar.runtime.engine.speculation.pacing import GPU_ROWS, ROUND_COST, Pacer
from soar.runtime.engine.speculation.start import leave_room_for_draft
from soar.runtime.engine.speculation.stepper import SpeculativeStepper
from soar.runtime.options import EngineOptions
from tests.support import simulation
from tests.support.distributions import distribution, fits
from tests.support.engines import NGRAM, exactly, fill_pool_with_nan, is_idle, tokens
from tests.support.fake_backend import VOCAB, FakeBackend
from tests.support.families import greedy, logits, random_model, random_prompts, tiny_config
from tests.support.folders import WORDS, copy_with_tokenizer
from tests.support.variants import LIMITS, compile_variants

PROMPTS = random_prompts([5, 60, 70])


def drafter(wrong_share, cost=0.15, pages=32, max_seqs=8, max_tokens=128):
    return DraftModel(FakeBackend(pages, max_seqs, max_tokens, wrong_share), cost)


def speculating(proposer, max_seqs=8, max_tokens=128, **limits):
    stepper = SpeculativeStepper(proposer, 4, GPU_ROWS, max_tokens)
    return simulation.start(max_seqs=max_seqs, max_tokens=max_tokens, stepper=stepper, **limits)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 40), marks=pytest.mark.slow)], ids=["few", "many"])
@pytest.mark.parametrize("method", ["draft_model", "ngram"])
def test_random_traffic(method, seeds, always):
    seen = Counter()
    for pages, draft_pages, max_seqs, max_tokens in [(2, 2, 3, 8), (4, 4, 4, 16), (9, 3, 8, 64), (64, 64, 5, 100)]:
        for seed in seeds:
            proposer = NgramLookup(range(1, 3))
            if method == "draft_model":
                proposer = drafter(0.2, pages=draft_pages, max_seqs=max_seqs, max_tokens=max_tokens)
            engine = speculating(proposer, max_seqs, max_tokens, pages=pages)
            seen += simulation.simulate(engine, random.Random(f"{pages} {seed}"), requests=8, turns=6)
            seen += engine.stepper.draft_counts._asdict()
    assert 0 < seen["accepted_tokens"] < seen["draft_tokens"]
    assert all(seen[each] for each in ("stop", "length", "error", "abort in decode", "resumed page", "preemption"))


def run(engine, count, max_tokens):
    sequences = [simulation.add(engine, [3, 4, token], max_tokens) for token in range(count)]
    simulation.drain(engine)
    for sequence in sequences:
        simulation.check_result(sequence)


def test_a_perfect_draft_model_computes_each_token_once_and_the_target_takes_five_a_step():
    proposer = drafter(0)
    engine = speculating(proposer)
    run(engine, 1, 202)
    assert engine.stepper.draft_counts.acceptance == 1
    assert [step.tokens for step in engine.backend.submitted] == [3, 1, *[5] * 40]
    assert sum(step.tokens for step in proposer.backend.submitted) == 3 + 202 - 2  # the last two need no guess


def test_a_draft_models_cache_is_salted_as_the_targets_is():
    assert _imitate(Sequence([1], SamplingParams(), 9, salt="a")).allocation.salt == "a"


def test_the_draft_model_frees_the_pages_of_sequences_that_have_ended():
    proposer = drafter(0)
    engine = speculating(proposer)
    run(engine, 6, 100)
    run(engine, 1, 10)
    assert proposer.cache.pool.free == proposer.cache.pool.blocks - 1


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("cost", [0, 0.15, 0.4])
def test_drafts_that_never_hit_stop_being_made(cost, batch):
    """By the pacer's own model of time. benchmarks/speculation.py measures it."""

    def time(backend):
        return sum(1 + step.tokens / GPU_ROWS for step in backend.submitted)

    plain, proposer = simulation.start(pages=64), drafter(1, cost, pages=64)
    engine = speculating(proposer, pages=64)
    for each in (plain, engine) * 2:
        run(each, batch, 500)
    rounds = sum(step.samples > batch for step in engine.backend.submitted)
    assert engine.stepper.draft_counts.accepted_tokens < 1000 * batch / VOCAB  # it hits only by chance
    assert rounds > 1  # and keeps trying
    assert time(engine.backend) + cost * time(proposer.backend) + ROUND_COST * rounds < 1.05 * time(plain.backend)


@pytest.mark.parametrize(("prompt", "reply", "is_drafted"), [(480, 5, False), (480, 30, True), (20, 5, True)])
def test_a_prompt_is_drafted_for_only_after_its_first_token_and_if_that_pays(prompt, reply, is_drafted):
    proposer = drafter(0, cost=0.3)
    engine = speculating(proposer)
    sequence = simulation.add(engine, [7] * prompt, reply)
    while len(sequence.tokens) == prompt:
        engine.step()
    assert not proposer.backend.submitted
    simulation.drain(engine)
    assert bool(proposer.backend.submitted) == is_drafted


def test_drafts_come_back_when_they_hit_again():
    proposer = drafter(1)
    engine = speculating(proposer)
    run(engine, 1, 300)
    proposer.backend.wrong_share, before = 0, len(engine.backend.submitted)
    run(engine, 1, 300)
    assert len(engine.backend.submitted) - before < 120


def test_drafts_shorten_with_load_and_with_misses():
    def lengths(acceptance):
        pacer = Pacer(8, GPU_ROWS, 0.15, accepted=1000 * acceptance, judged=1000)
        return [pacer.best_length(rows, rows) for rows in (1, 32, 128, 512)]

    good, fair, poor = map(lengths, (0.9, 0.6, 0.2))
    assert good == sorted(good, reverse=True) and good[0] > good[2] > 0 == good[3]
    assert good[0] > fair[0] > 0 and not any(poor)


@pytest.mark.parametrize(
    ("text", "guess"),
    [
        ("1 2 3 4 5 6 1 2", "3 4 5"),
        ("1 2 7 0 0 1 2 8 0 0 1 2", "8 0 0"),  # the latest match
        ("9 1 2 7 0 0 1 2 8 0 9 1 2", "7 0 0"),  # the longest match
        ("5 1 2 1 2", "1 2 1"),  # a loop
        ("1 2 3 2", None),  # one token is too short a match
        ("1", None),
        ("2000000 55296 7 8 9 2000000 55296", "7 8 9"),  # ids that are no characters
    ],
)
def test_lookup(text, guess):
    sequence = Sequence(list(map(int, text.split())), SamplingParams(), 100)
    guesses = NgramLookup(range(2, 4)).propose({sequence: 3}, None)
    assert guesses.get(sequence) == (guess and list(map(int, guess.split())))


@pytest.fixture(scope="module")
def llama(tiny):
    return tiny("llama")


@pytest.fixture(scope="module")
def draft(llama, tmp_path_factory):
    """The same model with a noisy head, so that it is often right."""
    root, model = tmp_path_factory.mktemp("draft"), copy.deepcopy(llama.model)
    head = model.lm_head.weight
    head += 0.3 * head.std() * torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(root / "model")
    return {"model": soar.compile(root / "model", root / "artifact", target="cpu")}


@pytest.fixture(params=["draft_model", "ngram"])
def config(request):
    return NGRAM if request.param == "ngram" else request.getfixturevalue("draft")


def start(artifact, config=None, pages=32, **options):
    return LLM(artifact, backend="cpu", kv_cache_tokens=pages * PAGE_TOKENS, speculative_config=config, **options)


def compiled(folder):
    return soar.compile(folder, folder.with_suffix(".soar"), target="cpu")


@pytest.fixture(scope="module")
def speaking(llama, tmp_path_factory):
    return compiled(copy_with_tokenizer(llama.folder, tmp_path_factory.mktemp("speaking") / "model"))


def had_hits_and_misses(llm):
    return 0 < llm.get_draft_counts().acceptance < 1


@pytest.mark.parametrize("limits", [{}, {"pages": 4, "max_num_batched_tokens": 24}], ids=["roomy", "pressed"])
def test_greedy_tokens_are_transformers(llama, config, limits, always):
    llm = start(llama.artifact, config, **limits)
    fill_pool_with_nan(llm.engine.backend)
    assert tokens(llm.generate(PROMPTS, exactly(70))) == [greedy(llama.model, prompt, 70) for prompt in PROMPTS]
    assert had_hits_and_misses(llm) and is_idle(llm) and bool(llm.engine.scheduler.preemptions) == bool(limits)


def test_seeded_tokens_and_logprobs_are_those_of_plain_decoding(llama, config, always):
    settings = {"temperature": 0.7, "top_p": 0.9, "frequency_penalty": -0.3, "logit_bias": {7: 2}, "min_tokens": 20}
    params = SamplingParams(n=2, seed=5, max_tokens=60, logprobs=2, **settings)
    llm = start(llama.artifact, config)
    ours, plain = (each.generate(PROMPTS, params) for each in (llm, start(llama.artifact)))
    assert tokens(ours) == tokens(plain) and had_hits_and_misses(llm)
    for prompt, result in zip(PROMPTS, ours, strict=True):
        output = result.outputs[1]
        expected = logits(llama.model, prompt + output.token_ids[:-1])[len(prompt) - 1 :].log_softmax(-1)
        for entries, row in zip(output.logprobs, expected, strict=True):
            assert [entry.logprob for entry in entries.values()] == pytest.approx(row[list(entries)], abs=1e-3)


def test_sampled_tokens_have_the_distribution_of_the_target(llama, config, always):
    """The first token that is drawn from a draft's row when the draft is right."""
    count = 3 if config == NGRAM else 4
    settings, repeats = {"temperature": 0.8, "top_k": 4}, ([a, 0, b, a] for a in range(1, 9) for b in range(101))
    prompt = next(ids for ids in repeats if greedy(llama.model, ids, 2)[1] == ids[2])  # so lookup guesses well too

    def next_token(ids):
        return distribution(logits(llama.model, ids)[-1], **settings)

    def last_token(ids):
        chances = next_token(ids)
        if len(ids) == len(prompt) + count - 1:
            return chances
        return sum(chances[token] * last_token([*ids, int(token)]) for token in chances.nonzero()[0])

    llm = start(llama.artifact, config, pages=128, max_num_seqs=50)
    drawn = np.array(tokens(llm.generate([prompt], exactly(count, n=600, seed=1, **settings))))[:, -1]
    assert llm.get_draft_counts().accepted_tokens > 50 and fits(drawn, last_token(prompt))
    assert not fits(drawn, next_token(prompt))


@pytest.mark.parametrize("length", range(9, 14))
def test_text_usage_and_cache_end_at_a_stop_inside_an_accepted_draft(llama, speaking, length, always):
    llm, prompt = start(speaking, {"model": llama.artifact}), PROMPTS[1][:52]  # so that some replies fill the page
    reply = greedy(llama.model, prompt, 20)
    words = [WORDS[token] for token in reply]
    stops = {"stop": " ".join(words[length - 3 : length]), "include_stop_str_in_output": True}
    for params in exactly(20, skip_special_tokens=False, **stops), exactly(length, skip_special_tokens=False):
        llm.engine.reset()
        (output,) = list(llm.stream(prompt, params))[-1].outputs
        assert (output.token_ids, output.text.split()) == (reply[:length], words[:length])
        (again,) = llm.generate([prompt + reply], exactly(1))
        assert again.num_cached_tokens <= len(prompt) + length
    assert llm.get_draft_counts().acceptance == 1 and is_idle(llm)


def test_the_kernels_check_drafts_too(llama, draft, tmp_path, always):
    """Across the edge of a page, where attention also starts to split."""
    artifact = compile_variants(llama.folder, tmp_path / "artifact")
    config = draft | {"num_speculative_tokens": 2}
    llm = LLM(artifact, backend="interpreter", speculative_config=config, **LIMITS)
    params = exactly(8, temperature=0.5, seed=3, repetition_penalty=1.3)
    assert tokens(llm.generate([PROMPTS[1]], params)) == tokens(start(llama.artifact).generate([PROMPTS[1]], params))
    assert llm.get_draft_counts().accepted_tokens > 0


def test_a_draft_model_with_a_shorter_context_stops_there(llama, tmp_path, always):
    random_model(tiny_config("gpt2", max_position_embeddings=20)).save_pretrained(tmp_path / "short")
    llm = start(llama.artifact, json.dumps({"model": str(compiled(tmp_path / "short"))}))
    assert tokens(llm.generate(PROMPTS, exactly(30))) == [greedy(llama.model, prompt, 30) for prompt in PROMPTS]
    assert 0 < llm.get_draft_counts().drafts < 20


def test_both_pools_fit_in_the_share_of_memory(llama, draft):
    target = Artifact(llama.artifact)
    options = leave_room_for_draft(EngineOptions(), Artifact(draft["model"]), target, "cpu", "cpu")
    page = page_bytes(target.model.caches)
    assert options.cache_size(target.model, 10 * page, 100 * page) == (5, 0)
    engine = LLM(llama.artifact, backend="cpu", speculative_config=draft).engine
    assert engine.stepper.proposer.cache.pool.blocks == engine.backend.pages


def test_a_draft_model_makes_do_with_the_memory_that_is_left(llama, draft, monkeypatch, always):
    page = page_bytes(Artifact(llama.artifact).model.caches)
    memory = iter([(40 * page, 40 * page), (page, page)])
    monkeypatch.setattr("soar.runtime.backends.cpu.host_memory", lambda: next(memory))
    llm = LLM(llama.artifact, backend="cpu", speculative_config=draft)
    assert (llm.engine.backend.pages, llm.engine.stepper.proposer.cache.pool.blocks) == (20, 1)
    assert tokens(llm.generate(PROMPTS, exactly(20))) == [greedy(llama.model, prompt, 20) for prompt in PROMPTS]
    assert llm.get_draft_counts().accepted_tokens > 0


def test_a_failed_start_frees_both_models(llama, draft, monkeypatch):
    closed = []
    monkeypatch.setattr("soar.runtime.backends.cpu.CpuBackend.close", lambda backend: closed.append(backend))
    with pytest.raises(SoarError, match="the KV pool holds 64 tokens"):
        LLM(llama.artifact, backend="cpu", speculative_config=draft, kv_cache_tokens=64, max_model_len=100)
    assert len(set(closed)) == 2


def test_another_vocabulary_is_refused(llama, speaking, tmp_path):
    random_model(tiny_config("llama", vocab_size=50)).save_pretrained(tmp_path / "small")
    with pytest.raises(SoarError, match="vocabulary has 50 tokens, and the model's has 101"):
        start(llama.artifact, {"model": compiled(tmp_path / "small")})
    theirs = copy_with_tokenizer(llama.folder, tmp_path / "theirs")
    file = theirs / "tokenizer.json"
    file.write_text(file.read_text().replace('"w7"', '"other"'))
    with pytest.raises(SoarError, match="numbers its tokens differently"):
        start(speaking, {"model": compiled(theirs)})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{model", "not valid JSON"),
        ([4], "must be a dict"),
        ({}, "needs a draft model or a method"),
        ({"model": ""}, "needs a draft model or a method"),
        ({"method": "eagle", "model": "x"}, "must be one of draft_model, ngram"),
        ({"method": "ngram", "model": "x"}, "does not take model with the method ngram"),
        ({"model": "x", "draft_tensor_parallel_size": 1}, "does not take draft_tensor_parallel_size"),
        ({"model": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens must be an integer at least 1"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "above prompt_lookup_max"),
    ],
)
def test_a_bad_config_is_refused_before_any_model_is_read(config, message):
    with pytest.raises(SoarError, match=message):
        LLM("/no/such/model", speculative_config=config)
