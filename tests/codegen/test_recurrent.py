"""The kernels of convolutions and recurrences, in the interpreter, against their references on whole sequences."""

from contextlib import closing
from dataclasses import replace

import pytest

from soar.targets import TARGETS
from tests.support.mixers import AWKWARD, Driver, assert_bits_do_not_depend_on_the_cuts, every_kind_of_run
from tests.support.variants import SMALL, every_variant

BUCKETS = 5, 20, 150
PLAIN = TARGETS["cpu"]


def slow_but(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in AWKWARD]


@pytest.mark.parametrize("name", slow_but("gated delta", "short convolution"))
def test_every_kind_of_run(name):
    driver = Driver(AWKWARD[name], "float32", PLAIN, BUCKETS)
    with closing(driver.kernels):
        every_kind_of_run(driver).assert_right()


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_variant(name, dtype):
    with every_variant():
        driver = Driver(AWKWARD[name], dtype, replace(SMALL, capability=None), BUCKETS)
    with closing(driver.kernels):
        every_kind_of_run(driver).assert_right()


def test_a_decoded_token_takes_one_launch_and_prefill_the_tensor_cores():
    driver = Driver(AWKWARD["gated delta"], "bfloat16", PLAIN, BUCKETS)
    with closing(driver.kernels):
        prefill = ["conv_prefill", "conv_keep", "mix_chunks", "recur_chunks", "rows_norm"]
        assert driver.kernels.functions(1) == [*prefill, "conv_recur"]


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD)
def test_deterministic_bits_do_not_depend_on_the_cuts(name):
    driver = Driver(AWKWARD[name], "bfloat16", replace(PLAIN, deterministic=True), BUCKETS)
    with closing(driver.kernels):
        assert_bits_do_not_depend_on_the_cuts(driver)
