"""Speculation changes no token, on tiny models against transformers."""

import json

import numpy as np
import pytest
import torch

import soar
from soar import LLM, SamplingParams, SoarError
from soar.runtime.artifact.reader import Artifact
from soar.runtime.backends.cpu import CpuBackend
from soar.runtime.cache.spec import PAGE_TOKENS, page_bytes
from soar.runtime.engine.speculation.config import SpeculativeConfig
from soar.runtime.engine.speculation.start import leave_room_for_draft
from soar.runtime.options import EngineOptions
from tests.support.distributions import distribution, fits
from tests.support.drafters import noisy_copy
from tests.support.engines import NGRAM, exactly, fill_pool_with_nan, is_idle, tokens
from tests.support.families import greedy, logits, random_model, random_prompts, tiny_config
from tests.support.folders import WORDS, copy_with_tokenizer
from tests.support.variants import LIMITS, compile_variants

PROMPTS = random_prompts([5, 60, 70])


@pytest.fixture(scope="module")
def llama(tiny):
    return tiny("llama")


@pytest.fixture(scope="module")
def draft(llama, tmp_path_factory):
    return {"model": noisy_copy(llama.model, tmp_path_factory.mktemp("draft"))}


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
    settings, bias = {"temperature": 0.8, "top_k": 4}, torch.zeros(101)
    prompt = [1, 2, 3, 4, 2, 1]
    bias[prompt] = 20 * (config == NGRAM)  # so that lookup finds a match

    def next_token(ids):
        return distribution(logits(llama.model, ids)[-1] + bias, **settings)

    def last_token(ids):
        chances = next_token(ids)
        if len(ids) == len(prompt) + count - 1:
            return chances
        return sum(chances[token] * last_token([*ids, int(token)]) for token in chances.nonzero()[0])

    llm = start(llama.artifact, config, pages=128, max_num_seqs=50)
    params = exactly(count, n=600, seed=1, logit_bias=dict(enumerate(bias.tolist())), **settings)
    drawn = np.array(tokens(llm.generate([prompt], params)))[:, -1]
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
    options = leave_room_for_draft(EngineOptions(), Artifact(draft["model"]), target, "cpu")
    page = page_bytes(target.model.caches)
    assert options.cache_size(target.model, 10 * page, 100 * page) == (5, 0)
    engine = LLM(llama.artifact, backend="cpu", speculative_config=draft).engine
    assert engine.stepper.draft_model.cache.pool.blocks == engine.backend.pages


def test_a_draft_model_makes_do_with_the_memory_that_is_left(llama, draft, monkeypatch, always):
    page = page_bytes(Artifact(llama.artifact).model.caches)
    memory = iter([(40 * page, 40 * page), (page, page)])
    monkeypatch.setattr("soar.runtime.backends.cpu.host_memory", lambda: next(memory))
    llm = LLM(llama.artifact, backend="cpu", speculative_config=draft)
    assert (llm.engine.backend.pages, llm.engine.stepper.draft_model.cache.pool.blocks) == (20, 1)
    assert tokens(llm.generate(PROMPTS, exactly(20))) == [greedy(llama.model, prompt, 20) for prompt in PROMPTS]
    assert llm.get_draft_counts().accepted_tokens > 0


def test_a_failed_start_frees_both_models(llama, draft, monkeypatch):
    closed = []
    monkeypatch.setattr(CpuBackend, "close", lambda self, close=CpuBackend.close: closed.append(self) or close(self))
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
        ({"method": "eagle", "model": "x"}, "must be one of draft_model, mtp, ngram"),
        ({"method": "mtp", "model": "x"}, "does not take model with the method mtp"),
        ({"method": "ngram", "model": "x"}, "does not take model with the method ngram"),
        ({"model": "x", "draft_tensor_parallel_size": 1}, "does not take draft_tensor_parallel_size"),
        ({"model": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens must be an integer at least 1"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "above prompt_lookup_max"),
    ],
)
def test_a_bad_config_is_refused_before_any_model_is_read(config, message):
    with pytest.raises(SoarError, match=message):
        LLM("/no/such/model", speculative_config=config)


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ({"method": "mtp"}, "mtp"),
        ({"method": "qwen3_next_mtp"}, "mtp"),
        ({"method": "deepseek_mtp"}, "mtp"),
        ({"model": "mtp"}, "mtp"),
        ({"model": "[ngram]"}, "ngram"),
        ({"method": "ngram_gpu"}, "ngram"),
    ],
)
def test_the_spellings_of_vllm(given, method):
    config = SpeculativeConfig.read(json.dumps(given | {"num_speculative_tokens": 2}))
    assert (config.method, config.most_tokens, config.model) == (method, 2, None)
