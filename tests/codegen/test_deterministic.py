"""`--deterministic`. What it promises of tensor cores, only the GPU tests can show."""

from dataclasses import replace
from itertools import product

import pytest

import soar
from soar import LLM, SoarError
from soar.codegen import schedules
from soar.codegen.kernels import rowwise
from soar.codegen.kernels.attention import tiled
from soar.codegen.kernels.attention.problem import AttentionProblem
from soar.codegen.kernels.matmul.problem import MatmulProblem
from soar.formats.base import DENSE
from soar.formats.exact12 import Exact12
from soar.formats.fp8 import Fp8
from soar.planning.tile_tables import with_known_tiles
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.summary import as_text
from soar.targets import TARGETS
from soar.tools.explain.command import explain
from soar.tools.verify.command import verify
from tests.support.families import greedy, random_prompts, tiny_config
from tests.support.gate import failing
from tests.support.loads import in_each_stage, logprobs_under_load
from tests.support.sweeps import saved

(PROMPT,) = random_prompts([70])
ENGINES = (
    {"kv_cache_tokens": 2048},
    {"kv_cache_tokens": 256, "max_num_batched_tokens": 24},
    {"kv_cache_tokens": 512, "speculative_config": {"method": "ngram", "prompt_lookup_min": 1}},
)


@pytest.fixture(scope="module")
def artifact(tiny, tmp_path_factory):
    return soar.compile(
        tiny("llama").folder, tmp_path_factory.mktemp("deterministic") / "artifact", target="cpu", deterministic=True
    )


def test_one_set_of_logprobs_on_the_cpu_and_several_without_the_flag(artifact, tiny, always):
    def results(path):
        engines = [LLM(path, **options) for options in ENGINES]
        found = {logprobs_under_load(llm, PROMPT, 8, seed, 5, 60) for llm in engines for seed in range(3)}
        assert engines[2].get_draft_counts().drafts
        return found

    (only,) = results(artifact)
    assert [token for token, _ in only[::5]] == greedy(tiny("llama").model, PROMPT, 8)
    assert len(results(tiny("llama").artifact)) > 1


def test_one_set_of_logprobs_from_the_kernels(artifact, tiny):
    engines = [LLM(artifact, backend="interpreter", **options) for options in ENGINES[:2]]
    (only,) = {logprobs_under_load(llm, PROMPT, 2, seed, 2, 9) for seed, llm in enumerate(engines)}
    assert [token for token, _ in only[::5]] == greedy(tiny("llama").model, PROMPT, 2)


@pytest.mark.parametrize("window", [None, pytest.param(100, marks=pytest.mark.slow)])
def test_a_context_that_is_split_gives_the_same_bits_as_a_whole_one(window, tmp_path, monkeypatch):
    """Each of two splits takes several runs of keys. With the window, a prompt's first split sees none of its keys."""
    monkeypatch.setattr(tiled, "FIXED_SPLITS", 2)
    monkeypatch.setattr(tiled, "FIXED_RUN", 64)
    settings = {
        "sliding_window": window,
        "num_hidden_layers": 1,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
    }
    model = saved(tiny_config("mistral", **settings), tmp_path / "model")
    target = replace(TARGETS["cpu"], split_context=64)
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target=target, deterministic=True)
    assert any(key.startswith("merge_splits") for key in Artifact(artifact).plan("cpu").kernels)
    done = in_each_stage(LLM(artifact, backend="interpreter", kv_cache_tokens=1024), 270)
    assert len({rows[-1].tobytes() for rows in done.logits().values()}) == 1
    assert not failing(done.errors(model), 2e-5)


@pytest.mark.parametrize("name", ["sm80", "sm86", "sm90"])
def test_no_rule_table_or_candidate_changes_the_order_of_a_sum(name):
    target = with_known_tiles(replace(TARGETS[name], deterministic=True))
    buckets = target.decode_buckets + target.mixed_buckets

    def choices(problem):
        return [schedules.choose(problem, target), *schedules.candidates(problem, target)]

    for shape, form in product([(4096, 14336, False), (6144, 4096, True)], [DENSE, Exact12(), Fp8(), Fp8(128)]):
        found = [
            each
            for rows in buckets
            for each in choices(MatmulProblem(rows, *shape[:2], "bfloat16", shape[2], form, True))
        ]
        assert all(each.m >= 16 and each.split == 1 and each.norm_first == shape[2] for each in found)
        assert not form.scale_block or len({each.k for each in found}) == 1
    for size in 64, 128, 256:
        kinds = product(buckets, ("decode", "split", "prefill"))
        found = [
            each
            for kind in kinds
            for each in choices(AttentionProblem(*kind, 8, 4, size, size, "bfloat16", deterministic=True))
        ]
        assert len({replace(each, stages=1, tma=False, splits=1) for each in found}) == 1
        assert {each.splits for each in found} == {1, tiled.FIXED_SPLITS}
    assert len({rowwise.choose_tiles(rows, 4096, 128, target) for rows in buckets}) == 1


def test_explain_shows_its_kernels(artifact):
    assert "matmul" in (text := explain(str(artifact)).partition("Schedules on")[0]) and "matvec" not in text


@pytest.mark.slow
def test_verify_checks_its_kernels(tiny, capsys):
    assert verify(tiny("llama").folder, layers=1, tokens=16, deterministic=True) == 0
    assert "matmul" in (printed := capsys.readouterr().out) and "matvec" not in printed


def test_a_rebuild_keeps_it_unless_told_otherwise(artifact, tiny, tmp_path):
    def rebuilt(path, **options):
        return Artifact(soar.compile(path, tmp_path / "artifact", target="cpu", **options))

    assert "deterministic" in as_text(rebuilt(artifact))
    assert not rebuilt(artifact, deterministic=False).deterministic
    assert rebuilt(tiny("llama").artifact, deterministic=True).files == Artifact(artifact).files


@pytest.mark.parametrize("options", [{"deterministic": "no"}, {"deterministic": True, "tensor_parallel_size": 2}])
def test_what_cannot_be_honoured_is_refused(options, tiny, tmp_path):
    with pytest.raises(SoarError, match="deterministic"):
        soar.compile(tiny("llama").folder, tmp_path / "artifact", target="cpu", **options)
