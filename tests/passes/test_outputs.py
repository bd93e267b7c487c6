"""A graph may have any inputs and several outputs, and no pass loses or changes one."""

import json

import pytest
import torch

from soar import ops
from soar.passes.analysis.fusion import Fusion
from soar.planning.plan_memory import lasting_values
from soar.runtime.graph import Graph, reference
from tests.support.small_graphs import (
    WIDTH,
    assert_close,
    checkpoint,
    f,
    gained,
    kernels,
    norm,
    optimised,
    pick,
    project,
)

STATES = ops.graph_input("states", WIDTH, "float32")


def gate_and_product():
    gate = project(STATES, "gate")
    return {"product": f("mul", f("silu", gate), project(STATES, "up")), "gate": gate}


def norm_and_projection():
    normed = gained(norm(STATES))
    return {"normed": normed, "projected": project(normed, "matrix")}


def inside_of_a_pattern():
    mean = ops.reduce("mean", f("square", STATES), WIDTH, "float32")
    return {"normed": f("mul", STATES, f("rsqrt", f("add", mean, 1e-3))), "mean": mean}


def nothing_left_to_compute():
    shared = f("exp", STATES)
    narrow = ops.pointwise("mul", [shared, ops.constant(1)], "bfloat16")
    return {"input": f("mul", STATES, 1), "shared": shared, "again": f("mul", shared, 1), "narrow": narrow}


def run(graph):
    tensors = checkpoint(graph)
    tensors |= {name: reference.static_value(recipe, tensors) for name, recipe in getattr(graph, "recipes", {}).items()}
    return reference.run(graph, {"states": torch.linspace(-2, 2, 3 * WIDTH).view(3, WIDTH)}, tensors)


@pytest.mark.parametrize("build", [gate_and_product, norm_and_projection, inside_of_a_pattern, nothing_left_to_compute])
def test_each_output_keeps_its_value_and_dtype_and_is_stored(build):
    graph = Graph(build())
    wanted, dtypes = run(graph), [node.dtype for node in graph.outputs.values()]
    graph = optimised(graph)
    for name, got in run(graph).items():
        assert_close(got, wanted[name])
    assert [node.dtype for node in graph.outputs.values()] == dtypes
    assert lasting_values(graph) == {node: name for name, node in graph.outputs.items()}
    assert len(lasting_values(graph)) == len(wanted) and all(map(Fusion(graph).is_stored, graph.outputs.values()))
    stored = Graph.from_json(json.loads(json.dumps(graph.to_json())))
    assert stored.to_json() == graph.to_json() and list(stored.inputs()) == ["states"]


def test_a_norm_that_is_an_output_stays_out_of_its_matmul():
    assert kernels(optimised(Graph(norm_and_projection()))) == ["norm mul", "linear"]


def test_an_output_that_a_later_stage_reads_has_one_buffer():
    hidden = project(STATES, "layer")
    graph = optimised(Graph({"hidden": hidden, "logits": project(pick(hidden), "head")}))
    assert list(lasting_values(graph).values()) == ["hidden", "logits"]


@pytest.mark.parametrize(
    ("reader", "wanted"),
    [
        (lambda mean: f("mul", STATES, mean), ["mean mul"]),
        (lambda mean: f("sqrt", mean), ["mean", "sqrt"]),
        (lambda mean: f("mul", ops.graph_input("other", 5, "float32"), mean), ["mean", "mul"]),
    ],
)
def test_a_reduction_joins_only_a_reader_of_its_whole_row(reader, wanted):
    assert kernels(optimised(Graph({"result": reader(ops.reduce("mean", STATES, WIDTH, "float32"))}))) == wanted
