"""Writes the constraints of a schema on a string that has no quotes and no escapes."""

import re

from llguidance import regex_to_lark

from soar.runtime.sampling.lark import ANY_TEXT, Terminal, objection_to, quoted, text_without
from soar.runtime.sampling.schemas import EnforcedSchema, Schema

LENGTHS = frozenset({"minLength", "maxLength"})
STRING_KEYWORDS = LENGTHS | {"enum", "format", "pattern"}

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_URI_PART = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(left)}::{_groups(7 - left)}" for left in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PART}(#{_URI_PART})?",
}


def raw_strings(schema: EnforcedSchema, branch: Schema, path: str, terminator: str) -> list[Terminal]:
    """Returns the lexemes of the strings that satisfy a branch and do not hold their terminator."""
    conditions, shortcuts = [text_without([terminator])], []
    if "enum" in branch:
        conditions.append(" | ".join(map(quoted, branch["enum"])))
    if branch.keys() & LENGTHS:
        least, most = int(branch.get("minLength", 0)), int(branch["maxLength"]) if "maxLength" in branch else ""
        conditions.append(f"/(?s:.{{{least},{most}}})/")
        if most and branch.keys() & STRING_KEYWORDS <= LENGTHS and terminator.startswith("<"):
            # It adds no string. But only in so plain a form does llguidance allow whole slices of tokens at a stroke.
            shortcuts.append(f"/[^<]{{{least},{most}}}/")
    if branch.get("format") in FORMATS:
        conditions.append(_regex(FORMATS[branch["format"]]))
    elif "format" in branch:
        schema.pass_over("format", path, f"{branch['format']} is not known")
    if "pattern" in branch:
        search = " | ".join(map(_search, _alternatives(branch["pattern"])))
        if objection_to(search):
            schema.pass_over("pattern", path, "in this model's calls, ^ and $ cannot stand inside a group")
        else:
            conditions.append(search)
    return [Terminal(each) for each in (" & ".join(f"({each})" for each in conditions), *shortcuts)]


def _alternatives(pattern: str) -> list[list[str]]:
    """Splits a pattern at each bar outside a group, into characters, escapes and classes."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for atom in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    return alternatives


def _search(atoms: list[str]) -> str:
    """Returns an expression for any text in which a pattern is found, since a lexeme always matches as a whole."""
    at_start, at_end = atoms[:1] == ["^"], atoms[-1:] == ["$"]
    inner = _regex(f"(?:{''.join(atoms[at_start : len(atoms) - at_end])})")
    return " ".join([ANY_TEXT] * (not at_start) + [inner] + [ANY_TEXT] * (not at_end))


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"  # in a schema, \d and \w are ASCII
