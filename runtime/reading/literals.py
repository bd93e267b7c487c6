"""Reads values in JSON, or in one of the dialects that models write, and passes them on as JSON while they grow."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import regex

from soar.runtime.reading.calls import MalformedCallError, to_json
from soar.runtime.reading.scanner import Pattern, Reading, Scanner, Sink

ESCAPE = Pattern(r"\\(?:u[dD][89abAB]\p{AHex}{2}\\u\p{AHex}{4}|u\p{AHex}{4}|.)")
WORD = Pattern(r"\s*([\[\]{},:]|-?\d[\d.eE+-]*|true|false|null|True|False|None)")
BARE_KEY = Pattern(r"\s*([^\s,:\[\]{}][^,:\[\]{}]*?)\s*(?=:)")
PUNCTUATION = frozenset("[]{},:")
AS_JSON = {",": ", ", ":": ": ", "True": "true", "False": "false", "None": "null"}
DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1}


class Quotes(NamedTuple):
    """One way to write a string."""

    open: Pattern
    close: Pattern
    has_escapes: bool = True


class Dialect(NamedTuple):
    """How a model's JSON differs from the standard."""

    quotes: tuple[Quotes, ...]
    has_bare_keys: bool = False


DOUBLE, SINGLE = (Quotes(Pattern(rf"\s*{mark}"), Pattern(mark)) for mark in "\"'")
PYTHON = Dialect((SINGLE, DOUBLE))


def json_dialect(options: Mapping[str, Any]) -> Dialect:
    """Returns the dialect of a template's `content_args`."""
    delimited = (_delimited(*pair) for pair in options.get("string_delims", ()))
    return Dialect((*delimited, DOUBLE), bool(options.get("unquoted_keys")))


def _delimited(opening: str, closing: str) -> Quotes:
    return Quotes(Pattern(rf"\s*{regex.escape(opening)}"), Pattern(regex.escape(closing)), has_escapes=False)


class LiteralReader:
    """Reads strings and values from a scanner. It checks their words, and leaves their structure to `json.loads`."""

    def __init__(self, scanner: Scanner, dialect: Dialect) -> None:
        self._scanner, self._dialect = scanner, dialect

    def open_string(self) -> Reading[Quotes | None]:
        """Reads the quote that opens a string, if one comes next."""
        for quotes in self._dialect.quotes:
            if (yield from self._scanner.take(quotes.open)):
                return quotes
        return None

    def string(self, quotes: Quotes, sink: Sink) -> Reading[None]:
        """Gives the characters of an open string to `sink`. Models leave line breaks in them raw."""
        patterns = [quotes.close, ESCAPE] if quotes.has_escapes else [quotes.close]
        while found := (yield from self._scanner.through(patterns, sink)):
            if found.pattern is quotes.close:
                return
            sink(_unescape(found.match[0]))
        raise MalformedCallError

    def whole_string(self, quotes: Quotes) -> Reading[str]:
        pieces: list[str] = []
        yield from self.string(quotes, pieces.append)
        return "".join(pieces)

    def key(self) -> Reading[str]:
        if quotes := (yield from self.open_string()):
            return (yield from self.whole_string(quotes))
        if self._dialect.has_bare_keys and (bare := (yield from self._scanner.take(BARE_KEY))):
            return bare[1]
        raise MalformedCallError

    def value(self, sink: Sink) -> Reading[None]:
        """Gives the JSON of one value to `sink`."""
        depth, last = 0, ","
        while True:
            if quotes := (yield from self.open_string()):
                sink('"')
                yield from self.string(quotes, lambda text: sink(to_json(text)[1:-1]))
                sink('"')
            elif depth and self._dialect.has_bare_keys and (bare := (yield from self._scanner.take(BARE_KEY))):
                sink(to_json(bare[1]))
            elif (word := (yield from self._scanner.take(WORD))) and (depth or word[1] not in ",:]}"):
                if last not in PUNCTUATION and word[1] not in PUNCTUATION:  # they would run into one
                    raise MalformedCallError
                depth, last = depth + DEPTHS.get(word[1], 0), word[1]
                sink(AS_JSON.get(word[1], word[1]))
            else:
                raise MalformedCallError
            if not depth:
                return

    def whole_value(self) -> Reading[Any]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        try:
            return json.loads("".join(pieces))
        except (ValueError, RecursionError):
            raise MalformedCallError from None


def _unescape(escape: str) -> str:
    """Returns what an escape stands for. An unknown one, as in a regular expression, is kept with its backslash."""
    with suppress(ValueError):
        return json.loads(f'"{escape}"')
    return "'" if escape == r"\'" else escape
