"""The passes on layers of experts. Each must leave the numbers as they were."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import soar
from scripts import tiny_configs
from soar import SoarError, ops, pipeline
from soar.passes.fuse_norms import fuse_norms
from soar.passes.merge_projections import merge_projections
from soar.passes.recognise_norms import recognise_norms
from soar.passes.sum_experts import sum_experts
from soar.runtime.artifact.reader import Artifact
from soar.runtime.ranks import start
from tests.support.experts import by_head, grouped_routing, mixture, router, softmax_routing, spread
from tests.support.families import EXPERT_FAMILIES, expert_config
from tests.support.ranks import workers_as_threads
from tests.support.small_graphs import (
    after,
    assert_generates_like,
    assert_kernels_agree,
    f,
    gained,
    graph_of,
    hidden,
    kernels,
    norm,
    optimised,
    project,
    reasons,
    weight,
)
from tests.support.sweeps import saved


def layer(x, route=softmax_routing, picks=3, biased=False):
    normed = gained(norm(x))
    return f("add", x, mixture(normed, *route(router(normed, 9), 9, picks), 9, 10, biased))


def routed(x):
    return softmax_routing(router(x, 5), 5, 2)


def picks_of(x, ids, name="experts", width=4):
    return ops.indexed_linear(x, weight(name, 5 * width, x.width), ids, 5)


def total(weighted, count):
    return ops.reduce("sum", ops.take(weighted, np.arange(weighted.width).reshape(count, -1).T), count, "float32")


@pytest.mark.parametrize("picks", [1, 3])
def test_a_layer_of_experts_is_four_kernels(picks):
    assert kernels(optimised(graph_of(layer(hidden(), picks=picks))))[1:] == [
        "norm mul linear",
        "amax sub exp sum div topk gather sum div",
        "norm mul linear take silu take mul",
        "linear add",
    ]


def test_a_router_and_the_matmuls_beside_it_each_take_in_the_norm():
    normed = norm(hidden())
    ids, _ = routed(f("mul", gained(normed, "scale"), 0.25))
    output = f("add", picks_of(gained(normed), ids), project(gained(normed, "other"), "dense", 8))
    graph, _ = after(output, recognise_norms, fuse_norms)
    assert [kernel[:15] for kernel in kernels(graph) if "norm" in kernel] == ["norm mul linear"] * 3


def test_biases_are_looked_up_in_the_matmuls():
    *_, up, down, _ = kernels(optimised(graph_of(layer(hidden(), grouped_routing, biased=True))))
    assert Counter(up.split()) >= Counter(linear=1, lookup=1, silu=1) and down == "linear lookup add"


FUSIONS = ("sum_experts", "interleave_weights", "fuse_norms", "fuse_routing", "fuse_epilogues", "fuse_pointwise")


@pytest.mark.parametrize(
    "disabled", [FUSIONS, *(pytest.param([name], marks=pytest.mark.slow) for name in FUSIONS), ()], ids=str
)
def test_the_kernels_need_no_optional_pass(disabled, tmp_path):
    assert_kernels_agree(lambda x: layer(x, grouped_routing, biased=True), tmp_path, disabled)


def test_a_router_stays_apart_with_scores_in_float32():
    x = replace(hidden(), dtype="bfloat16")
    scores = project(x, "router", 5, "bfloat16")
    ids = ops.topk(replace(f("sigmoid", scores), dtype="bfloat16"), 5, 2)
    others = f("mul", project(x, "gate", 8, "bfloat16"), project(x, "up", 8, "bfloat16"))
    nodes = pipeline.optimise(graph_of(f("add", others, picks_of(x, ids)))).nodes()
    assert sorted((node.width, node.dtype) for node in nodes if node.op == "linear" and len(node.inputs) == 2) == [
        (5, "float32"),
        (16, "bfloat16"),
    ]
    assert [node.dtype for node in nodes if node.op == "sigmoid"] == ["float32"]


def test_experts_merge_only_under_the_same_ids():
    x = hidden()
    (ids, _), others = routed(x), ops.topk(project(x, "second", 5), 5, 2)
    output = ops.concat([picks_of(x, ids, "a"), picks_of(x, ids, "b", 6), picks_of(x, others, "c")])
    graph, _ = after(output, merge_projections)
    assert sorted(node.width for node in graph.nodes() if ops.is_indexed(node)) == [8, 20]


def test_a_sum_that_is_not_of_whole_picks_stays():
    x = hidden()
    ids, shares = routed(x)
    by_column = f("mul", picks_of(x, ids), ops.take(shares, [0, 1] * 4))
    neighbours = ops.reduce("sum", f("mul", picks_of(x, ids, "other"), spread(shares, 4)), 2, "float32")
    _, report = after(ops.concat([total(by_column, 2), neighbours]), sum_experts)
    assert not report.fired


def test_picks_that_are_also_read_elsewhere_are_added_outside_the_matmul():
    x = hidden()
    ids, shares = routed(x)
    picks = picks_of(x, ids)
    _, report = after(ops.concat([total(f("mul", picks, spread(shares, 4)), 2), picks]), sum_experts)
    assert report.fired == {"add_picks": 1}


def test_a_norm_of_all_heads_stays_out_of_a_matmul_for_each():
    _, report = after(by_head(norm(hidden()), 2, 6), fuse_norms)
    assert reasons(report, "norm_into_matmul") == "each pick reads only a part of the row"


@pytest.mark.parametrize("columns", [np.arange(9), np.arange(0, 18, 2)], ids=["one pick", "pairs across picks"])
def test_an_epilogue_must_treat_every_pick_alike(columns, tmp_path):
    def block(x):
        return f("silu", ops.take(picks_of(x, routed(x)[0], width=9), columns))

    assert_kernels_agree(block, tmp_path)


def test_the_epilogue_of_a_lone_pick_may_take_parts_of_it(tmp_path):
    assert_kernels_agree(lambda x: layer(x, picks=1), tmp_path, ["interleave_weights"])


@pytest.mark.parametrize(
    "family",
    [name if name == "gpt_oss" else pytest.param(name, marks=pytest.mark.slow) for name in EXPERT_FAMILIES],
)
def test_two_ranks_each_hold_half_of_every_expert(family, tmp_path, monkeypatch):
    monkeypatch.setattr(start, "_start_workers", workers_as_threads)
    model = saved(expert_config(family), tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "split", target="cpu", tensor_parallel_size=2)
    assert_generates_like(model, artifact, "interpreter" if family == "qwen3_moe" else "cpu")
    experts = [node for node in Artifact(artifact).graph().nodes() if ops.is_indexed(node) and node.inputs[2].rows]
    shapes = {(node.inputs[1].width // node.attrs["experts"], node.inputs[1].shape[1]) for node in experts}
    assert shapes == {(48, 64), (64, 24)}


@pytest.mark.slow
def test_ranks_split_queries_that_are_scaled_by_their_position(tmp_path, monkeypatch):
    monkeypatch.setattr(start, "_start_workers", workers_as_threads)
    model = saved(tiny_configs.tiny_config("mistral4"), tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "split", target="cpu", tensor_parallel_size=2)
    assert_generates_like(model, artifact, "cpu")
    attention = [node for node in Artifact(artifact).graph().nodes() if node.op == "paged_attention"]
    assert {node.width // node.attrs["value_size"] for node in attention} == {model.config.num_attention_heads // 2}


def test_ranks_that_do_not_divide_an_expert_are_refused(tmp_path):
    expert_config("gpt_oss", intermediate_size=50, num_key_value_heads=4).save_pretrained(tmp_path / "model")
    with pytest.raises(SoarError, match=r"experts has 50 inputs\. The sizes that divide this model: 1, 2\."):
        soar.compile(tmp_path / "model", tmp_path / "split", target="cpu", tensor_parallel_size=4, random_weights=True)
