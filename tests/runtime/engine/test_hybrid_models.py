"""Real models with recurrent states, through every feature of the engine, against transformers."""

import logging
from contextlib import closing
from dataclasses import replace

import pytest
import torch

import soar
from soar import LLM
from soar.runtime.backends.cpu import CpuBackend
from soar.runtime.cache import states
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.ranks import start
from soar.targets import TARGETS
from tests.support.drafters import noisy_copy
from tests.support.engines import NGRAM, exactly, is_idle, tokens
from tests.support.families import logits, random_prompts
from tests.support.folders import copy_with_tokenizer
from tests.support.hybrids import hybrid_config, hybrid_model
from tests.support.ranks import workers_as_threads
from tests.support.servers import serving

TIGHT = {"max_num_batched_tokens": 100, "max_num_seqs": 4, "num_state_slots": 8}
TARGET = replace(TARGETS["cpu"], decode_buckets=(1, 16), mixed_buckets=(128,))
BACKENDS = ["cpu", pytest.param("interpreter", marks=pytest.mark.slow)]


def built(root, family, **options):
    model = hybrid_model(hybrid_config(family))
    model.save_pretrained(root / "model")
    return model, soar.compile(root / "model", root / "artifact", target=TARGET, **options)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return built(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


@pytest.fixture(autouse=True)
def a_snapshot_on_every_page(monkeypatch):
    monkeypatch.setattr(states, "SNAPSHOT_INTERVAL", PAGE_TOKENS)


def check(model, prompt, output):
    """The reply is greedy, and has transformers' logprobs. Those show a wrong state where the tokens would not."""
    expected = logits(model, prompt + output.token_ids)[len(prompt) - 1 : -1].log_softmax(1)
    assert output.token_ids == expected.argmax(1).tolist()
    got = [entries[token].logprob for entries, token in zip(output.logprobs, output.token_ids, strict=True)]
    torch.testing.assert_close(torch.tensor(got), expected.amax(1), rtol=0, atol=1e-3)


def generate(llm, model, prompts, count, **changes):
    results = llm.generate(prompts, exactly(count, logprobs=0, **changes))
    for prompt, result in zip(prompts, results, strict=True):
        for output in result.outputs:
            check(model, prompt, output)
    assert is_idle(llm)
    return results


def check_two_turns(llm, model):
    """A prompt is cut into chunks, and a reply crosses a page's end. Both leave a snapshot, which is then hit."""
    prompts = random_prompts([1, PAGE_TOKENS - 2, 2 * PAGE_TOKENS - 20])
    replies = tokens(generate(llm, model, prompts, 9))
    again = generate(llm, model, [prompts[1] + replies[1][:2] + [7], prompts[2][: PAGE_TOKENS + 5]], 3)
    return [result.num_cached_tokens for result in again]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", [None, "ngram", "draft_model"])
def test_prefix_hits_and_drafts(method, backend, hybrid, always, tmp_path):
    """The draft model is the model with a noisy head, so that both roll back."""
    model, artifact = hybrid
    config = {"model": noisy_copy(model, tmp_path)} if method == "draft_model" else {"ngram": NGRAM}.get(method)
    llm = LLM(artifact, backend=backend, speculative_config=config, **TIGHT)
    assert check_two_turns(llm, model) == [PAGE_TOKENS] * 2
    counts = llm.get_draft_counts()
    assert not method or counts.accepted_tokens < counts.draft_tokens
    assert method != "draft_model" or counts.accepted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_a_model_that_drafts_for_itself_is_always_right(backend, hybrid, always):
    model, artifact = hybrid
    llm = LLM(artifact, backend=backend, speculative_config={"model": artifact}, **TIGHT)
    generate(llm, model, random_prompts([PAGE_TOKENS - 9]), 20)
    assert llm.get_draft_counts().acceptance == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_choices_share_a_snapshot_and_survive_preemption(backend, hybrid):
    model, artifact = hybrid
    llm = LLM(artifact, backend=backend, kv_cache_tokens=4 * PAGE_TOKENS, **TIGHT)
    generate(llm, model, random_prompts([2 * PAGE_TOKENS - 2]), 6, n=3, temperature=1, top_k=1)
    assert llm.engine.scheduler.preemptions


@pytest.mark.parametrize("backend", BACKENDS)
def test_forks_resume_from_the_last_snapshot_with_prefix_caching_off(backend, hybrid):
    model, artifact = hybrid
    chat = LLM(artifact, backend=backend, enable_prefix_caching=False, **TIGHT).conversation()
    chat.append(random_prompts([PAGE_TOKENS - 1])[0]).generate(exactly(4))
    branches = chat.fork(2)
    prompts = [branch.append([token]).token_ids for token, branch in enumerate(branches)]
    for prompt, reply in zip(prompts, branches.generate(exactly(3, logprobs=0)), strict=True):
        check(model, prompt, reply)
    assert [branch.num_cached_tokens for branch in branches] == [PAGE_TOKENS] * 2


def test_prompt_logprobs_of_a_cached_prompt(hybrid):
    (model, artifact), (prompt,) = hybrid, random_prompts([110])
    llm = LLM(artifact, backend="cpu", **TIGHT)
    llm.generate([prompt], exactly(1))
    (result,) = llm.generate([prompt], exactly(1, prompt_logprobs=0))
    got = [entries[token].logprob for entries, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
    expected = logits(model, prompt).log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
    torch.testing.assert_close(torch.tensor(got), expected, rtol=0, atol=1e-3)


def test_the_log_says_when_slots_limit_the_batch(hybrid, caplog):
    with caplog.at_level(logging.INFO, "soar"):
        LLM(hybrid[1], backend="cpu", kv_cache_tokens=1024, num_state_slots=16)
    assert "a KV pool of 1024 tokens and 16 state slots, which run 14 sequences at once instead of 256." in caplog.text


@pytest.mark.slow
def test_the_resident_loop_leaves_no_snapshot_but_uses_them(hybrid):
    llm = LLM(hybrid[1], backend="interpreter", resident=True, **TIGHT)
    assert check_two_turns(llm, hybrid[0]) == [0, PAGE_TOKENS] and llm.engine.stepper.rings.published


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"backend": "cpu"}, {"backend": "interpreter", "resident": True}], ids=str)
def test_a_model_with_no_attention(options, tmp_path):
    model, artifact = built(tmp_path, "mamba2")
    llm = LLM(artifact, kv_cache_tokens=1, **options, **TIGHT)
    assert check_two_turns(llm, model)[1] == PAGE_TOKENS


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_a_deterministic_build_repeats_its_logprobs_exactly(backend, tmp_path, always):
    model, artifact = built(tmp_path, "qwen3_5_text", deterministic=True)
    prompt, other = random_prompts([PAGE_TOKENS + 20, 30])
    alone = LLM(artifact, backend=backend, enable_prefix_caching=False, **TIGHT)
    busy = LLM(artifact, backend=backend, speculative_config={"model": artifact}, **TIGHT)
    runs = (alone, [prompt]), (busy, [other, prompt]), (busy, [prompt])
    first, *others = (generate(llm, model, prompts, 8)[-1] for llm, prompts in runs)
    assert all(each.outputs[0].logprobs == first.outputs[0].logprobs for each in others)
    assert others[-1].num_cached_tokens == PAGE_TOKENS


@pytest.mark.slow
def test_ranks_agree_on_the_fewest_slots(tmp_path, monkeypatch):
    def short_of_memory(self, artifact, options, group):
        original(self, artifact, options, group)
        self.state_slots -= group.rank

    original = CpuBackend.__init__
    monkeypatch.setattr(CpuBackend, "__init__", short_of_memory)
    monkeypatch.setattr(start, "_start_workers", workers_as_threads)
    model, artifact = built(tmp_path, "qwen3_5_text", tensor_parallel_size=2)
    with closing(LLM(artifact, backend="cpu", **TIGHT)) as llm:
        assert llm.engine.scheduler.cache.states.pool.slots == TIGHT["num_state_slots"] - 1
        assert check_two_turns(llm, model) == [PAGE_TOKENS] * 2


@pytest.mark.slow
def test_the_server_reports_hits_and_snapshots(hybrid, tmp_path):
    (prompt,) = random_prompts([100])
    artifact = soar.compile(
        copy_with_tokenizer(hybrid[1].with_name("model"), tmp_path / "model"), tmp_path / "out", target="cpu"
    )
    with serving(artifact, "--backend=cpu", "--num-state-slots=4") as server:
        first, second = (server.complete(prompt, max_tokens=5, temperature=0).json() for _ in range(2))
        server.wait_until_idle()
        metrics = server.metrics()
    assert first["choices"] == second["choices"]
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == PAGE_TOKENS
    assert (metrics["state_snapshots"], metrics["state_slot_usage_ratio"]) == (1, 0)
