"""How the tuner tells a wrong kernel from one that rounds otherwise."""

import numpy as np
import pytest

from soar.tuning.tuner import agree


def changed(rows, by):
    values = np.ones([8, 64])
    values[:rows] += by
    return values


@pytest.mark.parametrize(
    ("rows", "is_deterministic", "routes", "expected"),
    [
        (changed(8, 0.005), False, False, True),
        (changed(8, 0.005), True, False, False),
        (changed(0, 0), True, True, True),
        (changed(1, 0.3), False, False, False),
        (changed(1, 0.3), False, True, True),
        (changed(4, 0.3), False, True, False),
        (changed(1, -1), False, True, False),
        (changed(1, np.nan), True, False, False),
        (changed(1, np.nan), False, True, False),
    ],
)
def test_only_rounding_and_a_few_tied_rows_are_forgiven(rows, is_deterministic, routes, expected):
    assert agree(rows, changed(0, 0), is_deterministic, routes) == expected
