"""The runtime of a split model: what works across ranks, what is refused, and what happens when one is lost."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import pytest

import soar
from soar import LLM, SamplingParams, SoarError
from soar.runtime.artifact.reader import Artifact
from soar.runtime.backends import cuda
from soar.runtime.backends.cpu import CpuBackend
from soar.runtime.errors import LostRankError
from soar.runtime.ranks import distributed, loading, start
from soar.runtime.ranks.group import RankGroup
from soar.tools.bench.command import profile
from tests.support.constraints import byte_model, check_a_mixed_batch
from tests.support.engines import NGRAM
from tests.support.families import greedy, random_prompts
from tests.support.ranks import children, is_running, listening, torchrun, workers_as_threads
from tests.support.servers import serving, until

WORKER = "soar.runtime.ranks.worker"
LOOPBACK = "0100007F"
DYING = """
import subprocess, sys
from soar import cli
from soar.runtime.ranks import start
start.start_module = lambda _: subprocess.Popen(["sh", "-c", "read line; exit 9"], stdin=subprocess.PIPE, text=True)
sys.argv[1:] = ["serve", sys.argv[1], "--port=0"]
cli.main()
"""
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def artifact(tiny, tmp_path_factory):
    return soar.compile(tiny("llama").folder, tmp_path_factory.mktemp("split"), target="cpu", tensor_parallel_size=2)


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setattr(start, "_start_workers", workers_as_threads)


def reply(llm, prompt):
    return llm.generate([prompt], GREEDY, use_tqdm=False)[0].outputs[0].token_ids


def test_sampled_tokens_are_those_of_one_rank(artifact, tiny, threads):
    params = SamplingParams(n=3, seed=5, top_p=0.9, repetition_penalty=1.2, max_tokens=20, prompt_logprobs=0)
    prompts = random_prompts([300, 70, 2])  # the first needs two heads

    def tokens(path):
        with closing(LLM(path, backend="cpu", kv_cache_tokens=512)) as llm:
            return [[each.token_ids for each in out.outputs] for out in llm.generate(prompts, params)]

    assert tokens(artifact) == tokens(tiny("llama").artifact)


def test_with_lookup_drafts(artifact, tiny, threads, always):
    prompt = [3, 4, 5] * 6 + greedy(tiny("llama").model, [3, 4, 5] * 6, 30)
    with closing(LLM(artifact, backend="cpu", speculative_config=NGRAM)) as llm:
        (out,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=60, ignore_eos=True))
        assert out.outputs[0].token_ids == greedy(tiny("llama").model, prompt, 60)
        assert llm.get_draft_counts().drafts


def test_with_constraints(tmp_path, threads):
    model, artifact = byte_model(tmp_path, target="cpu", tensor_parallel_size=2)
    with closing(LLM(artifact, backend="cpu")) as llm:
        check_a_mixed_batch(llm, model, [5, 70, 2, 9])


@pytest.mark.parametrize("during", [["sample"], ["forward", "synchronise"]], ids=["once", "twice"])
def test_an_interrupt_strands_no_rank_and_caches_no_empty_page(during, artifact, tiny, threads, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (prompt,) = random_prompts([150])
    with closing(LLM(artifact, backend="cpu")) as llm:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            for method in during:
                patch.setattr(llm.engine.backend, method, interrupt)
            reply(llm, prompt)
        assert not llm.engine.has_work and reply(llm, prompt) == greedy(tiny("llama").model, prompt, 8)


def test_too_few_gpus_are_refused(artifact, threads, monkeypatch):
    monkeypatch.setattr(cuda, "find_gpu", lambda: SimpleNamespace(target="sm90"))
    monkeypatch.setattr(loading, "count_gpus", lambda: 1)
    with pytest.raises(SoarError, match="this machine has 1 for 2"):
        LLM(artifact, backend="cuda")


def test_a_wait_that_a_loss_cut_short_gives_no_token(artifact, threads, monkeypatch):
    """As on a GPU, where the wait for a step ends only because its collectives are aborted."""
    aborted, load = threading.Event(), start.load_shard
    monkeypatch.setattr(start, "load_shard", lambda *given: load(*given)._replace(abort=aborted.set))
    with closing(LLM(artifact, backend="cpu")) as llm:
        own = llm.engine.backend._local

        def lose(*_):
            raise LostRankError

        def sample(work):
            wait = type(own).sample(own, work)
            monkeypatch.setattr(RankGroup, "exchange", lose)
            return lambda: aborted.wait(60) and wait()

        own.sample = sample
        with pytest.raises(LostRankError):
            llm.generate([[4, 5]], SamplingParams(max_tokens=1))
        assert aborted.is_set()


def test_a_step_that_never_ends_is_given_up_on(artifact, threads, monkeypatch):
    aborted, load = threading.Event(), start.load_shard
    monkeypatch.setattr(start, "load_shard", lambda *given: load(*given)._replace(abort=aborted.set))
    monkeypatch.setattr(distributed, "PATIENCE", timedelta(0))
    with closing(LLM(artifact, backend="cpu")) as llm:
        monkeypatch.setattr(llm.engine.backend._local, "synchronise", lambda: aborted.wait(60))
        with pytest.raises(LostRankError, match="has waited"):
            llm.engine.backend.synchronise()


def test_a_rank_that_cannot_connect_leaves_no_other_waiting(tmp_path):
    never = threading.Event()

    def fail():
        raise SoarError("no room")

    def connect(rank):
        with closing(RankGroup.through_folder(str(tmp_path), rank, 2)) as group, pytest.raises(SoarError) as raised:
            loading._together(group, fail if rank else never.wait)
        return str(raised.value)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(connect, range(2))) == ["Rank 1: no room"] * 2
    never.set()


def test_it_runs_on_the_cpu_beside_a_gpu(artifact, tiny, threads, monkeypatch):
    monkeypatch.setattr(cuda, "find_gpu", lambda: SimpleNamespace(target="sm90"))
    with closing(LLM(artifact)) as llm:
        assert reply(llm, [4, 5]) == greedy(tiny("llama").model, [4, 5], 8)


def test_a_forked_child_is_refused_and_leaves_the_ranks_alone(artifact, tiny, threads, monkeypatch):
    with closing(LLM(artifact, backend="cpu")) as llm:
        with monkeypatch.context() as patch, pytest.raises(SoarError, match="fork"):
            patch.setattr(os, "getpid", lambda: 0)
            reply(llm, [4, 5])
        assert reply(llm, [4, 5]) == greedy(tiny("llama").model, [4, 5], 8)


def test_a_refused_llm_stops_its_ranks_at_once(artifact, threads):
    before = set(threading.enumerate())
    with pytest.raises(SoarError, match="max_model_len") as kept:
        LLM(artifact, backend="cpu", max_model_len=1000, kv_cache_tokens=128)
    assert kept.tb and set(threading.enumerate()) <= before


def test_a_rank_that_dies_before_it_connects_is_reported(artifact, tmp_path):
    (tmp_path / "script.py").write_text(DYING)
    ended = subprocess.run(
        [sys.executable, tmp_path / "script.py", artifact], capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, ended.stderr) == (1, "error: Rank 1 exited as it started, with status 9.\n")


def test_a_dropped_llm_stops_its_ranks(artifact, threads):
    before = set(threading.enumerate())
    llm = LLM(artifact, backend="cpu")
    started = set(threading.enumerate()) - before
    del llm
    gc.collect()
    assert len(started) == 2 and not any(thread.is_alive() for thread in started)


def test_the_pool_is_the_smallest_of_the_ranks(artifact, threads, monkeypatch):
    def short_of_memory(self, artifact, options, group):
        original(self, artifact, options, group)
        self.pages -= 3 * group.rank

    original = CpuBackend.__init__
    monkeypatch.setattr(CpuBackend, "__init__", short_of_memory)
    with closing(LLM(artifact, backend="cpu", kv_cache_tokens=640)) as llm:
        assert llm.engine.max_length == 7 * 64


def test_damage_to_another_ranks_weights_is_reported(artifact, threads, tmp_path):
    file = shutil.copytree(artifact, tmp_path / "copy") / "weights.1.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(SoarError, match=r"Rank 1: .*weights\.1\.safetensors has checksum"):
        LLM(tmp_path / "copy", backend="cpu")


def test_ranks_with_different_artifacts_are_refused(artifact, tiny, tmp_path, monkeypatch):
    other = Artifact(soar.compile(tiny("qwen2").folder, tmp_path, target="cpu", tensor_parallel_size=2))
    monkeypatch.setattr(start, "_start_workers", lambda _, cleanup: workers_as_threads(other, cleanup))
    with pytest.raises(SoarError, match="Ranks 0 and 1 differ"):
        LLM(artifact, backend="cpu")


def test_what_does_not_combine_is_refused_by_name(artifact, tiny, tmp_path):
    whole = tiny("llama")
    for cause, attempt in [
        ("--tensor-parallel-size 1", lambda: LLM(artifact, backend="cpu", tensor_parallel_size=1)),
        ("must be an integer", lambda: LLM(artifact, backend="cpu", tensor_parallel_size=0)),
        ("resident does not", lambda: LLM(artifact, backend="interpreter", resident=True)),
        ("deterministic does not", lambda: soar.compile(artifact, tmp_path, target="cpu", deterministic=True)),
        ("A draft model", lambda: LLM(artifact, backend="cpu", speculative_config={"model": str(whole.artifact)})),
        ("A draft model", lambda: LLM(whole.artifact, backend="cpu", speculative_config={"model": str(artifact)})),
        ("--profile does not", lambda: profile(str(artifact), {}, None, tmp_path / "trace.json")),
    ]:
        with pytest.raises(SoarError, match=cause):
            attempt()


def test_a_killed_rank_fails_the_request_and_ends_the_others(tiny, tmp_path):
    artifact = soar.compile(tiny("llama").folder, tmp_path, target="cpu", tensor_parallel_size=4)
    with closing(LLM(artifact, backend="cpu")) as llm:
        workers = children(os.getpid(), WORKER)
        assert len(workers) == 3 and all(listening(pid) == {LOOPBACK} for pid in [os.getpid(), *workers])
        os.kill(workers[0], signal.SIGINT)  # as a terminal does
        assert reply(llm, [1, 2, 3]) == greedy(tiny("llama").model, [1, 2, 3], 8)
        stream = llm.stream([1, 2, 3], SamplingParams(max_tokens=1000, ignore_eos=True))
        next(stream)
        os.kill(workers[1], signal.SIGKILL)
        with pytest.raises(LostRankError):
            list(stream)
        assert not any(map(is_running, workers))
        with pytest.raises(LostRankError):
            reply(llm, [1])


@pytest.mark.slow
def test_an_idle_server_exits_when_a_rank_is_killed(artifact, tiny):
    with serving(artifact, "--backend=cpu", "--tensor-parallel-size=2") as server:
        assert listening(server.process.pid) == {LOOPBACK}
        assert server.complete([1, 2, 3], max_tokens=4, ignore_eos=True).json()["usage"]["completion_tokens"] == 4
        os.kill(*children(server.process.pid, WORKER), signal.SIGKILL)
        assert server.process.wait(60) == 1 and "cannot reach" in server.log


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_workers_end_with_their_leader(artifact, number):
    with serving(artifact, "--backend=cpu") as server, ThreadPoolExecutor() as pool:
        (worker,) = children(server.process.pid, WORKER)
        asked = pool.submit(server.complete, [1], max_tokens=1000, ignore_eos=True)
        until(lambda: server.metrics()["num_requests_running"])
        server.process.send_signal(number)
        if number == signal.SIGTERM:
            os.kill(worker, number)  # as systemd does
            assert asked.result().json()["usage"]["completion_tokens"] == 1000 and server.process.wait(60) == 0
        until(lambda: not is_running(worker))


SCRIPT = """
import sys
from soar import LLM, SamplingParams
llm = LLM(sys.argv[1], backend="cpu")
(out,) = llm.generate([[1, 2, 3]], SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
try:
    LLM(sys.argv[1], backend="cpu")
except ValueError as error:
    assert "one split model" in str(error)
    print(out.outputs[0].token_ids)
"""


@pytest.mark.parametrize("machines", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_under_torchrun(machines, artifact, tiny, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    ended = torchrun([{}] * machines, 2, tmp_path / "script.py", artifact)
    assert [each.returncode for each in ended] == [0] * machines
    assert json.loads("".join(each.stdout for each in ended)) == greedy(tiny("llama").model, [1, 2, 3], 8)


def test_torchrun_must_start_the_artifacts_ranks(artifact, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(SoarError, match="torchrun has started 3 ranks"):
        LLM(artifact, backend="cpu")
