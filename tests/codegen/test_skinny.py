"""The matmul of a few rows, in Triton's interpreter."""

from dataclasses import replace

import pytest

from soar.codegen import schedules
from soar.codegen.kernels.matmul.problem import MatmulProblem
from soar.codegen.kernels.matmul.skinny import SkinnyMatmul, SkinnyTiles
from soar.formats.fp8 import Fp8
from soar.formats.int4 import Int4
from soar.targets import TARGETS
from tests.support.gate import failing
from tests.support.skinny import AWKWARD, ROUNDING, worst_errors

INTERPRETED = replace(TARGETS["sm90"], capability=None)


@pytest.mark.parametrize("name", AWKWARD)
def test_every_way_to_scale(name):
    assert not failing(worst_errors(AWKWARD[name], INTERPRETED), ROUNDING)


def test_a_card_that_cannot_convert_fp8():
    assert not failing(worst_errors(AWKWARD["blocks of a line"], replace(TARGETS["sm80"], capability=None)), ROUNDING)


@pytest.mark.parametrize("rows", [4, 8])
def test_it_is_the_rule_for_fp8_in_blocks(rows):
    problem = MatmulProblem(rows, 8192, 4096, "bfloat16", True, Fp8(128))
    assert isinstance(schedules.choose(problem, TARGETS["sm90"]), SkinnyTiles)


@pytest.mark.parametrize(
    ("weight_format", "k"), [(Fp8(32), 4096), (Fp8(), 4104), (Fp8().with_fp8_input(None), 4096), (Int4(), 4096)]
)
def test_it_declines_what_it_would_misread(weight_format, k):
    assert SkinnyMatmul().declines(MatmulProblem(4, 8192, k, "bfloat16", True, weight_format), TARGETS["sm90"])
