"""Reads calls whose arguments are literals: as JSON objects, or as a list of Python calls."""

from contextlib import suppress
from typing import Any

from soar.runtime.reading.calls import CallWriter, MalformedCallError
from soar.runtime.reading.literals import PYTHON, SINGLE, LiteralReader
from soar.runtime.reading.scanner import Pattern, Reading, Scanner
from soar.runtime.reading.template import CallField
from soar.runtime.reading.values import read_arguments, typed

OBJECT, OBJECT_END, COLON, COMMA = (Pattern(rf"\s*{mark}") for mark in (r"\{", r",?\s*\}", ":", ","))
LIST, LIST_END = Pattern(r"\s*\["), Pattern(r"\s*,?\s*\]")
SEMICOLON, SPARE_BRACKETS = Pattern(r"\s*;"), Pattern(r"[\]}]*")
NEXT_OBJECT = Pattern(r"\s*[,;]?(?=\s*\{)")
ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up
HARMLESS_KEYS = {"type", "id", "tool_call_id"}

FUNCTION, KEYWORD, FUNCTION_END = (Pattern(rf"\s*,?\s*{each}") for each in (r"([\w.-]+)\(", r"([\w.-]+)\s*=", r"\)"))
# Chat templates leave an argument's own apostrophes unescaped, so only what follows one shows that it closes.
ARGUMENT_QUOTES = SINGLE._replace(close=Pattern(r"'(?=\s*(?:,\s*[\w.-]+\s*=|,?\s*\)\s*(?:\]|,\s*[\w.-]+\()))"))


class LiteralCalls:
    """Reads one region. It restarts the scanner's record after each call, so that it holds only what may be none."""

    def __init__(
        self, field: CallField, scanner: Scanner, writer: CallWriter, is_bare: bool, has_grammar: bool
    ) -> None:
        self._field, self._scanner, self._writer = field, scanner, writer
        self._is_bare = is_bare  # it has no opening marker
        self._needs_grammars_form = is_bare and has_grammar
        self._literals = LiteralReader(scanner, field.dialect)

    def read(self, name: str) -> Reading[None]:
        """Reads the calls and the region's closer. `name` is the one in the opener, where the template has it there."""
        if self._field.dialect is PYTHON:
            yield from self._python_calls()
        elif self._field.name_group:
            yield from self._expect(OBJECT)
            yield from self._open_arguments(name)
        else:
            yield from self._json_calls()
        for closer in self._field.region.closers:
            yield from self._scanner.take(SPARE_BRACKETS)
            yield from self._scanner.take(closer.after_spaces)

    def _python_calls(self) -> Reading[None]:
        """Reads `[f(a=1), g()]`."""
        yield from self._expect(LIST)
        while True:
            self._writer.start((yield from self._expect(FUNCTION))[1])
            while not (yield from self._scanner.take(FUNCTION_END)):
                yield from self._argument((yield from self._expect(KEYWORD))[1])
            self._writer.end()
            self._scanner.record()
            if (yield from self._scanner.take(LIST_END)):
                return

    def _json_calls(self) -> Reading[None]:
        """Reads `{"name": "f", "arguments": {"a": 1}}`, or several in a row or in a list.

        A bare object that has a name and nothing else is a call only to a known tool.
        """
        is_list = not self._is_bare and (yield from self._scanner.take(LIST))
        yield from self._json_call()
        while (yield from self._scanner.take(NEXT_OBJECT)):
            yield from self._json_call()
        yield from self._scanner.take(LIST_END if is_list else SEMICOLON)

    def _json_call(self) -> Reading[None]:
        field, members = self._field, dict[str, Any]()
        yield from self._expect(OBJECT)
        while not (yield from self._scanner.take(OBJECT_END)):
            key = yield from self._member_key(is_first=not members)
            if key == "description":  # the model repeats a tool's definition
                raise MalformedCallError
            name = members.get(field.name_key)
            is_arguments = key in (field.arguments_key, *ARGUMENT_KEYS) and isinstance(name, str)
            if is_arguments and self._may_be_call(members) and (yield from self._scanner.take(OBJECT)):
                yield from self._open_arguments(str(name))
                yield from self._skip_members()
                return
            members[key] = yield from self._literals.whole_value()
        if self._needs_grammars_form:
            raise MalformedCallError
        self._write_members(members)

    def _may_be_call(self, before_arguments: dict[str, Any]) -> bool:
        """Under a grammar, a bare object is an answer unless it starts as the grammar's calls do."""
        if not self._needs_grammars_form:
            return True
        name = self._field.name_key, before_arguments.get(self._field.name_key)
        starts = [name], [("type", "function"), name]
        return list(before_arguments.items()) in starts and name[1] in self._writer.tools

    def _write_members(self, members: dict[str, Any]) -> None:
        """Writes a call whose arguments came before its name, as a string of JSON, or not at all."""
        name = members.pop(self._field.name_key, None)
        key = next((key for key in (self._field.arguments_key, *ARGUMENT_KEYS) if key in members), None)
        try:
            arguments = read_arguments(members[key] if key else None)
        except (ValueError, RecursionError):
            raise MalformedCallError from None
        if not isinstance(name, str):
            raise MalformedCallError
        is_unknown = self._is_bare and name not in self._writer.tools
        if not key and (is_unknown or members.keys() - HARMLESS_KEYS):
            raise MalformedCallError
        self._writer.whole(name, arguments)
        self._scanner.record()

    def _skip_members(self) -> Reading[None]:
        """Reads what follows the arguments, such as an id. The call is whole, even if its last brace is missing."""
        with suppress(MalformedCallError):
            while not (yield from self._scanner.take(OBJECT_END)):
                yield from self._member_key(is_first=False)
                yield from self._literals.whole_value()
        self._scanner.record()

    def _open_arguments(self, name: str) -> Reading[None]:
        self._writer.start(name)
        is_first = True
        while not (yield from self._scanner.take(OBJECT_END)):
            yield from self._argument((yield from self._member_key(is_first)))
            is_first = False
        self._writer.end()
        self._scanner.record()

    def _member_key(self, is_first: bool) -> Reading[str]:
        if not is_first:
            yield from self._expect(COMMA)
        key = yield from self._literals.key()
        yield from self._expect(COLON)
        return key

    def _argument(self, key: str) -> Reading[None]:
        writer, types = self._writer, self._writer.key(key)
        quotes = yield from self._literals.open_string()
        quotes = ARGUMENT_QUOTES if quotes is SINGLE else quotes
        if quotes is None:
            yield from self._literals.value(writer.json)
        elif types and "string" not in types:  # models put numbers in quotes
            writer.value(typed((yield from self._literals.whole_string(quotes)), types))
        else:
            writer.quote()
            yield from self._literals.string(quotes, writer.characters)
            writer.quote()

    def _expect(self, pattern: Pattern) -> Reading[Any]:
        if match := (yield from self._scanner.take(pattern)):
            return match
        raise MalformedCallError
