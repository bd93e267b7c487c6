"""The kernels of routing and of indexed matmuls, in Triton's interpreter and as cubins."""

from dataclasses import replace
from functools import partial

import pytest

from soar.targets import TARGETS
from tests.support.experts import (
    ROUNDING,
    ForcedLayer,
    by_head,
    check_routing,
    grouped_routing,
    softmax_routing,
)
from tests.support.gate import failing
from tests.support.small_graphs import assert_kernels_agree, f, turn
from tests.support.variants import GROUPED, SMALL, every_variant

INTERPRETED = replace(SMALL, capability=None)
STEPS = [(1, "even"), (2, "even"), (3, "even"), (5, "even"), (19, "one expert"), (57, "the same experts"), (61, "even")]
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("width", "inner", "dtype", "weight_format", "biased"),
    [
        (72, 20, "float32", None, False),
        (64, 64, "bfloat16", "exact12", False),
        slow(72, 20, "float32", None, True),
        slow(80, 48, "bfloat16", "fp8", True),
        slow(80, 48, "float16", "fp8", False),
    ],
)
def test_every_variant_with_the_routing_forced(width, inner, dtype, weight_format, biased):
    layer = ForcedLayer(width, inner, 5, 3, dtype, weight_format, biased)
    with every_variant():
        assert not failing(layer.worst_errors(INTERPRETED, (1, *GROUPED), STEPS), ROUNDING[dtype])


@pytest.mark.parametrize(
    ("route", "experts", "picks"),
    [(softmax_routing, 7, 3), (softmax_routing, 8, 1), (grouped_routing, 15, 3), (grouped_routing, 12, 4)],
)
def test_routing_is_one_launch_and_picks_as_torch_does(route, experts, picks):
    check_routing(route, experts, picks, TARGETS["cpu"], (1, 128), (1, 70))


@pytest.mark.parametrize("after", [partial(f, "silu"), partial(turn, head_size=6)])
def test_a_matrix_for_each_head(after, tmp_path):
    assert_kernels_agree(lambda x: f("neg", after(by_head(x, 2, 6))), tmp_path)
