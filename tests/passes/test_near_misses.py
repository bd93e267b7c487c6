"""A rule says where its pattern almost fits, and is silent about unrelated arithmetic."""

import numpy as np
import pytest

from soar import ops
from soar.passes.analysis.near_misses import find_near_misses
from soar.passes.fuse_epilogues import fuse_epilogues
from soar.passes.fuse_norms import fuse_norms
from soar.passes.recognise_norms import recognise_norms
from soar.passes.recognise_rotary import recognise_rotary
from tests.support.small_graphs import WIDTH, after, angles, f, gained, hidden, norm, project, weight


def near_misses(output, *passes):
    graph, report = after(output, *passes)
    find_near_misses(graph, report)
    return [f"{rule}: {reason}" for each in report.near_misses.values() for rule, reason in each.items()]


def squares(x, function="mean"):
    return ops.reduce(function, f("square", x), WIDTH, "float32")


SCALES = {
    "it has sum in place of mean": lambda x: f("rsqrt", f("add", squares(x, "sum"), 1e-5)),
    "it has maximum in place of add": lambda x: f("rsqrt", f("maximum", squares(x), 1e-5)),
    "abs comes between mean and add": lambda x: f("rsqrt", f("add", f("abs", squares(x)), 1e-5)),
    "no add comes between mean and rsqrt": lambda x: f("rsqrt", squares(x)),
    "`x` is two values, from lookup and from exp": lambda x: f("rsqrt", f("add", squares(f("exp", x)), 1e-5)),
    "it has reciprocal in place of rsqrt; sqrt comes between add and reciprocal": (
        lambda x: f("reciprocal", f("sqrt", f("add", squares(x), 1e-5)))
    ),
}


@pytest.mark.parametrize("difference", SCALES)
def test_a_norm_with_another_spelling_is_reported_once(difference):
    x = hidden()
    assert near_misses(gained(f("mul", x, SCALES[difference](x))), recognise_norms) == [f"rms_norm: {difference}"]


def test_a_rotation_the_other_way():
    x, half = hidden(), WIDTH // 2
    cos, sin = (ops.take(each, np.tile(np.arange(half), 2)) for each in angles(half))
    signed = ops.concat([f("neg", ops.take(x, np.arange(half, WIDTH))), x])
    crossed = f("mul", ops.take(signed, np.arange(WIDTH)), sin)
    assert near_misses(f("sub", f("mul", x, cos), crossed), recognise_rotary) == ["rotary: it has sub in place of add"]


def test_a_declined_match_is_not_also_a_near_miss():
    x = hidden()
    output = gained(f("mul", x, f("rsqrt", f("add", squares(x), 1e-5))))
    assert near_misses(f("add", output, output.inputs[0].inputs[1]), recognise_norms) == []


@pytest.mark.parametrize("each", [recognise_norms, recognise_rotary])
def test_unrelated_arithmetic_is_no_near_miss(each):
    x = hidden()
    cubic = f("add", x, f("mul", f("mul", f("square", x), x), 0.04))
    gelu = f("mul", f("mul", x, 0.5), f("add", f("tanh", f("mul", cubic, 0.8)), 1))
    assert near_misses(f("add", f("mul", gelu, 0.5), f("mul", x, hidden(name="gate"))), each) == []


def test_a_bias_keeps_a_norm_out_of_its_matmul_but_a_residual_is_no_bias():
    def through(addend):
        return project(f("add", gained(norm(hidden())), addend), "matrix")

    assert near_misses(through(weight("bias", WIDTH)), fuse_norms) == ["norm_into_matmul: the norm has a bias"]
    assert near_misses(through(hidden(name="residual")), fuse_norms) == []


def test_a_norm_after_a_matmul_is_noted_unless_the_next_matmul_took_it():
    def normed():
        return norm(project(hidden(), "first"))

    (found,) = near_misses(normed(), fuse_norms, fuse_epilogues)
    assert found.startswith("epilogue: it reduces over 16 columns")
    assert near_misses(project(normed(), "second"), fuse_norms, fuse_epilogues) == []
