"""Convolutions and recurrences at real widths: their kernels alone, and whole models against transformers."""

from contextlib import closing
from dataclasses import replace

import pytest

from soar.runtime.backends import choose_backend
from soar.targets import TARGETS
from tests.support.mixers import AWKWARD, WIDE, Driver, assert_bits_do_not_depend_on_the_cuts, every_kind_of_run
from tests.support.variants import SMALL, every_variant

pytestmark = pytest.mark.gpu

BUCKETS = 5, 20, 150


@pytest.fixture
def target():
    return TARGETS[choose_backend("cuda")[1]]


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "bfloat16") for name in WIDE), ("gated delta", "float16"), ("mamba 2", "float32")]
)
def test_every_kind_of_run(name, dtype, target):
    driver = Driver(WIDE[name], dtype, target, BUCKETS)
    with closing(driver.kernels):
        every_kind_of_run(driver).assert_right()


@pytest.mark.parametrize("name", AWKWARD)
def test_every_variant_at_awkward_shapes(name, hopper):
    with every_variant():
        driver = Driver(AWKWARD[name], "bfloat16", SMALL, BUCKETS)
    with closing(driver.kernels):
        every_kind_of_run(driver).assert_right()


@pytest.mark.parametrize("name", ["gated delta", "mamba 2", "delta by key", "mamba 1"])
def test_deterministic_bits_do_not_depend_on_the_cuts(name, target):
    driver = Driver(WIDE[name], "float32", replace(target, deterministic=True), BUCKETS)
    with closing(driver.kernels):
        assert_bits_do_not_depend_on_the_cuts(driver)
