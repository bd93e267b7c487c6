"""`--tune` and `soar bench --profile`."""

import json
from dataclasses import replace

import pytest

import soar
from soar.codegen import schedules
from soar.codegen.kernels.matmul.matvec import MatvecTiles
from soar.runtime.backends import choose_backend
from soar.targets import TARGETS
from soar.tools.bench import command
from soar.tuning import trials
from tests.support.families import tiny_config
from tests.support.hybrids import hybrid_config

pytestmark = pytest.mark.gpu


@pytest.fixture
def folder(tmp_path):
    tiny_config("llama", hidden_size=256, dtype="bfloat16").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.whole_gpu
def test_tuning_passes_over_a_wrong_kernel(folder, tmp_path, monkeypatch, caplog):
    """The wrong kernel launches one program where it needs many, so it would win on time."""
    wrong, emit = MatvecTiles(2, 128), schedules.emit

    def calls_with_a_fault(fused, stage, rows, target):
        calls = emit(fused, stage, rows, target)
        is_wrong = wrong in target.tiles.values()
        return [replace(call, programs=call.programs // call.programs) for call in calls] if is_wrong else calls

    monkeypatch.setenv("SOAR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        trials, "candidates", lambda problem, target: [wrong] * problem.key.startswith("matmul") * (problem.rows == 1)
    )
    monkeypatch.setattr(schedules, "emit", calls_with_a_fault)
    target = replace(TARGETS[choose_backend("cuda")[1]], decode_buckets=(1,), mixed_buckets=(8192,))
    soar.compile(folder, tmp_path / "artifact", target=target, random_weights=True, tune=True)
    winners = json.loads((tmp_path / f"cache/tiles/{target.name}.json").read_text())
    assert "gives a wrong result" in caplog.text
    assert winners and {"schedule": "matvec", "n": 2, "k": 128} not in winners.values()


@pytest.mark.whole_gpu
def test_every_candidate_agrees_on_a_hybrid(tmp_path, monkeypatch, caplog):
    """Attention's contests include a prefill after a context, which moves the state on each time that it is run."""
    candidates = trials.candidates
    most = {"recurrence": 3, "paged_attention": 1}
    monkeypatch.setenv("SOAR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(trials, "candidates", lambda each, target: candidates(each, target)[: most.get(each.op, 0)])
    config = hybrid_config("qwen3_5_text", hidden_size=256, dtype="bfloat16", max_position_embeddings=32768)
    config.save_pretrained(tmp_path / "model")
    target = replace(TARGETS[choose_backend("cuda")[1]], decode_buckets=(4,), mixed_buckets=(8192,))
    soar.compile(tmp_path / "model", tmp_path / "artifact", target=target, random_weights=True, tune=True)
    winners = json.loads((tmp_path / f"cache/tiles/{target.name}.json").read_text())
    assert "wrong result" not in caplog.text
    assert sum(key.startswith("recurrence") for key in winners) == 2


def test_a_profile_covers_every_launch(folder, tmp_path, capsys):
    artifact = soar.compile(folder, tmp_path / "artifact", random_weights=True)
    command.profile(str(artifact), {"kv_cache_tokens": 4096}, ["1x1+100"], tmp_path / "trace.json")
    events = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert len(events) == 17 and events[0]["name"].startswith("prepare") and events[-1]["name"].startswith("sample")
    assert "in 17 launches" in capsys.readouterr().out
