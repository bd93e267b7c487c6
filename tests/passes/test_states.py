"""What is fused with a convolution or a recurrence, and what is stored for a matmul."""

import numpy as np
import pytest

from soar import ops, pipeline
from soar.passes.analysis.fusion import Fusion
from soar.runtime.graph import Graph

FORM = ops.Recurrence(key_size=8, value_size=8, decay_per="head", delta=True)


def mixer():
    """Returns a recurrence of two heads, and the activated convolution that it reads."""
    conv = ops.causal_conv(ops.graph_input("x", 48, "float32"), ops.weight("taps", (96,), "float32"), 1, "float32")
    activated = ops.pointwise("silu", [conv], "float32")
    q, k, v = (ops.take(activated, each) for each in np.split(np.arange(48), 3))
    return ops.recurrence(q, k, v, ops.graph_input("decay", 2, "float32"), FORM, "float32"), activated


def kernels(**outputs):
    found = Fusion(pipeline.optimise(Graph(outputs))).kernels()
    return sorted(" ".join(node.op for node in kernel if node.op != "take") for kernel in found)


@pytest.mark.parametrize(
    ("group", "expected"),
    [(8, ["causal_conv silu recurrence norm"]), (16, ["causal_conv silu recurrence", "norm"])],
)
def test_a_norm_joins_a_recurrence_if_it_is_of_one_head(group, expected):
    assert kernels(out=ops.norm(mixer()[0], group, 1e-6, centred=False)) == expected


def test_a_convolution_that_others_read_stays_apart():
    recurrence, activated = mixer()
    skipped = ops.pointwise("add", [recurrence, ops.take(activated, np.arange(32, 48))], "float32")
    assert kernels(out=skipped) == ["causal_conv silu", "recurrence add"]


def test_a_result_that_the_caller_wants_takes_no_epilogue():
    recurrence, _ = mixer()
    both = kernels(out=ops.pointwise("exp", [recurrence], "float32"), plain=recurrence)
    assert both == ["causal_conv silu recurrence", "exp"]


@pytest.mark.parametrize(
    ("matrix", "is_output", "stored"),
    [("bfloat16", False, "bfloat16"), ("bfloat16", True, "float32"), ("float32", False, "float32")],
)
def test_only_what_matmuls_alone_read_is_stored_in_their_dtype(matrix, is_output, stored):
    x = ops.pointwise("exp", [ops.graph_input("x", 16, "float32")], "float32")
    outputs = {"out": ops.linear(x, ops.weight("matrix", (16, 16), matrix))} | ({"x": x} if is_output else {})
    assert pipeline.optimise(Graph(outputs)).outputs["out"].inputs[0].dtype == stored
