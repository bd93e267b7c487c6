"""Loads a `response_template`: transformers' statement, as data, of where each field of a reply opens and closes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import regex

from soar.runtime.errors import SoarError
from soar.runtime.reading.literals import PYTHON, Dialect, json_dialect
from soar.runtime.reading.scanner import Pattern
from soar.runtime.reading.values import parse_value

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
CALL_CONTENTS = ("json", "xml-inline", "kv-lines", "python-call-list")
SEPARATORS = ("line_sep", "kv_sep")
LAZY_VALUE = regex.compile(r"\(\?P<value>(?:\.|\[\\s\\S\])\*\?\)")


class Region(NamedTuple):
    """A field's delimiters. With no opener it is all the text outside the other fields."""

    open: Pattern | None = None
    close: Pattern | None = None
    repeats: bool = False
    join: str = "\n\n"  # between the texts of two

    @property
    def closers(self) -> list[Pattern]:
        return [self.close] if self.close else []


class Tags(NamedTuple):
    """The pattern of one argument, and its two halves if the value between them can be streamed."""

    whole: Pattern
    before_value: Pattern | None = None
    after_value: Pattern | None = None


class CallField(NamedTuple):
    """The field `tool_calls`: its delimiters, its kind of content, and where its `transform` finds a call's parts."""

    region: Region
    content: str  # one of CALL_CONTENTS
    options: Mapping[str, Any]  # its `content_args`
    name_group: str | None  # of the opener; with none, the name is in the content
    name_key: str
    arguments_key: str | None  # with none, the whole content is the arguments
    tags: Tags | None
    dialect: Dialect
    allows_stray_text: bool = False  # between tags, where a pattern may leave out part of its format


class ResponseTemplate(NamedTuple):
    """The fields of a reply that an API can carry."""

    content: Region
    reasoning: Region | None = None
    calls: CallField | None = None
    start_anchor: Pattern | None = None  # where the reply starts in its prompt

    def spells(self, token: str) -> bool:
        """Returns whether a token is part of a delimiter, so that a reader must see it."""
        regions = self.content, self.reasoning, self.calls and self.calls.region
        patterns = [each for region in regions if region for each in (region.open, region.close)]
        texts = [each.source for each in patterns if each] + [str(self.calls.options if self.calls else "")]
        return any(token in text.replace("\\", "") for text in texts)


def load_template(spec: Mapping[str, Any]) -> ResponseTemplate:
    """Returns a template from its JSON form, or says why replies cannot be served by it."""
    try:
        return _load(spec)
    except (AttributeError, LookupError, TypeError, regex.error) as error:
        raise SoarError(f"it is malformed ({type(error).__name__}: {error})") from None


def _load(spec: Mapping[str, Any]) -> ResponseTemplate:
    fields = spec["fields"]
    if spec.get("version", 1) != 1:
        raise SoarError(f"it has version {spec['version']}, and SOAR reads version 1")
    if others := fields.keys() - {*REASONING_FIELDS, "content", "tool_calls"}:
        raise SoarError(f"no API has a place for its field {min(others)}")
    for name, field in fields.items():
        if name != "tool_calls" and (field.get("content", "text") != "text" or field.get("transform")):
            raise SoarError(f"its field {name} is not plain text")
        if name != "content" and not _region(field).open:
            raise SoarError(f"its field {name} has no opener")
    return ResponseTemplate(
        _region(fields.get("content", {})),
        next((_region(fields[name]) for name in REASONING_FIELDS if name in fields), None),
        _call_field(fields["tool_calls"]) if "tool_calls" in fields else None,
        _delimiter(spec, "start_anchor"),
    )


def _region(field: Mapping[str, Any]) -> Region:
    join = str(field.get("join", Region().join))
    return Region(_delimiter(field, "open"), _delimiter(field, "close"), bool(field.get("repeats")), join)


def _delimiter(field: Mapping[str, Any], key: str) -> Pattern | None:
    """Returns a delimiter, which is given as a text, as a list of texts, or as a pattern."""
    if texts := field.get(key):
        longest_first = sorted([texts] if isinstance(texts, str) else texts, key=len, reverse=True)
        return Pattern("|".join(map(regex.escape, longest_first)))
    source = field.get(f"{key}_pattern")
    return Pattern(source) if source else None


def _call_field(field: Mapping[str, Any]) -> CallField:
    region, content, options = _region(field), field.get("content"), field.get("content_args", {})
    if content not in CALL_CONTENTS:
        raise SoarError(f"the content of its tool_calls is none of {', '.join(CALL_CONTENTS)}")
    _check_value_parsers(options)
    call = field.get("transform") or "{content}"
    function = call.get("function", call) if isinstance(call, Mapping) else call
    if isinstance(function, str):
        function = {"name": "{content.name}", "arguments": "{content.arguments}"}
    name, arguments = (function[key].strip("{}") for key in ("name", "arguments"))
    name_group = name if region.open and name in region.open.whole.groupindex else None
    keys = name.removeprefix("content."), None if arguments == "content" else arguments.removeprefix("content.")
    is_wrapped = content in ("json", "python-call-list") and keys[1] and "." not in f"{keys[0]}{keys[1]}"
    if not (keys[1] is None if name_group else is_wrapped):
        raise SoarError("a call's name does not come in its opener, or beside its arguments")
    tags = _tags(options) if content == "xml-inline" else None
    dialect = PYTHON if content == "python-call-list" else json_dialect(options)
    return CallField(region, content, options, name_group, *keys, tags, dialect)


def _check_value_parsers(options: Mapping[str, Any]) -> None:
    """Tries the options that are otherwise first used in the middle of a reply."""
    by_group = options.get("value_parser_by") or {"group": "", "parsers": {}}
    for parser in options.get("value_parser"), *by_group["parsers"].values():
        parse_value("", parser)
    if not all(isinstance(each, str) for each in (by_group["group"], *(options.get(key, "") for key in SEPARATORS))):
        raise TypeError("a group or a separator is not a string")


def _tags(options: Mapping[str, Any]) -> Tags:
    whole = Pattern(options["tag_pattern"])
    if not {"key", "value"} <= whole.whole.groupindex.keys():
        raise SoarError("its tag_pattern lacks the group key or value")
    try:
        before, after = map(Pattern, LAZY_VALUE.split(whole.source))
    except (ValueError, regex.error):  # the value is not lazy, is nested, or its closer repeats its key
        return Tags(whole)
    is_streamed = "key" in before.whole.groupindex and not options.get("merge_duplicates")
    return Tags(whole, before, after) if is_streamed else Tags(whole)
