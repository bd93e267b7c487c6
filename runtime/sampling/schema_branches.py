"""Unfolds a schema into branches of one type each, for the syntaxes that write each type in its own way."""

from typing import Any

from soar.runtime.reading.values import JSON_TYPES
from soar.runtime.sampling.schemas import NO_POINTER, EnforcedSchema, Schema

LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")
UNFOLDED = ("$ref", "allOf", "anyOf", "oneOf", "const", "$defs", "definitions", "$id", "x-guidance")


def branches(schema: EnforcedSchema, node: Schema | bool, path: str) -> list[Schema]:
    """Returns schemas of which a valid value satisfies one. Each has one `type`, and no reference, union or `const`."""
    found = []
    for branch in _unfolded(schema, node, path, ()):
        types = _types(branch)
        if "enum" in branch:
            by_type = {kind: [value for value in branch["enum"] if _is_of(value, kind)] for kind in types}
            found += [branch | {"type": kind, "enum": values} for kind, values in by_type.items() if values]
        else:
            found += [branch | {"type": kind} for kind in types if kind != "integer" or "number" not in types]
    return found


def _unfolded(schema: EnforcedSchema, node: Schema | bool, path: str, followed: tuple[str, ...]) -> list[Schema]:
    if isinstance(node, bool):
        return [{}] if node else []
    factors = [_unfolded(schema, each, path, followed) for each in node.get("allOf", [])]
    for union in "anyOf", "oneOf":  # llguidance has proved that the branches of a oneOf exclude each other
        if union in node:
            factors.append([branch for each in node[union] for branch in _unfolded(schema, each, path, followed)])
    if "const" in node:
        factors.append([{"enum": [node["const"]]}])
    if reference := node.get("$ref"):
        target = schema.target(reference)
        if target is None:
            schema.pass_over("$ref", path, NO_POINTER)
            target = True
        factors.append([] if reference in followed else _unfolded(schema, target, path, (*followed, reference)))
    product = [{key: value for key, value in node.items() if key not in UNFOLDED}]
    for factor in factors:
        product = [_both(schema, left, right, path) for left in product for right in factor]
    return product


def _both(schema: EnforcedSchema, left: Schema, right: Schema, path: str) -> Schema:
    """Returns a schema for the values that satisfy two."""
    both = left | right
    for key in left.keys() & right.keys() - {"properties"}:
        ours, theirs = left[key], right[key]
        if key == "type":
            both[key] = [kind for kind in _types(left) if kind in _types(right)]
        elif key == "enum":
            both[key] = [value for value in ours if value in theirs]
        elif key == "required":
            both[key] = list(dict.fromkeys(ours + theirs))
        elif key in LOWER_BOUNDS + UPPER_BOUNDS:
            both[key] = max(ours, theirs) if key in LOWER_BOUNDS else min(ours, theirs)
        elif key in ("items", "additionalProperties") and list not in (type(ours), type(theirs)):
            both[key] = _all_of(ours, theirs)
        elif ours != theirs:
            schema.pass_over(key, path, "this model's calls can follow only one for a value")
    if names := [*left.get("properties", {}), *right.get("properties", {})]:
        both["properties"] = {name: _all_of(property_of(left, name), property_of(right, name)) for name in names}
    return both


def property_of(node: Schema, name: str) -> Any:
    return node.get("properties", {}).get(name, node.get("additionalProperties", True))


def _all_of(left: Schema | bool, right: Schema | bool) -> Schema | bool:
    if left is True or left == right:
        return right
    return left if right is True else {"allOf": [left, right]}


def _types(node: Schema) -> list[str]:
    given = node.get("type", list(JSON_TYPES.values()))
    given = [given] if isinstance(given, str) else given
    return [kind for kind in JSON_TYPES.values() if kind in given or (kind == "integer" and "number" in given)]


def _is_of(value: Any, kind: str) -> bool:
    is_whole = isinstance(value, float) and value.is_integer()
    return kind == ("integer" if is_whole else JSON_TYPES[type(value)])
