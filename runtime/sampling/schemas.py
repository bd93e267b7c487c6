"""Reduces a JSON schema to what llguidance enforces. Under `strict` the rest is refused, and else it is passed over."""

import json
import math
from collections.abc import Callable
from typing import Any

from soar.runtime.errors import SoarError
from soar.runtime.reading.values import referent
from soar.runtime.sampling.lark import ONE_LINE, bounded, json_term, objection_to, unusable

Schema = dict[str, Any]

ANNOTATIONS = frozenset(
    {"description", "title", "examples", "example", "default", "deprecated", "readOnly", "writeOnly"}
    | {"$comment", "$schema", "contentEncoding", "contentMediaType", "discriminator", "markdownDescription"}
)
# The keywords that hold other schemas: by name, or else one or a list
NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
PLAIN_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
)
OUTLINE = frozenset({"type", "properties", "required", "items", "anyOf", "$ref", "$defs", "definitions"})
ANSWER_OWNER = "its schema"
NO_POINTER = "it must point to a part of this schema, as #/$defs/name does"
EXACT_INTEGERS, LARGEST_INTEGER = 2**53, 2**63 - 1024  # the second is the last double that fits 64 bits
INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


class EnforcedSchema:
    """A schema, of which `root` is the part that llguidance compiles."""

    def __init__(self, given: Schema, is_strict: bool, owner: str = ANSWER_OWNER) -> None:
        self.is_strict, self._owner = is_strict, owner
        self._one_ofs: list[str] = []
        self.root = _rewritten(given, _without_annotations)
        bounded(json.dumps(self.root, ensure_ascii=False))
        self.root = _rewritten(self.root, self._with_exact_integers)
        objection = objection_to(json_term(self.root))
        if objection and not is_strict:
            self._relax()
        elif objection:
            _rewritten(self.root, self._with_usable_keywords)  # it raises if one keyword alone is at fault
            if "oneOf" in objection:
                raise self._refusal("oneOf", " or ".join(self._one_ofs), "its branches may overlap. Use anyOf")
            raise unusable(f"{owner} cannot be enforced: {objection}")

    def _refusal(self, keyword: str, path: str, reason: str) -> SoarError:
        return unusable(f"{keyword} at {path} of {self._owner} cannot be enforced: {reason}")

    def pass_over(self, keyword: str, path: str, reason: str) -> None:
        """Accepts that a keyword is not enforced, unless the schema is strict.

        An answer's unknown type is a mistake. Tools often name Python's types, and their callers check the values.
        """
        if self.is_strict or (keyword == "type" and self._owner == ANSWER_OWNER):
            raise self._refusal(keyword, path, reason)

    def target(self, reference: object) -> Schema | bool | None:
        """Returns what a `$ref` points to, if it is a pointer into this schema."""
        node = referent(reference, self.root)
        return node if isinstance(node, dict | bool) else None

    def standalone(self, part: Schema, path: str) -> Schema:
        """Returns a part of the schema as a schema of its own, with the definitions that it refers to."""
        references: list[str] = []

        def renumbered(node: Schema, _: str) -> Schema:
            node = {key: value for key, value in node.items() if key not in ("$defs", "definitions", "$id")}
            if "$ref" not in node:
                return node
            if self.target(node["$ref"]) is None:
                self.pass_over("$ref", path, NO_POINTER)
                return {key: value for key, value in node.items() if key != "$ref"}
            if node["$ref"] not in references:
                references.append(node["$ref"])
            return node | {"$ref": f"#/$defs/{references.index(node['$ref'])}"}

        alone = _rewritten(part, renumbered)
        definitions = [_rewritten(self.target(each), renumbered) for each in references]  # the list grows meanwhile
        return alone | {"$defs": dict(enumerate(definitions))} if definitions else alone

    def _relax(self) -> None:
        """Drops the keywords that fail alone. If others fail together, it keeps the outline, or else only the type."""
        usable = _rewritten(_rewritten(self.root, self._with_usable_keywords), _with_any_of)
        outline = _rewritten(usable, lambda node, _: {key: node[key] for key in node if key in OUTLINE})
        candidates = usable, outline, {key: usable[key] for key in usable.keys() & {"type"}}
        self.root = next(each for each in candidates if not objection_to(json_term(each)))

    def _with_usable_keywords(self, node: Schema, path: str) -> Schema:
        if "oneOf" in node:
            self._one_ofs.append(path)
        if not self._objection_to_keywords(node):
            return node
        kept: Schema = {}
        for key in sorted(node, key=lambda key: key != "type"):  # without a type, bounds never contradict each other
            if objection := self._objection_to_keywords(kept | {key: node[key]}):
                self.pass_over(key, path, "it is not supported" if "Unimplemented" in objection else objection)
            else:
                kept[key] = node[key]
        if "patternProperties" in node.keys() - kept.keys():  # or the keys that it allows would be forbidden
            kept.pop("additionalProperties", None)
        return kept

    def _objection_to_keywords(self, node: Schema) -> str:
        """Judges a node's own keywords, apart from the schemas that it holds."""
        if "$ref" in node and self.target(node["$ref"]) is None:
            return f"{NO_POINTER}, and is {node['$ref']}"
        own = {key: _map_schemas(key, value, lambda *_: {}) for key, value in node.items() if key != "$ref"}
        return objection_to(json_term(own, ONE_LINE | {"coerce_one_of": True}))

    def _with_exact_integers(self, node: Schema, path: str) -> Schema:
        """Moves each bound inward to a double, as llguidance reads numbers. No other number may be rounded."""
        exact = dict(node)
        for key, value in node.items():
            if key in INWARD and isinstance(value, int) and abs(value) > EXACT_INTEGERS:
                exact[key] = _double_inside(value, INWARD[key])
                if value * INWARD[key] > LARGEST_INTEGER:
                    self.pass_over(key, path, "it leaves no integer of 64 bits")
                    del exact[key]
            elif key in ("const", "enum", "multipleOf") and _is_inexact(value):
                self.pass_over(
                    key, path, "it names an integer above 2**53 that a double cannot hold. Make that a string"
                )
                del exact[key]
        return exact


def _rewritten(node: Any, rewrite: Callable[[Schema, str], Schema], path: str = "#") -> Any:
    """Returns a schema with each node rewritten, from the top down. A rewrite is given the node and its path."""
    if not isinstance(node, dict):
        return node

    def descend(child: Schema, steps: str) -> Any:
        return _rewritten(child, rewrite, f"{path}/{steps}")

    return {key: _map_schemas(key, value, descend) for key, value in rewrite(node, path).items()}


def _map_schemas(keyword: str, value: Any, change: Callable[[Schema, str], Any]) -> Any:
    """Returns a keyword's value, with each schema that it holds changed."""

    def changed(child: Any, steps: str) -> Any:
        return change(child, steps) if isinstance(child, dict) else child

    if keyword in NAMED_SCHEMAS and isinstance(value, dict):
        return {name: changed(child, f"{keyword}/{name}") for name, child in value.items()}
    if keyword in PLAIN_SCHEMAS and isinstance(value, list):
        return [changed(child, f"{keyword}/{index}") for index, child in enumerate(value)]
    return changed(value, keyword) if keyword in PLAIN_SCHEMAS else value


def _without_annotations(node: Schema, _: str) -> Schema:
    """Drops what constrains nothing, which includes two keywords at their defaults that llguidance would refuse."""
    idle = {"uniqueItems": (False,), "propertyNames": (True, {}, {"type": "string"})}
    return {key: value for key, value in node.items() if key not in ANNOTATIONS and value not in idle.get(key, ())}


def _with_any_of(node: Schema, _: str) -> Schema:
    return {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}


def _double_inside(bound: int, inward: int) -> float:
    bound = max(-LARGEST_INTEGER, min(bound, LARGEST_INTEGER))
    near = float(bound)
    return near if (int(near) - bound) * inward >= 0 else math.nextafter(near, inward * math.inf)


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and not (abs(value) <= LARGEST_INTEGER and float(value) == value)
