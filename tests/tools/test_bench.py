"""`soar bench` and the parts of `--tune` that need no GPU. No test here depends on how long anything takes."""

import json
import threading
from dataclasses import replace
from unittest.mock import Mock
from xml.etree import ElementTree

import pynvml
import pytest

import soar
from soar import SoarError, pipeline
from soar.codegen import schedules
from soar.codegen.kernels.attention.problem import AttentionProblem
from soar.codegen.kernels.matmul.matvec import MatvecTiles
from soar.codegen.kernels.matmul.problem import MatmulProblem
from soar.planning import tile_tables
from soar.planning.bucket_shapes import bucket_shapes
from soar.planning.language_model import engine_harness
from soar.planning.select_kernels import select_kernels
from soar.runtime.artifact.reader import Artifact
from soar.runtime.cache.spec import cache_specs
from soar.runtime.cache.state_spec import state_specs
from soar.runtime.engine.synthetic import StepShape
from soar.targets import TARGETS
from soar.tools.bench import command, profile, turn, workloads
from soar.tools.bench.experts import Touched
from soar.tools.bench.meter import GpuMeter
from soar.tuning import trials
from tests.support.attention_models import awkward_config
from tests.support.families import expert_config, tiny_config
from tests.support.hybrids import hybrid_config

SM90 = TARGETS["sm90"]


@pytest.fixture
def clocked(monkeypatch):
    """Workloads on an engine that takes exactly 1 ms a prompt token and 2 ms a step."""
    now, calls = [0.0], []

    def generate(prompts, counts, sampling):
        calls.append((sum(map(len, prompts)), sum(counts)))
        now[0] += 1e-3 * sum(map(len, prompts)) + 2e-3 * max(counts)
        return counts

    monkeypatch.setattr(workloads.time, "perf_counter", lambda: now[0])
    return workloads.Workloads(generate, 100, 40_000, repeats=2), calls


def test_decode_figures_leave_out_the_prompts(clocked):
    measured = [*clocked[0].decode(), *clocked[0].latency(), *clocked[0].long()]
    expected = dict.fromkeys(["decode 1", "decode 8", "decode 32", "decode 128", "decode 32K"], 2)
    expected |= {"first token 512": 514, "request": 712, "first token 32K": 32_002}
    assert {result.name: result.percentile(50) for result in measured} == pytest.approx(expected)


def test_the_throughput_workload_is_the_documented_one(clocked):
    list(clocked[0].throughput())
    assert clocked[1][-1] == (144_831, 144_160)


def test_an_engine_that_stops_early_is_not_timed():
    with pytest.raises(RuntimeError, match="Asked for"):
        list(workloads.Workloads(lambda prompts, counts, sampling: [1] * len(counts), 100, 4000).decode())


def test_a_benchmark_writes_a_table_json_and_a_chart(tiny, tmp_path, capsys):
    files = tmp_path / "results.json", tmp_path / "chart.svg"
    command.benchmark(str(tiny("llama").artifact), {"backend": "cpu"}, ["start", "latency", "long"], True, *files)
    names = [result["name"] for result in json.loads(files[0].read_text())["results"]]
    out, err = capsys.readouterr()
    assert names == ["start", "first token 512", "request"] and all(name in out for name in names)
    assert "long: skipped" in err
    assert set(names) < set(ElementTree.parse(files[1]).getroot().itertext())


def test_mistakes_are_refused(tiny, tmp_path):
    artifact = str(tiny("llama").artifact)
    with pytest.raises(SoarError, match="workload must be one of"):
        command.benchmark(artifact, {}, ["fast"], False, None, None)
    with pytest.raises(SoarError, match="Cannot write"):
        command.benchmark(artifact, {}, None, False, tmp_path / "missing/results.json", None)
    with pytest.raises(SoarError, match="SEQUENCESxTOKENS"):
        command.profile(artifact, {}, ["0x1+5"], tmp_path / "trace.json")
    with pytest.raises(SoarError, match="needs the cuda backend"):
        command.profile(artifact, {"backend": "cpu"}, None, tmp_path / "trace.json")


def test_a_missing_nvml_is_explained(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)))
    with pytest.raises(SoarError, match=r"Library Not Found.*NVIDIA_DRIVER_CAPABILITIES"):
        GpuMeter(Mock(), Mock(), Mock(caches=[]), pages=1)


@pytest.mark.parametrize(
    ("withheld", "kept"),
    [
        ("nvmlDeviceGetUtilizationRates", {"gpu_memory_gb": 2}),
        ("nvmlDeviceGetMemoryInfo", {"gpu_utilisation": 0.5}),
        ("nvmlDeviceGetHandleByPciBusId", {}),
    ],
)
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_what_nvml_withholds_under_mig_is_left_out(withheld, kept, monkeypatch):
    nvml, asked = Mock(NVMLError=pynvml.NVMLError), threading.Event()
    nvml.nvmlDeviceGetUtilizationRates.side_effect = lambda handle: asked.set() or Mock(gpu=50)
    nvml.nvmlDeviceGetMemoryInfo.return_value.used = 2e9

    def refuse(*arguments):
        if withheld != "nvmlDeviceGetMemoryInfo":
            asked.set()
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)

    getattr(nvml, withheld).side_effect = refuse
    monkeypatch.setattr("soar.tools.bench.meter.pynvml", nvml)
    monkeypatch.setattr(GpuMeter, "_measure_bandwidth", lambda meter, pages: 1.0)
    with GpuMeter(Mock(), Mock(), Mock(caches=[]), pages=1).watching() as notes:
        assert asked.wait(60)
    assert notes == kept


@pytest.mark.slow
def test_the_kv_of_a_step_counts_windows_and_each_reader_of_a_shared_cache(tmp_path):
    awkward_config("shared").save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", random_weights=True)
    llm, meter = soar.LLM(artifact, backend="interpreter", kv_cache_tokens=256), object.__new__(GpuMeter)
    meter.launcher, meter.model = llm.engine.backend.launcher, llm.artifact.model
    token_bytes = 2 * 32 * 4  # in both kinds of layer, of which there are two each
    kv = meter.step_bytes(3, 100, Touched([])) - meter.step_bytes(0, 100, Touched([]))
    assert kv == 3 * 2 * (47 + 100) * token_bytes
    prefill = meter.launcher.fitting("mixed", 10).program.launches
    assert sum(meter.cache_bytes(launch, 100, 10) for launch in prefill) == 2 * (56 + 100) * token_bytes


def test_a_trace_lays_kernels_end_to_end():
    timed = [profile.Timed("a", 2e-6, 0), profile.Timed("b", -1e-7, 0), profile.Timed("c", 3e-6, 64)]
    events = profile.trace({StepShape(1, 1, 9): timed})["traceEvents"]
    assert [(each["ts"], each["dur"]) for each in events if each["ph"] == "X"] == [(0, 2), (2, 0), (2, 3)]


def test_tuning_needs_a_gpu(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("soar.runtime.backends.cuda.find_gpu", lambda: "there is no driver")
    with pytest.raises(SoarError, match="has none"):
        soar.compile(tiny("llama").folder, tmp_path / "artifact", target="sm90", tune=True)
    assert not (tmp_path / "artifact").exists()


def test_later_compiles_use_the_winners_unless_told_not_to(tiny, tmp_path, monkeypatch):
    graph = Artifact(tiny("llama").artifact).graph()
    monkeypatch.setenv("SOAR_CACHE", str(tmp_path))
    tile_tables.remember(SM90, {MatmulProblem(1, 101, 64, "float32", True).key: MatvecTiles(8, 64)})

    def head_programs(*disabled):
        plan = pipeline.plan(graph, SM90, disabled=disabled).plan
        return next(program for program in plan.programs if program.stage == "head").launches[-1].programs

    assert (head_programs(), head_programs("use_tuned_tiles")) == (13, 26)
    (tmp_path / "tiles/sm90.json").write_text('{"matmul": {"colour": 1}}')
    assert head_programs() == 26


@pytest.mark.parametrize("rows", [1, 16, 64, 192, 512, 8192])
def test_older_cards_get_candidates_without_tma(rows):
    problems = (
        MatmulProblem(rows, 6144, 4096, "bfloat16", True),
        AttentionProblem(rows, "prefill", 8, 4, 128, 128, "bfloat16"),
    )
    for problem in problems:
        found = [schedules.choose(problem, TARGETS["sm86"]), *schedules.candidates(problem, TARGETS["sm86"])]
        assert len(found) > 2 and not any(getattr(each, "tma", False) for each in found)


@pytest.mark.slow
def test_trials_keep_a_layer_of_each_kind(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "BEYOND_L2_BYTES", 0)
    expert_config("glm4_moe", num_hidden_layers=5, first_k_dense_replace=3).save_pretrained(tmp_path / "model")
    whole = Artifact(soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", random_weights=True)).graph()
    found = [node.op for node in trials.first_layers(whole).nodes()]
    assert found.count("paged_attention") == 4 and "topk" in found


def test_trials_run_on_the_first_layers_and_differ_in_one_choice(tmp_path, monkeypatch):
    tiny_config("llama", num_hidden_layers=3).save_pretrained(tmp_path / "model")
    options = {"target": "cpu", "dtype": "bfloat16", "random_weights": True}
    whole = Artifact(soar.compile(tmp_path / "model", tmp_path / "artifact", **options)).graph()
    monkeypatch.setattr(trials, "BEYOND_L2_BYTES", 1)
    short = trials.first_layers(whole)
    assert (len(cache_specs(short)), len(cache_specs(whole))) == (2, 3)

    target = replace(SM90, decode_buckets=(4,), mixed_buckets=(16,))
    buckets = select_kernels(bucket_shapes(short, engine_harness(short, target)), target)
    contest = next(
        each for each in trials.contests(buckets, target, 1024) if isinstance(each.problem, AttentionProblem)
    )
    present, other, *_ = ([call.source for call in bucket.calls] for bucket in contest.entries.values())
    assert {ours.function for ours, theirs in zip(present, other, strict=True) if ours != theirs} == {"attend"}


def test_a_turn_is_timed_from_the_prefix_cache(tiny, monkeypatch, capsys):
    monkeypatch.setattr(turn, "HISTORY", 200)
    engine = {"backend": "cpu", "enable_prefix_caching": False}
    command.benchmark(str(tiny("llama").artifact), engine, ["turn"], True, None, None)
    assert capsys.readouterr().out.endswith("192 tokens cached\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "caches", "states"),
    [
        ("qwen3_5_text", {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2}, 1, 6),
        ("falcon_h1", {}, 2, 4),  # each of its layers has attention, a convolution and a recurrence
        ("mamba2", {}, 0, 4),
    ],
)
def test_trials_keep_whole_layers_of_a_hybrid(name, changes, caches, states, tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "BEYOND_L2_BYTES", 0)
    hybrid_config(name, num_hidden_layers=8 if changes else 3, **changes).save_pretrained(tmp_path / "model")
    whole = Artifact(soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", random_weights=True)).graph()
    short = trials.first_layers(whole)
    assert (len(cache_specs(short)), len(state_specs(short))) == (caches, states)
