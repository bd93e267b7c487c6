"""The matmul of a few rows, against torch."""

import pytest

from soar.runtime.backends import choose_backend
from soar.targets import TARGETS
from tests.support.gate import failing
from tests.support.skinny import AWKWARD, ROUNDING, WIDE, worst_errors

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "case", [*AWKWARD.values(), *WIDE.values()], ids=[*AWKWARD, *(f"wide {each}" for each in WIDE)]
)
def test_every_way_to_scale(case):
    assert not failing(worst_errors(case, TARGETS[choose_backend("cuda")[1]]), ROUNDING)
