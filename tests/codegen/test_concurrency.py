"""Launches that run at the same time. The interpreter runs them one by one, so it tries them in the other order too."""

from dataclasses import replace
from itertools import accumulate, groupby

import numpy as np
import pytest

from soar import LLM
from soar.runtime.artifact.reader import Artifact
from soar.runtime.errors import SoarError
from tests.support.families import expert_config, random_model
from tests.support.gate import Sweep, failing
from tests.support.hybrids import hybrid_config, hybrid_model
from tests.support.variants import LIMITS, compile_variants

MODELS = {
    "shared expert": lambda: hybrid_model(hybrid_config("qwen3_5_moe_text")),
    "dense beside experts": lambda: random_model(expert_config("gemma4_text")),
    "latents": lambda: random_model(expert_config("deepseek_v3")),
    "attention beside mamba": lambda: hybrid_model(hybrid_config("falcon_h1")),
}


def groups(artifact, program):
    """Returns a program's launches, with those that run together in one list."""
    follows = ["fence_on_device" in (artifact / f"kernels/{each.kernel}.py").read_text() for each in program.launches]
    timed = zip(accumulate(int(not each) for each in follows), program.launches, strict=True)
    return [[launch for _, launch in group] for _, group in groupby(timed, lambda pair: pair[0])]


def logits(artifact):
    done = Sweep(LLM(artifact, backend="interpreter", **LIMITS), 30)
    first, second, third = (done.new(30) for _ in range(3))
    done.step("mixed", {first: 9, second: 1}, "mixed")
    done.step("decode", {first: 1}, "one row")
    done.step("decode", {first: 1, second: 1, third: 1}, "split along the depth")
    return done


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_no_launch_of_a_group_touches_what_another_writes(name, tmp_path, monkeypatch):
    (model := MODELS[name]()).save_pretrained(tmp_path / "model")
    artifact = compile_variants(tmp_path / "model", tmp_path / "artifact")
    plan, done = Artifact(artifact).plan("sm90"), logits(artifact)
    assert not failing(done.errors(model), 5e-5)
    grouped = [groups(artifact, program) for program in plan.programs]
    together = [group for each in grouped for group in each if len(group) > 1]
    assert together
    for group in together:
        counters = [each.offset for launch in group for each in launch.arguments if each.name == "arrivals"]
        assert len(set(counters)) == len(counters)
        leader = (artifact / f"kernels/{group[0].kernel}.py").read_text()
        assert leader.count("release_next") == 1 and leader.index("wait_for_previous") < leader.index("release_next")

    programs = [
        replace(program, launches=[launch for group in each for launch in reversed(group)])
        for program, each in zip(plan.programs, grouped, strict=True)
    ]
    monkeypatch.setattr(Artifact, "plan", lambda *_: replace(plan, programs=programs))
    reordered = logits(artifact).logits()
    assert all(np.array_equal(reordered[label], rows) for label, rows in done.logits().items())


@pytest.mark.slow
def test_a_replacement_must_keep_the_lines_by_which_it_runs_with_others(tmp_path):
    MODELS["shared expert"]().save_pretrained(tmp_path / "model")
    artifact = compile_variants(tmp_path / "model", tmp_path / "artifact")
    leader, follower, *_ = max(groups(artifact, Artifact(artifact).plan("sm90").programs[0]), key=len)
    wait = "    intrinsics.wait_for_previous()\n"
    edits = {leader: (wait, "    intrinsics.release_next()\n" + wait), follower: ("tl.num_programs(0) - 1", "-1")}
    for launch, edit in edits.items():
        (mine := tmp_path / launch.kernel).mkdir()
        text = (artifact / f"kernels/{launch.kernel}.py").read_text()
        (mine / f"{launch.kernel}.py").write_text(text.replace(*edit))
        with pytest.raises(SoarError, match="runs together with other launches"):
            compile_variants(artifact, tmp_path / "edited", kernels=mine)
