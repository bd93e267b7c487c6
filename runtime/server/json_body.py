"""Parses a request's JSON, within limits on what parsing it may cost."""

import json
import re
from typing import Any

from soar.runtime.server.errors import ApiError
from soar.runtime.server.options import MAX_CONTAINERS, MAX_NESTING

STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def read_object(raw: bytes | bytearray) -> dict[str, Any]:
    if _brackets(raw) > MAX_CONTAINERS and _brackets(STRING.sub(b"", bytes(raw))) > MAX_CONTAINERS:
        raise ApiError(400, f"The body has more than {MAX_CONTAINERS} arrays and objects.")
    too_deep = ApiError(400, f"The body nests deeper than {MAX_NESTING} levels.")
    try:
        value = json.loads(raw)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return value
    raise too_deep


def _brackets(raw: bytes | bytearray) -> int:
    return raw.count(b"[") + raw.count(b"{")
