"""Experts at real widths: their kernels with the routing forced, and whole models against transformers."""

from functools import partial

import pytest

from soar.runtime.backends import choose_backend
from soar.targets import TARGETS
from tests.support.experts import ROUNDING, ForcedLayer, check_routing, grouped_routing, softmax_routing
from tests.support.gate import failing
from tests.support.variants import GROUPED, SMALL, every_variant

pytestmark = pytest.mark.gpu

PATTERNS = "even", "the same experts", "one expert"


@pytest.fixture
def target():
    return TARGETS[choose_backend("cuda")[1]]


@pytest.mark.parametrize(
    ("width", "inner", "experts", "picks", "dtype", "weight_format", "biased"),
    [
        (2048, 768, 128, 8, "bfloat16", None, False),
        (2816, 704, 37, 6, "float16", None, False),
        (2880, 2880, 7, 4, "bfloat16", None, True),
        (2048, 1536, 13, 4, "bfloat16", "fp8", False),
        (2048, 1408, 11, 2, "bfloat16", "exact12", False),
    ],
)
def test_every_bucket_with_the_routing_forced(
    width, inner, experts, picks, dtype, weight_format, biased, target, oracle_device, reads_fp8
):
    layer = ForcedLayer(width, inner, experts, picks, dtype, weight_format, biased, oracle_device)
    buckets = sorted({*target.decode_buckets, *target.mixed_buckets})
    steps = [(rows, pattern) for rows in buckets for pattern in PATTERNS] + [
        (rows + 1, "even") for rows in buckets[:-1]
    ]
    assert not failing(layer.worst_errors(target, buckets, steps), ROUNDING[dtype])


@pytest.mark.parametrize(("dtype", "biased"), [("float32", False), ("bfloat16", True)])
def test_every_variant_at_awkward_shapes(dtype, biased, hopper):
    steps = [(rows, pattern) for rows in (1, *GROUPED) for pattern in PATTERNS]
    with every_variant():
        errors = ForcedLayer(200, 72, 5, 3, dtype, None, biased).worst_errors(SMALL, (1, *GROUPED), steps)
    assert not failing(errors, ROUNDING[dtype])


@pytest.mark.parametrize(
    ("route", "experts", "picks"),
    [
        (softmax_routing, 128, 8),
        (softmax_routing, 60, 4),
        (softmax_routing, 7, 1),
        (softmax_routing, 1025, 10),
        (partial(grouped_routing, groups=8), 256, 8),
        (grouped_routing, 15, 3),
    ],
)
def test_routing_picks_as_torch_does(route, experts, picks, target):
    check_routing(route, experts, picks, target, (1, 1024), (1, 1000))
