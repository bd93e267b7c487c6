"""The kernels of convolutions and recurrences, in the interpreter, against their references on whole sequences."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from soar.targets import TARGETS
from tests.support.mixers import AWKWARD, Driver, every_kind_of_run
from tests.support.variants import SMALL, every_variant

BUCKETS = 5, 20, 150
PLAIN = TARGETS["cpu"]


def slow_but(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in AWKWARD]


@pytest.mark.parametrize("name", slow_but("gated delta", "short convolution"))
def test_every_kind_of_run(name):
    driver = Driver(AWKWARD[name], "float32", PLAIN, BUCKETS)
    with closing(driver.kernels):
        assert every_kind_of_run(driver).worst_error() < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 2e-5), ("bfloat16", 2e-2)])
def test_every_variant(name, dtype, limit):
    with every_variant():
        driver = Driver(AWKWARD[name], dtype, replace(SMALL, capability=None), BUCKETS)
    with closing(driver.kernels):
        assert every_kind_of_run(driver).worst_error() < limit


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
        whole = driver.text([0])
        cut = driver.text([1, 2], whole, 80)
        driver.step([(whole, 0, 80), (cut, 0, 57)])
        for position in range(57, 70):
            driver.step([], [(cut, position, position + 1)])
        driver.step([(cut, 70, 80)])
    assert all(torch.equal(whole.results[position], cut.results[position]) for position in range(80))
