"""Gives an argument the type that its tool's schema declares, where the model has written it as bare text."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

MAX_ALTERNATIVES = 64  # of one schema, which also ends a loop of references
JSON_TYPES = {
    str: "string",
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
# What a bare text may mean where its schema allows anything. A number is as likely a string, and is left one.
ANY = frozenset({"string", "object", "array"})
WORDS = {"true": True, "false": False, "null": None, "none": None}
SPELLINGS = {"true", "false", "null", "True", "False", "None"}  # JSON's and Python's
INITIALS = {"object": "{", "array": "[", "integer": "-0123456789", "number": "-0123456789"}


class ArgumentTypes(NamedTuple):
    """The JSON types that a tool allows for each of its arguments. They are empty where nothing is known."""

    by_key: Mapping[str, frozenset[str]] = {}
    of_others: frozenset[str] = frozenset()

    @classmethod
    def of(cls, schema: Mapping[str, Any]) -> Self:
        by_key: dict[str, frozenset[str]] = {}
        of_others: frozenset[str] = frozenset()
        for each in _alternatives(schema, schema):
            if isinstance(properties := each.get("properties"), Mapping):
                by_key |= {key: by_key.get(key, frozenset()) | _types(one, schema) for key, one in properties.items()}
            if isinstance(others := each.get("additionalProperties"), Mapping):
                of_others |= _types(others, schema)
        return cls(by_key, of_others)

    def at(self, key: str) -> frozenset[str]:
        return self.by_key.get(key, self.of_others)


def _types(schema: Any, root: Mapping[str, Any]) -> frozenset[str]:
    """Where a string could be taken for another type, the result also has each one that the schema lists, in quotes."""
    alternatives = _alternatives(schema, root)
    types = frozenset(name for each in alternatives for name in _own_types(each)) or ANY
    listed = (value for each in alternatives for value in _listed(each) if isinstance(value, str))
    return types if types == {"string"} else types | {f'"{value}"' for value in listed}


def _alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns a schema, and those that it refers to or combines."""
    found = [schema] if isinstance(schema, Mapping) else []
    for each in found:
        combined = (one for key in ("anyOf", "oneOf", "allOf") for one in _as_list(each.get(key)))
        related = islice(chain([referent(each.get("$ref"), root)], combined), MAX_ALTERNATIVES - len(found))
        found += (one for one in related if isinstance(one, Mapping))
    return found


def referent(reference: object, root: Any) -> Any:
    """Returns what a `$ref` points to, or None unless it is a pointer into this schema."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    try:
        for step in unquote(reference).split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return root


def _own_types(schema: Mapping[str, Any]) -> list[str]:
    values = _listed(schema)
    named = [name.lower() for name in _as_list(schema.get("type")) if isinstance(name, str)]
    return (named or [JSON_TYPES.get(type(each), "null") for each in values]) + ["null"] * bool(schema.get("nullable"))


def _listed(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))


def _as_list(value: Any) -> list[Any]:
    return value[:MAX_ALTERNATIVES] if isinstance(value, list) else [] if value is None else [value]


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
    if f'"{text}"' in types or ("string" in types and words in WORDS and text not in SPELLINGS):
        return text
    if words in WORDS and JSON_TYPES[type(WORDS[words])] in types:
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


def read_arguments(given: Any) -> dict[str, Any]:
    """Returns a tool call's arguments, from an object, its JSON, or nothing."""
    arguments = json.loads(given.strip() or "null", strict=False) if isinstance(given, str) else given
    if not isinstance(arguments, Mapping | None):
        raise ValueError("The arguments are not an object.")
    return dict(arguments or {})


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
