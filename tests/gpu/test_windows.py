"""Sliding windows give their pages back on the GPU, under the host's steps and in the resident loop."""

from dataclasses import replace

import pytest

import soar
from soar import LLM
from soar.runtime.backends import choose_backend
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.targets import TARGETS
from tests.support.engines import NGRAM, exactly, fill_pool_with_nan, is_idle, tokens
from tests.support.families import random_prompts
from tests.support.windows import among_nan, check_long_replies, windowed_model

pytestmark = pytest.mark.gpu

WINDOW = 100
LIMITS = {"backend": "cuda", "max_num_batched_tokens": 256, "max_num_seqs": 8}


def compiled(folder, name, **options):
    """A lone sequence reads tiles of keys that are longer than a page, and from 200 tokens on its context is split."""
    target = replace(TARGETS[choose_backend("cuda")[1]], decode_buckets=(1, 8), mixed_buckets=(256,), split_context=400)
    return soar.compile(folder / "model", folder / name, target=target, **options)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exact")
    return windowed_model(folder / "model", WINDOW), compiled(folder, "artifact")


@pytest.mark.parametrize("options", [{}, {"resident": True}, {"speculative_config": NGRAM}], ids=str)
def test_replies_longer_than_the_pool_are_those_of_transformers(options, exact):
    model, artifact = exact
    llm = LLM(artifact, kv_cache_tokens=5 * PAGE_TOKENS, **LIMITS, **options)
    fill_pool_with_nan(llm.engine.backend)
    check_long_replies(llm, model, 75)


def test_the_resident_loop_goes_on_in_the_pages_that_it_has_passed(exact):
    """With no pages given back, these would need 36 of the pool's 24."""
    prompts, limits = random_prompts([1, 40, 63, 64]), LIMITS | {"kv_cache_tokens": 24 * PAGE_TOKENS}
    host, llm = (LLM(exact[1], resident=resident, **limits) for resident in (False, True))
    assert tokens(llm.generate(prompts, exactly(512))) == tokens(host.generate(prompts, exactly(512)))
    assert llm.engine.stepper.rings.published and not llm.engine.scheduler.preemptions and is_idle(llm)


def test_in_16_bits_the_logprobs_are_those_with_every_page_kept(tmp_path):
    """The same kernels run on the same batches, so not a bit may differ. Prompts load their keys by TMA."""
    windowed_model(tmp_path / "model", WINDOW, head_size=64)
    replies = []
    for name, disabled in ("sliding", []), ("kept", ["assign_block_tables"]):
        artifact = compiled(tmp_path, name, dtype="bfloat16", disable_pass=disabled)
        llm = LLM(artifact, kv_cache_tokens=24 * PAGE_TOKENS, enable_prefix_caching=False, **LIMITS)
        assert bool(llm.engine.scheduler.cache.sliding) == (name == "sliding")
        batches = random_prompts([150]), random_prompts([600, 3, 130])
        replies.append([(each.tokens, each.logprobs) for batch in batches for each in among_nan(llm, batch, 80)])
    assert replies[0] == replies[1]
