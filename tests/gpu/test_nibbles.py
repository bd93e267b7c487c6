"""The kernels of the 4-bit formats, and those that older cards run, with arbitrary codes and scales."""

from dataclasses import replace

import pytest

from soar.runtime.backends import choose_backend
from soar.targets import TARGETS
from tests.support.experts import ROUNDING, ForcedLayer
from tests.support.gate import failing
from tests.support.nibbles import CASES, worst_errors
from tests.support.variants import MATMULS, SMALL, every_variant

pytestmark = pytest.mark.gpu

BUCKETS = 1, 16, 32, 64, 128, 256, 1024


@pytest.fixture(params=["this card", "sm80", "sm86"])
def target(request):
    """An older card's kernels, built for this one. Those of sm89 differ from sm86's only in converting FP8."""
    own = TARGETS[choose_backend("cuda")[1]]
    if request.param == "this card":
        return own
    older = TARGETS[request.param]
    return replace(older, capability=own.capability, shared_bytes=min(own.shared_bytes, older.shared_bytes))


@pytest.mark.parametrize("case", CASES)
def test_every_schedule(case, target):
    assert not failing(worst_errors(case, 1000, 2816, target, BUCKETS), ROUNDING[CASES[case][1]])


@pytest.mark.parametrize("case", ["int4", "int4 with zero points", "nvfp4"])
def test_every_variant_at_awkward_shapes(case, hopper):
    with every_variant():
        errors = worst_errors(case, 72, 384, SMALL, (1, *MATMULS))
    assert not failing(errors, ROUNDING[CASES[case][1]])


@pytest.mark.parametrize(("name", "dtype"), [("mxfp4", "bfloat16"), ("int4", "float16"), ("fp8", "bfloat16")])
def test_experts_with_the_routing_forced(name, dtype, target, oracle_device):
    layer = ForcedLayer(1472, 1088, 7, 4, dtype, name, biased=True, device=oracle_device)
    steps = [(rows, pattern) for rows in BUCKETS for pattern in ("even", "one expert")]
    assert not failing(layer.worst_errors(target, BUCKETS, steps), ROUNDING[dtype])
