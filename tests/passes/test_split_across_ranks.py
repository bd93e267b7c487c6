"""Tensor parallelism as a pass. Ranks are threads here; test_ranks.py has them as processes."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

import soar
from soar import SoarError, ops
from soar.models.plain_llama import Llama, Sizes
from soar.passes.rewrite import Report
from soar.passes.split_across_ranks import split_across_ranks
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.summary import as_text
from soar.runtime.cache.state_spec import ConvState, RecurrentState
from soar.runtime.ranks import start
from tests.support.families import FAMILIES, MORE_FAMILIES, random_model, tiny_config
from tests.support.fp8 import publish, rounded, with_fp8_weights
from tests.support.hybrids import HYBRID_FAMILIES, hybrid_config, hybrid_model
from tests.support.paths import CONFIGS
from tests.support.ranks import workers_as_threads
from tests.support.small_graphs import (
    assert_generates_like,
    f,
    graph_of,
    hidden,
    norm,
    op_names,
    project,
    reasons,
)

NAMED = FAMILIES | MORE_FAMILIES
WHOLE_ATTENTION = "olmo2", "stablelm"  # one norm for all heads; a module of its own for each head's norm
WHOLE_MIXERS = "bamba", "granitemoehybrid"  # one norm for all heads


@pytest.fixture(autouse=True)
def _threads(monkeypatch):
    monkeypatch.setattr(start, "_start_workers", workers_as_threads)


def saved(folder, family, **changes):
    model = random_model(tiny_config(family, **changes))
    model.save_pretrained(folder / "model")
    return model


def split(model, folder, ranks, **options):
    return soar.compile(model, folder / "split", target="cpu", tensor_parallel_size=ranks, **options)


def counts(artifact):
    return Counter(op_names(Artifact(artifact).graph()))


@pytest.mark.parametrize("family", NAMED)
def test_two_ranks_generate_like_transformers(family, tmp_path):
    model = saved(tmp_path, family, **NAMED[family])
    artifact = split(tmp_path / "model", tmp_path, 2)
    assert_generates_like(model, artifact, "cpu", lengths=(150, 19, 1))
    found, blocks = counts(artifact), 1 if family in WHOLE_ATTENTION else 2
    assert (found["broadcast"], found["all_reduce"], found["all_gather"]) == (1, 2 * blocks, 2)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "gpt_neox"])
def test_four_ranks_repeat_kv_heads_and_pad_the_vocabulary(family, tiny, tmp_path):
    artifact = split(tiny(family).folder, tmp_path, 4)
    assert_generates_like(tiny(family).model, artifact, "cpu")
    assert [cache.heads for cache in Artifact(artifact).model.caches] == [1, 1]


def split_hybrid(family, folder, ranks, backend="cpu", **options):
    model = hybrid_model(hybrid_config(family))
    model.save_pretrained(folder / "model")
    artifact = split(folder / "model", folder, ranks, **options)
    assert_generates_like(model, artifact, backend, lengths=(150, 19, 1) if backend == "cpu" else (13,))
    return Artifact(artifact).model.states


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name == "nemotron_h" else pytest.mark.slow) for name in HYBRID_FAMILIES]
)
def test_each_of_two_ranks_keeps_half_of_every_state(family, tmp_path, caplog):
    def sizes(states):
        return [state.width if isinstance(state, ConvState) else state.checkpoint_items for state in states]

    parts = sizes(split_hybrid(family, tmp_path, 2))
    wholes = sizes(Artifact(soar.compile(tmp_path / "model", tmp_path / "whole", target="cpu")).model.states)
    assert ("Every rank computes" in caplog.text) == (family in WHOLE_MIXERS)
    assert wholes == (parts if family in WHOLE_MIXERS else [2 * size for size in parts])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_four_ranks_repeat_the_keys_that_heads_share(backend, tmp_path):
    states = split_hybrid("qwen3_5_text", tmp_path, 4, backend)
    assert states == [ConvState(16 + 16 + 32, 3, "float32"), RecurrentState(1, 1, 16, 32, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("disabled", ["canonicalise", "recognise_norms", "merge_projections", "interleave_weights"])
def test_a_state_is_split_without_the_optional_passes(disabled, tmp_path):
    assert split_hybrid("qwen3_next", tmp_path, 2, disable_pass=disabled)[1].heads == 2


@pytest.mark.parametrize("family", ["qwen3", "gpt_neox"])
@pytest.mark.parametrize("disabled", ["canonicalise", "recognise_norms", "recognise_rotary", "pick_rows_early"])
def test_it_needs_no_earlier_pass(family, disabled, tiny, tmp_path):
    artifact = split(tiny(family).folder, tmp_path, 2, disable_pass=disabled)
    assert_generates_like(tiny(family).model, artifact, "cpu")
    assert counts(artifact)["all_reduce"] == 4


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rank_has_the_matmuls_of_the_whole_model_and_half_of_each(family, tiny, tmp_path):
    def matrices(artifact):
        return [math.prod(node.inputs[1].shape) for node in Artifact(artifact).graph().nodes() if node.op == "linear"]

    repeated = 2 * 16 * 64 if family == "qwen2" else 0  # its one KV head
    halves, wholes = matrices(split(tiny(family).folder, tmp_path, 2)), matrices(tiny(family).artifact)
    assert len(halves) == len(wholes)
    assert 2 * sum(halves) == sum(wholes) + 2 * repeated + 64  # and the row that makes 101 tokens even


@pytest.mark.parametrize(("family", "ranks"), [("llama", 2), pytest.param("gpt2", 4, marks=pytest.mark.slow)])
def test_the_kernels_of_the_ranks_generate_like_transformers(family, ranks, tiny, tmp_path):
    assert_generates_like(tiny(family).model, split(tiny(family).folder, tmp_path, ranks), "interpreter")


def test_the_bias_and_the_residual_follow_the_all_reduce(tiny, tmp_path):
    graph = Artifact(split(tiny("gpt2").folder, tmp_path, 2)).graph()
    users = graph.users()
    for node in (node for node in graph.nodes() if node.op == "all_reduce"):
        assert node.inputs[0].op == "linear" and [user.op for user in users[node]] == ["add"]
        assert sum(other.kernel == node.kernel for other in users) == 1


def test_each_rank_has_a_file_of_its_own(tiny, tmp_path):
    artifact = Artifact(split(tiny("llama").folder, tmp_path, 2))
    name = "model.layers.0.mlp.down_proj.weight"
    pieces = [artifact.tensors(rank)[name].map().view(np.float32).reshape(64, -1) for rank in range(2)]
    assert np.array_equal(np.hstack(pieces), tiny("llama").model.state_dict()[name])
    assert sorted(path.name for path in artifact.path.glob("weights*")) == artifact.model.weight_files()
    assert "for 2 ranks on cpu" in as_text(artifact)


@pytest.mark.parametrize(
    ("changes", "ranks", "cause", "sizes"),
    [
        ({}, 3, "4 heads and 2 KV heads", "1, 2, 4"),
        ({}, 8, "4 heads and 2 KV heads", "1, 2, 4"),
        pytest.param({"intermediate_size": 98}, 4, "down_proj has 98 inputs", "1, 2", marks=pytest.mark.slow),
        ({"num_attention_heads": 12, "num_key_value_heads": 4, "hidden_size": 96}, 6, "4 KV heads", "1, 2, 4, 12"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(changes, ranks, cause, sizes, tmp_path):
    tiny_config("llama", **changes).save_pretrained(tmp_path / "model")
    with pytest.raises(SoarError, match=rf"tensor_parallel_size is {ranks}, .*{cause}.*: {sizes}\.$"):
        split(tmp_path / "model", tmp_path, ranks, random_weights=True)
    assert not (tmp_path / "split").exists()


@pytest.mark.parametrize(
    "inside",
    [
        norm,
        lambda x: f("mul", x, ops.reduce("mean", x, x.width, "float32")),
        lambda x: f("mul", x, ops.constant(np.arange(x.width))),
        lambda x: ops.concat([x, f("tanh", x)]),
    ],
    ids=["norm", "mean", "constants", "concat"],
)
def test_a_block_that_ranks_cannot_share_stays_whole(inside, caplog):
    report, block = Report(), project(inside(project(hidden(), "up", 16)), "down")
    graph = split_across_ranks(graph_of(project(f("add", hidden(), block), "head", 7)), report, 2)
    assert "all_reduce" not in op_names(graph)
    assert "columns of several ranks" in reasons(report, "split_block") and "Every rank computes" in caplog.text


def test_a_matmul_of_the_stream_is_never_reduced():
    x = hidden()
    graph = graph_of(project(f("add", x, project(norm(x), "only", x.width)), "head", 7))
    assert "all_reduce" not in op_names(split_across_ranks(graph, Report(), 2))


def test_a_module_of_ones_own(tiny, tmp_path):
    module = Llama(Sizes(vocab=101, hidden=64, intermediate=96, layers=2, heads=4, kv_heads=2, context=1024, eps=1e-6))
    module.load_state_dict(tiny("llama").model.state_dict())
    artifact = split(module, tmp_path, 2)
    assert_generates_like(tiny("llama").model, artifact, "cpu")
    assert counts(artifact)["all_reduce"] == 4


def test_rounding_to_fp8_gives_each_share_of_a_row_its_own_scale(tiny, tmp_path):
    model = with_fp8_weights(tiny("llama").model)
    for name, matrix in tiny("llama").model.state_dict().items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            model.state_dict()[name].copy_(torch.hstack([rounded(half) for half in matrix.chunk(2, 1)]))
    assert_generates_like(model, split(tiny("llama").folder, tmp_path, 2, weight_format="fp8"), "cpu")


@pytest.mark.parametrize("block", [(None, None), (1, None), (32, 32)])
def test_a_published_fp8_checkpoint_keeps_its_scales(block, tmp_path, caplog):
    model = publish(random_model(tiny_config("llama", intermediate_size=128)), tmp_path / "model", block)
    assert_generates_like(model, split(tmp_path / "model", tmp_path, 2), "cpu")
    if block[1]:
        split(tmp_path / "model", tmp_path, 4)
        assert "2 of 10 matrices are dequantised" in caplog.text and "rows of 16 cannot be cut" in caplog.text


def test_a_rebuild_keeps_the_ranks(tiny, tmp_path):
    artifact = split(tiny("llama").folder, tmp_path, 2)
    assert_generates_like(tiny("llama").model, soar.compile(artifact, artifact, target="cpu"), "cpu")
    for old, ranks in (artifact, 1), (artifact, 4), (tiny("llama").artifact, 2):
        with pytest.raises(SoarError, match=f"--tensor-parallel-size {ranks}"):
            soar.compile(old, tmp_path / "other", target="cpu", tensor_parallel_size=ranks)


@pytest.mark.slow
def test_a_70b_config_splits_for_four_ranks(tmp_path):
    options = {"target": "sm90", "tensor_parallel_size": 4, "random_weights": True}
    artifact = Artifact(soar.compile(CONFIGS / "llama-3.1-70b", tmp_path, **options))
    assert "160 all_reduce" in as_text(artifact)
    held = sum(math.prod(weight.shape) for weight in artifact.random_weights.values())
    assert held == pytest.approx(artifact.model.parameters / 4, rel=1e-3)
    assert counts(artifact.path)["all_reduce"] == 160
    assert [(spec.heads, spec.head_size) for spec in artifact.model.caches] == [(2, 128)] * 80
