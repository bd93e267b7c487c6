"""Checks the values that users give, and says what is wrong with one."""

import math
from numbers import Integral, Real
from typing import Any

from soar.runtime.errors import SoarError


def check_number(
    name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False, above: bool = False
) -> Any:
    """Refuses all but a finite number in [low, high], or in (low, high] if `above`.

    Returns it as Python's own int or float, because numpy's narrow kinds overflow in sums and comparisons.
    """
    if whole and isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, Integral if whole else Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, Integral) else float(value)
        if low <= number <= min(high, 1e308) and not (above and number == low):
            return number
    bounds = f"{'above' if above else 'at least'} {low}" + (f" and at most {high}" if high < math.inf else "")
    raise SoarError(f"{name} must be {'an integer' if whole else 'a finite number'} {bounds}, not {value!r}.")


def check_field(owner: object, name: str, *bounds: float, optional: bool = False, **kind: bool) -> None:
    """Puts a field of a dataclass, frozen or not, through `check_number`."""
    if (value := getattr(owner, name)) is not None or not optional:
        object.__setattr__(owner, name, check_number(name, value, *bounds, **kind))


def check_flags(owner: object, *names: str) -> None:
    for name in names:
        if getattr(owner, name) not in (True, False):
            raise SoarError(f"{name} must be True or False, not {getattr(owner, name)!r}.")


def choice(name: str, value: object, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise SoarError(f"{name} must be one of {', '.join(allowed)}, not {value!r}.")
    return value
