"""Ranks on one GPU: their kernels over gloo, and NCCL inside CUDA graphs."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

import soar
from soar import LLM, SamplingParams
from soar.added_passes import AddedPass
from soar.passes.split_across_ranks import split_across_ranks
from soar.runtime.artifact.reader import Artifact
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases
from soar.runtime.ranks.group import RankGroup
from soar.runtime.ranks.loading import load_shard
from tests.support.families import greedy, random_prompts
from tests.support.gate import Sweep
from tests.support.ranks import torchrun
from tests.support.wide_models import assert_passes, wide_model

pytestmark = pytest.mark.gpu

LOSING = """
import json, os, signal, sys, time
from pathlib import Path
from soar import LLM, SamplingParams
from soar.runtime.errors import LostRankError
Path(f"{sys.argv[0]}.{os.environ['RANK']}").write_text(str(os.getpid()))
llm = LLM(sys.argv[1], backend="cuda", kv_cache_tokens=2048, max_num_batched_tokens=100)
outs = llm.generate(json.loads(sys.argv[2]), SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
stream = llm.stream([1, 2, 3], SamplingParams(max_tokens=1000, ignore_eos=True))
next(stream)
os.kill(int(Path(f"{sys.argv[0]}.1").read_text()), signal.SIGKILL)
killed = time.monotonic()
try:
    list(stream)
except LostRankError:
    llm.close()
    print(f"closed {time.monotonic() - killed:.1f} s after the kill", file=sys.stderr)
    print(json.dumps([out.outputs[0].token_ids for out in outs]), flush=True)
    sys.exit(1)  # or torchrun would wait for the other machine
"""


def split_in_one(graph, report):
    return split_across_ranks(graph, report, 1)


def sweep_on_every_rank(path, folder, **options):
    """Makes the same steps on each rank, with no leader, and returns the sweep of rank 0."""
    artifact, options = Artifact(path), EngineOptions(max_num_seqs=320, kv_cache_tokens=140_000, **options)

    def sweep(rank):
        group = RankGroup.through_folder(str(folder), rank, artifact.model.ranks)
        with closing(group), closing(load_shard(artifact, group, Phases(), "cuda", options)) as share:
            engine = SimpleNamespace(backend=share.backend, vocab_size=artifact.model.vocab_size)
            return Sweep(SimpleNamespace(engine=engine), 2048, 32).every_bucket()

    with ThreadPoolExecutor(artifact.model.ranks) as pool:
        first, *_ = pool.map(sweep, range(artifact.model.ranks))
    return first


@pytest.fixture(scope="module")
def small(tiny, tmp_path_factory):
    return soar.compile(tiny("llama").folder, tmp_path_factory.mktemp("split"), tensor_parallel_size=2)


@pytest.mark.gate
def test_every_bucket_of_two_ranks(tmp_path, oracle_device):
    model = wide_model("llama-1b", tmp_path / "model", oracle_device, vocab_size=16_001)
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16", tensor_parallel_size=2)
    assert_passes(sweep_on_every_rank(artifact, tmp_path, enforce_eager=True).ratios(model))


@pytest.mark.gate
def test_every_bucket_of_two_ranks_with_experts_and_a_latent(tmp_path, oracle_device):
    model = wide_model("glm4_moe_lite", tmp_path / "model", oracle_device)
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16", tensor_parallel_size=2)
    assert_passes(sweep_on_every_rank(artifact, tmp_path, enforce_eager=True).routed_ratios(model))


def test_every_bucket_with_nccl_in_the_graphs_of_one_rank(tmp_path, oracle_device):
    model = wide_model("llama-1b", tmp_path / "model", oracle_device, vocab_size=16_001)
    split = AddedPass(split_in_one, "pick_rows_early")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", dtype="bfloat16", add_pass=split)
    done = sweep_on_every_rank(artifact, tmp_path)
    assert sum(launch.kernel == "all_reduce" for launch in done.runner.plan.programs[0].launches) == 4
    assert_passes(done.ratios(model))


def test_workers_that_llm_starts(small, tiny):
    prompts = random_prompts([150, 19, 1])
    with closing(LLM(small, backend="cuda", enforce_eager=True, kv_cache_tokens=2048)) as llm:
        outs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    assert [out.outputs[0].token_ids for out in outs] == [greedy(tiny("llama").model, each, 8) for each in prompts]


def test_two_ranks_over_nccl_and_the_loss_of_one(small, tiny, tmp_path):
    """NCCL takes them for two machines, since it lets no machine's ranks share a GPU."""
    prompts = random_prompts([150, 19, 1])
    (tmp_path / "script.py").write_text(LOSING)
    machines = [{"NCCL_HOSTID": f"{os.getpid()}-{each}", "NCCL_SOCKET_IFNAME": "lo"} for each in range(2)]
    first, _ = torchrun(machines, 2, tmp_path / "script.py", small, json.dumps(prompts))
    assert json.loads(first.stdout.splitlines()[-1]) == [greedy(tiny("llama").model, each, 8) for each in prompts]
