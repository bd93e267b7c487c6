"""`AsyncLLM`: against transformers on the CPU, and on the parrot where the timing matters."""

import asyncio
from contextlib import aclosing

import pytest

import soar
from soar import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine, EngineDeadError, RequestOutputKind, SamplingParams
from soar.runtime.engine import start as engine_start
from tests.support import parrot
from tests.support.families import greedy, random_prompts
from tests.support.folders import copy_with_tokenizer
from tests.support.servers import byte_artifact, until

ENDLESS = SamplingParams(max_tokens=8000, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("async")
    artifact = soar.compile(copy_with_tokenizer(tiny("llama").folder, root / "model"), root / "artifact", target="cpu")
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=artifact, backend="cpu", kv_cache_tokens=2048))
    yield engine
    engine.shutdown()


@pytest.fixture
def echoing(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(engine_start, "open_backend", parrot.opener(0.002))
    engine = AsyncLLM(byte_artifact(tmp_path_factory.getbasetemp()), max_num_seqs=2)
    yield engine
    engine.shutdown()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


async def collect(results):
    return [each async for each in results]


def is_idle(engine):
    inner = engine.llm.engine
    return not inner.has_work and inner.scheduler.cache.usage == 0 and not engine._streams


def test_concurrent_requests_get_transformers_tokens(engine, tiny):
    async def main():
        params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
        return await asyncio.gather(*(collect(engine.generate(each, params, str(each))) for each in prompts))

    prompts = random_prompts([1, 5, 70, 130])
    for prompt, results in zip(prompts, run(main()), strict=True):
        expected = greedy(tiny("llama").model, prompt, 12)
        assert [each.finished for each in results] == [False] * (len(results) - 1) + [True]
        assert (results[-1].request_id, results[-1].outputs[0].token_ids) == (str(prompt), expected)
        assert all(each.outputs[0].token_ids == expected[: len(each.outputs[0].token_ids)] for each in results)


def test_deltas_add_up_to_the_final_result(engine):
    def results(kind):
        params = SamplingParams(n=3, seed=1, max_tokens=20, logprobs=2, stop="w7", output_kind=kind)
        return run(collect(engine.generate("w8 w9", params, "same")))  # each on an event loop of its own

    (final,) = results(RequestOutputKind.FINAL_ONLY)
    deltas = [delta for result in results(RequestOutputKind.DELTA) for delta in result.outputs]
    assert results(RequestOutputKind.CUMULATIVE)[-1] == final and len(final.outputs) == 3
    for whole in final.outputs:
        own = [delta for delta in deltas if delta.index == whole.index]
        assert "".join(delta.text for delta in own) == whole.text
        assert [token for delta in own for token in delta.token_ids] == whole.token_ids
        assert [entries for delta in own for entries in delta.logprobs] == whole.logprobs
        assert own[-1].cumulative_logprob == pytest.approx(whole.cumulative_logprob)
        assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + [whole.finish_reason]


def test_a_request_joins_the_running_batch_and_abort_ends_one(echoing):
    async def main():
        long = echoing.generate("abc", ENDLESS, "long")
        await anext(long)
        short = await collect(echoing.generate("xy", SamplingParams(max_tokens=4), "short"))
        await echoing.abort(["long", "unknown"])
        return short[-1], (await collect(long))[-1]

    short, long = run(main())
    assert short.outputs[0].text == "xyxy"
    assert long.finished and long.outputs[0].finish_reason == "abort" and long.outputs[0].text.startswith("a")
    until(lambda: is_idle(echoing))


@pytest.mark.parametrize("pause", [0, 0.05], ids=["while reading the prompt", "while running or queued"])
@pytest.mark.parametrize("how", ["cancel", "abort"])
def test_ending_requests_early_frees_all(echoing, pause, how):
    async def main():
        tasks = {name: asyncio.create_task(collect(echoing.generate("abc", ENDLESS, name))) for name in "abcd"}
        await asyncio.sleep(pause)
        for name, task in tasks.items():
            task.cancel() if how == "cancel" else await echoing.abort(name)
        return await asyncio.gather(*tasks.values(), return_exceptions=True)

    for ended in run(main()):
        assert isinstance(ended, asyncio.CancelledError) or ended[-1].outputs[0].finish_reason == "abort"
    until(lambda: is_idle(echoing), 5)


def test_a_reader_that_lags_gets_one_larger_delta(echoing):
    async def main():
        params = SamplingParams(max_tokens=100, output_kind=RequestOutputKind.DELTA)
        results = echoing.generate("ab", params, "slow")
        first = await anext(results)
        await asyncio.to_thread(until, lambda: not echoing.llm.engine.has_work and not echoing.thread.unfinished)
        return [first, *await collect(results)]

    results = run(main())
    assert len(results) <= 2 and "".join(each.outputs[0].text for each in results) == "ab" * 50


def test_an_id_is_free_once_its_last_result_is_out(echoing):
    async def main():
        params = SamplingParams(max_tokens=2, output_kind=RequestOutputKind.FINAL_ONLY)
        unclosed = [echoing.generate(prompt, params, "same") for prompt in ("ab", "cd")]
        return [(await anext(results)).outputs[0].text for results in unclosed]

    assert run(main()) == ["ab", "cd"]


def test_bad_requests_leave_it_usable(echoing):
    async def main():
        async with aclosing(echoing.generate("a", ENDLESS, "taken")) as running:
            await anext(running)
            for prompt, params, name in (
                ("a", ENDLESS, "taken"),
                ("", ENDLESS, "new"),
                ([999], ENDLESS, "new"),
                ("a", {}, "new"),
            ):
                with pytest.raises(ValueError):
                    await collect(echoing.generate(prompt, params, name))
            return await collect(echoing.generate("ok", SamplingParams(max_tokens=2), "new"))

    assert run(main())[-1].outputs[0].text == "ok"
    until(lambda: is_idle(echoing), 5)


@pytest.mark.parametrize("cause", ["failed", "shut down"])
def test_when_the_engine_ends_every_request_fails(echoing, cause):
    async def main():
        running = echoing.generate("a", ENDLESS, "running")
        await anext(running)
        if cause == "shut down":
            echoing.shutdown()
        for results in echoing.generate([parrot.CRASH], ENDLESS, "new"), running:
            with pytest.raises(EngineDeadError, match=cause):
                await collect(results)
        with pytest.raises(EngineDeadError, match=cause):
            await echoing.check_health()

    run(main())
