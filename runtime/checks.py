"""Checks the values that users give. A check takes a name and a value, and returns the value in its normal form.

`integer`, `tokens`, `real` and `one_of` return a check with its limits bound, for an option to name.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

from soar.runtime.errors import SoarError

Check = Callable[[str, Any], Any]

SEEDS = -(2**63), 2**64 - 1  # signed or unsigned
ANY_FLAG = True, False
UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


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


def boolean(name: str, value: object) -> bool:
    """Refuses what is only truthy, such as "false"."""
    if value not in (True, False):
        raise SoarError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def choice(name: str, value: object, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise SoarError(f"{name} must be one of {', '.join(allowed)}, not {value!r}.")
    return value


def pathname(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise SoarError(f"{name} must be a path, not {value!r}.")
    return os.fspath(value)


def json_object(name: str, value: object) -> dict[str, Any]:
    """Takes a dict, or its JSON as a command line gives it."""
    with suppress(ValueError):
        if isinstance(parsed := json.loads(value) if isinstance(value, str) else value, Mapping):
            return dict(parsed)
    raise SoarError(f'{name} must be a JSON object, as in {{"key": "value"}}, not {value!r}.')


def several(name: str, value: Any) -> list[Any]:
    """Takes one value or many, and returns a list."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def integer(low: int, high: float = math.inf) -> Check:
    return partial(check_number, low=low, high=high, whole=True)


def tokens(low: int, high: int) -> Check:
    return lambda name, value: check_number(name, with_units(value), low, high, whole=True)


def context_length(name: str, value: object) -> int | None:
    """Returns None for auto, which vLLM also writes as -1."""
    return None if str(value).lower() in ("auto", "-1") else tokens(2, 2**31)(name, value)


def with_units(value: object) -> object:
    """Reads text as vLLM does: 1.5k is 1,500, and 2K is 2,048."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", value, re.ASCII) if isinstance(value, str) else None):
        return value
    number = round(float(found[1]) * UNITS[found[2]], 6)
    return int(number) if number.is_integer() else number


def real(low: float, high: float = math.inf, *, above: bool = False) -> Check:
    return partial(check_number, low=low, high=high, above=above)


def one_of(*allowed: str) -> Check:
    return partial(choice, allowed=allowed)


def refuse_unknown(function: str, unknown: Iterable[str]) -> None:
    """Refuses the keywords that a public function does not take."""
    if names := ", ".join(unknown):
        raise SoarError(f"{function} does not take {names}. Python's help() lists its arguments.")


class Unserved(NamedTuple):
    """A keyword or a request's field that SOAR has no feature for. It is accepted while it asks for nothing."""

    harmless: tuple[Any, ...] = ()  # the values that change nothing, beside None
    remedy: str = "Leave it out."

    def refuses(self, value: Any) -> bool:
        """An array is never harmless, and comparing one would raise."""
        return value is not None and not (isinstance(value, int | float | str | list | dict) and value in self.harmless)


def refuse_unserved(function: str, given: Mapping[str, Any], known: Mapping[str, Unserved]) -> None:
    """Refuses, all in one message, the keywords that are unknown or that ask for something."""
    faults = []
    if unknown := [name for name in given if name not in known]:
        faults.append(f"{function} does not take {', '.join(unknown)}. Python's help() lists its arguments.")
    for name, value in given.items():
        if name in known and known[name].refuses(value):
            faults.append(f"{function} does not support {name}. {known[name].remedy}")
    if faults:
        raise SoarError(" ".join(faults))
