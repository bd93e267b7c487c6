"""Gives an argument the type that its tool's schema declares, where the model has written it as bare text."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
# What a bare text may mean where its schema allows anything. A number is as likely a string, and is left one.
ANY = frozenset({"string", "object", "array"})
WORDS = {"true": True, "false": False, "null": None, "none": None}
INITIALS = {"object": "{", "array": "[", "integer": "-0123456789", "number": "-0123456789"}


def argument_types(schema: Mapping[str, Any], key: str) -> frozenset[str]:
    """Returns the JSON types that a tool allows for an argument; none if it does not know the argument."""
    declared = [
        each["properties"][key]
        for each in _alternatives(schema, schema)
        if isinstance(each.get("properties"), Mapping) and key in each["properties"]
    ]
    if not declared and isinstance(others := schema.get("additionalProperties"), Mapping):
        declared = [others]
    types = {name for one in declared for each in _alternatives(one, schema) for name in _own_types(each)}
    return frozenset(types) if types or not declared else ANY


def _alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns a schema, and those that it refers to or combines."""
    found: dict[int, Mapping[str, Any]] = {}
    waiting = [schema]
    while waiting:
        if isinstance(each := waiting.pop(), Mapping) and id(each) not in found:
            found[id(each)] = each
            waiting.append(_resolve(each.get("$ref"), root))
            waiting += (one for key in ("anyOf", "oneOf", "allOf") for one in _as_list(each.get(key)))
    return list(found.values())


def _resolve(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str):
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step) if isinstance(root, Mapping) else None
    return root


def _own_types(schema: Mapping[str, Any]) -> list[str]:
    values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
    named = [name.lower() for name in _as_list(schema.get("type")) if isinstance(name, str)]
    return (named or [JSON_TYPES.get(type(each), "null") for each in values]) + ["null"] * bool(schema.get("nullable"))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def is_surely_a_string(start: str, types: frozenset[str]) -> bool:
    """Returns whether a bare text that starts like this stays a string, however it goes on."""
    if types <= {"string"}:
        return True
    words = start.strip().lower()
    initials = "".join(INITIALS.get(name, "") for name in types)
    return "string" in types and not any(each.startswith(words) for each in WORDS) and words[0] not in initials


def typed(text: str, types: frozenset[str]) -> Any:
    """Returns what a bare text means under some types. If it fits none, it stays as it is, for the tool to refuse."""
    words = text.strip().lower()
    if words in WORDS and JSON_TYPES.get(type(WORDS[words]), "null") in types:
        return WORDS[words]
    if words in ("0", "1") and types <= {"boolean", "null"} and "boolean" in types:
        return words == "1"
    # Where a string is allowed, 007 is one.
    for read in (json.loads,) if "string" in types else (json.loads, int, float):
        with suppress(ValueError, RecursionError):
            value = read(text)
            if isinstance(value, float) and value.is_integer() and "number" not in types:
                value = int(value)
            kind = JSON_TYPES.get(type(value))
            is_allowed = kind in types - {"string"} or (kind == "integer" and "number" in types)
            if is_allowed and (kind != "number" or math.isfinite(value)):
                return value
    return text


def parse_value(text: str, parser: Mapping[str, Any] | None) -> Any:
    """Applies a template's `value_parser`. A text that it cannot parse stays a text."""
    if parser is None:
        return text
    kinds = {"int": {"integer"}, "float": {"number"}, "bool": {"boolean"}}.get(parser.get("name", ""), ())
    if parser.get("name") == "json":
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return typed(text.strip() if strips(parser) else text, frozenset(kinds))


def strips(parser: Mapping[str, Any] | None) -> bool:
    return parser is not None and parser.get("args", {}).get("strip", True)
