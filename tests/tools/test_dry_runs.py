"""The tools that need a GPU run from end to end on a driver that runs no kernel. They measure nothing there."""

import ctypes
import json
import runpy
from dataclasses import replace
from unittest.mock import Mock

import pynvml
import pytest

import soar
from soar.planning.tile_tables import with_known_tiles
from soar.runtime.artifact.reader import Artifact
from soar.targets import TARGETS
from soar.tools.bench import command
from soar.tuning import trials
from tests.support.families import tiny_config
from tests.support.hybrids import hybrid_config
from tests.support.idle_driver import OK, IdleDriver
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow  # they build cubins

FEW_BUCKETS = replace(TARGETS["sm90"], decode_buckets=(1, 128), mixed_buckets=(8192,))


class BlankDriver(IdleDriver):
    """Its memory reads as zeros, so all kernels agree."""

    def cuMemcpyDtoH(self, host, device, nbytes):
        ctypes.memset(host, 0, nbytes)
        return (OK,)


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    BlankDriver().install(monkeypatch.setattr)
    nvml = Mock(NVMLError=pynvml.NVMLError)
    nvml.nvmlSystemGetDriverVersion.return_value = "580"
    nvml.nvmlDeviceGetUtilizationRates.return_value.gpu = 50
    nvml.nvmlDeviceGetMemoryInfo.return_value.used = 2e9
    monkeypatch.setattr("soar.tools.bench.meter.pynvml", nvml)


@pytest.fixture
def build(tmp_path):
    def compile_for_sm90(config=None, **options):
        (config or tiny_config("llama", hidden_size=256, dtype="bfloat16")).save_pretrained(tmp_path / "model")
        return soar.compile(tmp_path / "model", tmp_path / "out", target=FEW_BUCKETS, random_weights=True, **options)

    return compile_for_sm90


def test_the_tuner_remembers_a_winner_for_each_kind_of_problem(build, tmp_path, monkeypatch, caplog):
    candidates = trials.candidates
    monkeypatch.setattr(trials, "candidates", lambda problem, target: candidates(problem, target)[:1])
    monkeypatch.setenv("SOAR_CACHE", str(tmp_path / "cache"))
    build(tune=True)
    tuned = with_known_tiles(TARGETS["sm90"]).tiles
    assert {f"attention bfloat16 2x2x64 {each}" for each in ("split rows=1", "prefill rows=8192")} < set(tuned)
    assert {f"matmul bfloat16 256x96 rows={rows}" for rows in (1, 128, 8192)} < set(tuned)
    assert "wrong result" not in caplog.text


def test_a_benchmark_and_a_profile(build, tmp_path):
    artifact, engine = str(build()), {"kv_cache_tokens": 16384}
    command.benchmark(artifact, engine, ["decode"], True, tmp_path / "results.json", None)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["gpu"] == "H100" and [each["name"] for each in results["results"]] == ["decode 1", "decode 32"]
    assert all({"share_of_limit", "gpu_memory_gb"} < set(each) for each in results["results"])

    command.profile(artifact, engine, ["1x1+100"], tmp_path / "trace.json")
    _, *launches = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kv_bytes = {each["args"]["bytes"] for each in launches if each["name"].startswith("attend")}
    assert kv_bytes == {101 * 2 * 2 * 64 * 2}  # tokens, keys and values, heads, head size, bytes


def test_tuning_and_measuring_a_model_with_no_attention(build, tmp_path, monkeypatch):
    candidates = trials.candidates
    monkeypatch.setattr(
        trials, "candidates", lambda problem, target: candidates(problem, target)[: problem.op == "recurrence"]
    )
    monkeypatch.setenv("SOAR_CACHE", str(tmp_path / "cache"))
    artifact = build(hybrid_config("mamba2", dtype="bfloat16", max_position_embeddings=8192), tune=True)
    tuned = {key for key in with_known_tiles(TARGETS["sm90"]).tiles if key.startswith("recurrence bfloat16 4x16x32")}
    assert {key.split(maxsplit=3)[-1] for key in tuned} == {"decode rows=1", "decode rows=128", "prefill rows=8192"}

    engine = {"num_state_slots": 40}
    command.benchmark(str(artifact), engine, ["decode", "turn"], True, tmp_path / "results.json", None)
    decode, _, turn = json.loads((tmp_path / "results.json").read_text())["results"]
    assert "share_of_limit" in decode and turn["cached_tokens"] == 7936

    command.profile(str(artifact), engine, ["3x1+100", "1x100+0"], tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    moved = {each["args"]["bytes"] for each in events if each["name"].startswith("recur") and each["tid"] == 1}
    assert moved == {3 * Artifact(artifact).model.states[1].step_bytes}


def test_the_script_for_one_rank(build, capsys):
    script = runpy.run_path(str(ROOT / "benchmarks" / "one_rank.py"))
    script["main"](build(tensor_parallel_size=2))
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == list(script["STEPS"])
