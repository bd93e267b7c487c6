"""Writes the rules of one tool's arguments, in the syntax of a model's calls."""

import json
import re
from typing import Any, NamedTuple

from soar.runtime.sampling.lark import NOTHING, Rules, Terminal, json_term, objection_to, quoted
from soar.runtime.sampling.raw_strings import STRING_KEYWORDS, raw_strings
from soar.runtime.sampling.reply_constraint import KEY, VALUE, CallSyntax, ToolConstraint
from soar.runtime.sampling.schema_branches import branches, property_of
from soar.runtime.sampling.schemas import EnforcedSchema, Schema

# What a key may be where it has no quotes, by the character that ends it. Any other ends a tag.
KEYS = {"=": r"[\w.-]+", ":": r"""[^\s<>{}\[\]"',:]+( +[^\s<>{}\[\]"',:]+)*"""}
TAGGED_KEY = r"[^<>\n]+"
PARAMETER_BITS = 64  # a parametric rule has one for each property that it has seen
NO_TEXT = r"/[^\s\S]/"
CONSTANTS = {"null": [None], "boolean": [True, False]}


class Member(NamedTuple):
    """A property of an object, with its key and its value."""

    term: str
    is_required: bool


def arguments_term(rules: Rules, syntax: CallSyntax, tool: ToolConstraint) -> str:
    schema = EnforcedSchema(tool.schema | {"type": "object"}, tool.is_strict, f"the tool {tool.name!r}")
    if syntax.argument or syntax.string_delimiter:
        return _Arguments(rules, syntax, schema).term()
    return rules.rule(json_term(schema.root))


class _Arguments:
    """The arguments in a syntax that is not JSON. A method returns None where no value is valid."""

    def __init__(self, rules: Rules, syntax: CallSyntax, schema: EnforcedSchema) -> None:
        self._rules, self._syntax, self._schema = rules, syntax, schema
        argument = syntax.argument or f"{KEY}:{VALUE}"
        self._before_key, self._after_key, self._after_value = re.split(f"{KEY}|{VALUE}", argument)
        self._separator = rules.sequence(syntax.argument_separator if syntax.argument else ",")
        self._key_pattern = KEYS.get(self._after_key, TAGGED_KEY)
        self._values: dict[str, str | None] = {}  # by their schemas

    def term(self) -> str:
        write = self._members if self._syntax.argument else self._delimited
        objects = (write(branch, "#") for branch in branches(self._schema, self._schema.root, "#"))
        if term := self._any_of(list(objects)):
            return term
        self._schema.pass_over("required", "#", "no arguments satisfy it")
        return write({"type": "object"}, "#") or NOTHING

    def _any_of(self, terms: list[str | None]) -> str | None:
        return self._rules.rule(*filter(None, terms)) if any(terms) else None

    def _members(self, branch: Schema, path: str) -> str | None:
        """Returns a term for the properties of an object."""
        for keyword in sorted(branch.keys() & {"patternProperties", "minProperties", "maxProperties", "enum"}):
            self._schema.pass_over(keyword, path, "it is not supported in this model's calls")
        required = branch.get("required", [])
        names = list(dict.fromkeys([*branch.get("properties", {}), *required]))
        members = []
        for name in sorted(names) if self._syntax.string_delimiter else names:
            if not re.fullmatch(self._key_pattern, name):
                self._schema.pass_over("properties", path, f"this model's calls cannot carry the key {name!r}")
            elif term := self._member(quoted(name), property_of(branch, name), f"{path}/properties/{name}"):
                members.append(Member(term, name in required))
            elif name in required:
                return None
        other_key = f"/{self._key_pattern}/" + (f" & ~({' | '.join(map(quoted, names))})" if names else "")
        other_value = "patternProperties" in branch or branch.get("additionalProperties", True)
        other = self._member(other_key, other_value, f"{path}/additionalProperties")
        write = self._in_any_order if 0 < len(members) <= PARAMETER_BITS else self._in_order
        return write(members, other)

    def _in_any_order(self, members: list[Member], other: str | None) -> str:
        members = sorted(members, key=lambda member: not member.is_required)
        required = sum(member.is_required for member in members)
        first, rest = self._rules.new_name(), self._rules.new_name()
        unseen = [f"{each.term} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(members)]
        self._rules.define(f"{first}::_", [*unseen, f"{other} {rest}::_"] if other else unseen)
        end = NOTHING + (f" %if is_ones([0:{required}])" if required else "")
        more = f"{self._separator} {first}::_" + ("" if other else f" %if not(is_ones([0:{len(members)}]))")
        self._rules.define(f"{rest}::_", [end, more])
        return self._rules.rule(f"{first}::0", *([] if required else [NOTHING]))

    def _in_order(self, members: list[Member], other: str | None) -> str:
        """Builds from the end. `first` is what is left if no member has been written, and `rest` if one has."""
        rule = self._rules.rule
        rest = rule(f"({self._separator} {other})*") if other else NOTHING
        first = rule(f"({other} {rest})?") if other else NOTHING
        for term, is_required in reversed(members):
            first = rule(f"{term} {rest}", *([] if is_required else [first]))
            rest = rule(f"{self._separator} {term} {rest}", *([] if is_required else [rest]))
        return first

    def _member(self, key: str, node: Schema | bool, path: str) -> str | None:
        value = self._value(node, path)
        return value and f"{self._rules.sequence(self._before_key, Terminal(key), self._after_key)} {value}"

    def _value(self, node: Schema | bool, path: str) -> str | None:
        """Returns a term for a value and the text that ends it. It is named first, since it may hold itself."""
        text = json.dumps(node)
        if text not in self._values:
            name = self._values[text] = self._rules.new_name()
            write = self._delimited if self._syntax.string_delimiter else self._plain
            possible = (branch for branch in branches(self._schema, node, path) if not _contradicts_itself(branch))
            terms = [term for branch in possible if (term := write(branch, path))]
            self._rules.define(name, terms or [NO_TEXT])
            self._values[text] = name if terms else None
        return self._values[text]

    def _plain(self, branch: Schema, path: str) -> str | None:
        """Returns a term for a value that is JSON, or a raw string."""
        ending = self._after_value
        if branch["type"] == "string" and self._syntax.has_raw_strings:
            return self._raw_string(branch, path, "", ending)
        if branch["type"] in CONSTANTS:  # one lexeme with its ending, or a raw string beside it would outlast it
            return self._rules.sequence(_constants(branch), ending)
        term = self._json(branch, path)
        return term and f"{term} {self._rules.sequence(ending)}"

    def _raw_string(self, branch: Schema, path: str, opening: str, ending: str) -> str:
        texts = raw_strings(self._schema, branch, path, ending.strip())
        return self._rules.rule(*(self._rules.sequence(opening, text, ending) for text in texts))

    def _json(self, branch: Schema, path: str) -> str | None:
        term = json_term(self._schema.standalone(branch, path))
        return None if objection_to(term) else self._rules.rule(term)

    def _delimited(self, branch: Schema, path: str) -> str | None:
        """Returns a term for a value in the dialect that has bare keys, and strings between delimiters."""
        kind, delimiter = branch["type"], self._syntax.string_delimiter
        if kind == "string":
            return self._raw_string(branch, path, delimiter, delimiter)
        if kind not in ("array", "object"):
            return self._json(branch, path)
        if "enum" in branch:
            return self._any_of([self._delimited(_schema_of(value), path) for value in branch["enum"]])
        inner = self._members(branch, path) if kind == "object" else self._items(branch, path)
        opening, closing = "{}" if kind == "object" else "[]"
        return inner and f'"{opening}" {inner} "{closing}"'

    def _items(self, branch: Schema, path: str) -> str | None:
        prefix, later = branch.get("prefixItems", []), branch.get("items", True)
        if isinstance(later, list):  # as drafts before 2020 write a tuple
            prefix, later = later, branch.get("additionalItems", True)
        least, most = int(branch.get("minItems", 0)), branch.get("maxItems")
        nodes = (prefix or [later])[: None if most is None else int(most)]
        rest: str | None = NOTHING if least <= len(nodes) else None
        if (most is None or most > len(nodes)) and (item := self._value(later, f"{path}/items")):
            counts = f"{max(least - len(nodes), 0)},{'' if most is None else int(most) - len(nodes)}"
            rest = f'("," {item}){{{counts}}}'
        for index, node in reversed(list(enumerate(nodes))):
            item = self._value(node, f"{path}/prefixItems/{index}" if prefix else f"{path}/items")
            longer = item and rest and f"{quoted(',') if index else ''} {item} {rest}"
            rest = self._any_of([longer, NOTHING if index >= least else None])
        return rest


def _contradicts_itself(branch: Schema) -> bool:
    """Returns whether the keywords of a string exclude each other, which would lead a reply to a dead end."""
    keywords = {key: branch[key] for key in sorted(branch.keys() & STRING_KEYWORDS)}
    is_compound = branch["type"] == "string" and len(keywords) > 1
    return is_compound and bool(objection_to(json_term({"type": "string"} | keywords)))


def _constants(branch: Schema) -> Terminal:
    return Terminal(" | ".join(quoted(json.dumps(each)) for each in branch.get("enum", CONSTANTS[branch["type"]])))


def _schema_of(value: list[Any] | dict[str, Any]) -> Schema:
    """Returns a schema that only one array or object satisfies."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {name: {"const": each} for name, each in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
