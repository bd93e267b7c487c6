"""The resident loop on the real driver, where the device and the host truly run at once."""

import asyncio
import random
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import soar
from soar import LLM, AsyncLLM, SamplingParams
from soar.runtime.backends import choose_backend
from soar.runtime.engine.resident.layout import RING_STEPS
from soar.targets import TARGETS
from tests.support.constraints import byte_model, check_a_mixed_batch
from tests.support.families import greedy, random_prompts

pytestmark = pytest.mark.gpu

LIMITS = {"kv_cache_tokens": 16384, "max_num_batched_tokens": 512}
ENDLESS = """
import signal, sys
from soar import LLM, SamplingParams

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
llm = LLM(sys.argv[1], resident=True, kv_cache_tokens=16384, max_num_batched_tokens=512)
while True:
    try:
        print("running", flush=True)
        while True:
            llm.generate([[7]] * 3, SamplingParams(max_tokens=4000, ignore_eos=True), use_tqdm=False)
    except KeyboardInterrupt:
        llm.generate([[7]], SamplingParams(max_tokens=9), use_tqdm=False)
"""


def with_few_buckets(folder):
    target = TARGETS[choose_backend("cuda")[1]]
    target = replace(target, decode_buckets=(1, 8, 64), mixed_buckets=(512,), split_context=200)
    return byte_model(folder, target=target)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return with_few_buckets(tmp_path_factory.mktemp("resident"))


def random_requests(count):
    rng = random.Random(count)
    kinds = [{"temperature": 0}, {}, {"top_p": 0.9, "logprobs": 2}, {"repetition_penalty": 1.3, "min_tokens": 9}]
    params = [
        SamplingParams(seed=seed, max_tokens=rng.randint(9, 600), **kinds[seed % len(kinds)]) for seed in range(count)
    ]
    return random_prompts([rng.randint(1, 200) for _ in params]), params


def replies(results):
    return [(result.outputs[0].token_ids, result.outputs[0].finish_reason) for result in results]


@pytest.mark.parametrize(("requests", "kv_cache_tokens"), [(1, 1024), (48, 32768), (24, 1024)])
def test_replies_are_those_of_the_host_loop(requests, kv_cache_tokens, compiled):
    """The last pool is too small, so the loop runs out of pages."""
    limits, (prompts, params) = LIMITS | {"kv_cache_tokens": kv_cache_tokens}, random_requests(requests)
    host, llm = (LLM(compiled[1], resident=resident, **limits) for resident in (False, True))
    assert replies(llm.generate(prompts, params)) == replies(host.generate(prompts, params))
    scheduler = llm.engine.scheduler
    assert llm.engine.stepper.rings.published and scheduler.cache.usage == 0
    assert bool(scheduler.preemptions) == (requests == 24)


@pytest.mark.gate
def test_constrained_and_free_replies_are_those_of_transformers(tmp_path):
    model, artifact = with_few_buckets(tmp_path)
    llm = LLM(artifact, resident=True, **LIMITS)
    check_a_mixed_batch(llm, model, [290, 3, 50, 52])
    (prompt,) = random_prompts([150])
    (result,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=70, ignore_eos=True))
    assert result.outputs[0].token_ids == greedy(model, prompt, 70) and llm.engine.stepper.rings.published == 69


def test_requests_come_and_go_while_the_loop_runs(compiled):
    prompts, params = random_requests(24)
    expected = replies(LLM(compiled[1], **LIMITS).generate(prompts, params))
    engine = AsyncLLM(compiled[1], resident=True, **LIMITS)

    async def reply(number):
        await asyncio.sleep(number * 0.005)
        async for result in engine.generate(prompts[number], params[number], str(number)):
            if number % 3 == 0:
                await engine.abort(str(number))
            last = result
        return last

    async def together():
        return await asyncio.gather(*map(reply, range(len(prompts))))

    try:
        got = replies(asyncio.run(together()))
    finally:
        engine.shutdown()
    for (tokens, reason), whole in zip(got, expected, strict=True):
        assert (tokens, reason) in (whole, (whole[0][: len(tokens)], "abort"))


def test_with_no_word_from_the_host_the_loop_ends_when_its_ring_is_full(compiled):
    llm = LLM(compiled[1], resident=True, **LIMITS)
    steps = llm.stream([7], SamplingParams(max_tokens=4000, ignore_eos=True))
    next(steps)
    llm.engine.backend.synchronise()
    assert llm.engine.stepper.rings.has_ended and llm.engine.stepper.rings.published == RING_STEPS


@pytest.mark.whole_gpu
def test_ctrl_c_and_a_kill_leave_the_gpu_free(compiled):
    command, root = [sys.executable, "-c", ENDLESS, compiled[1]], Path(soar.__file__).parents[1]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=root) as child:
        try:
            for sent in signal.SIGINT, signal.SIGINT, signal.SIGKILL:
                assert child.stdout.readline() == "running\n"
                with pytest.raises(subprocess.TimeoutExpired):
                    child.wait(0.2)
                child.send_signal(sent)
            assert child.wait(60) == -signal.SIGKILL
        finally:
            child.kill()
    check_a_mixed_batch(LLM(compiled[1], resident=True, **LIMITS), compiled[0], [3, 9])
