"""Reads calls whose arguments are bare text, between tags or on lines of their own. The tool's schema types them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from soar.runtime.reading.calls import CallWriter, MalformedCallError
from soar.runtime.reading.scanner import Pattern, Reading, Scanner
from soar.runtime.reading.template import CallField
from soar.runtime.reading.values import is_surely_a_string, parse_value, strips, typed

SPACES = Pattern(r"\s*")
STRAY_TEXT = Pattern(r"(?=\S)")  # between tags, where it may be an argument that is written wrongly
UNSURE_PIECES = 64  # of a value; if so many do not show it to be a string, it is held to its end

Groups = Mapping[str, Any]  # of a tag's pattern


class TaggedCall:
    """Reads one call, through its closer. `is_complete` tells, at the end of the text, if the model chose to end."""

    def __init__(self, field: CallField, scanner: Scanner, writer: CallWriter, is_complete: Callable[[], bool]) -> None:
        self._field, self._scanner, self._writer, self._is_complete = field, scanner, writer, is_complete
        self._closers = field.region.closers

    def read(self, name: str) -> Reading[None]:
        self._writer.start(name)
        tags = self._field.tags
        if tags and tags.before_value and tags.after_value:
            stray = [] if self._field.allows_stray_text else [STRAY_TEXT]
            while found := (yield from self._scanner.through([tags.before_value, *self._closers, *stray])):
                if found.pattern is STRAY_TEXT:
                    raise MalformedCallError
                if found.pattern is not tags.before_value:
                    break
                yield from self._stream_value(found.match.groupdict(), tags.after_value)
        else:
            pieces: list[str] = []
            found = yield from self._scanner.through(self._closers, pieces.append)
            self._write_all("".join(pieces))
        if not (found or self._is_complete()):  # more arguments may have been to come
            raise MalformedCallError
        self._writer.end()

    def _stream_value(self, groups: Groups, closer: Pattern) -> Reading[None]:
        """Reads a value, in which the call's own closer is text, unless the reply ends with it."""
        types = self._writer.key(groups["key"] or "")
        parser = self._parser(groups)
        may_stream = parser is None or (parser.get("name", "text") == "text" or types == {"string"})
        if strips(parser):
            yield from self._scanner.take(SPACES)
            closer = closer.after_spaces
        value = _GrowingValue(self._writer, types if may_stream else None)
        found = yield from self._scanner.before([closer, *(each.at_the_end for each in self._closers)], value.add)
        if found and found.pattern is closer:
            self._scanner.read(len(found.match[0]))
        elif not (found and self._is_complete()):
            raise MalformedCallError
        if value.is_streaming:
            self._writer.quote()
        else:
            self._writer.value(self._typed("".join(value.held), groups, types))

    def _write_all(self, body: str) -> None:
        arguments: dict[str, list[Groups]] = {}
        for groups in self._tags_in(body):
            arguments.setdefault(groups["key"] or "", []).append(groups)
        for key, tags in arguments.items():
            types = self._writer.key(key)
            values = [self._typed(groups["value"] or "", groups, types) for groups in tags]
            self._writer.value(values if values[1:] and self._field.options.get("merge_duplicates") else values[-1])

    def _tags_in(self, body: str) -> Iterator[Groups]:
        options = self._field.options
        if self._field.tags:
            yield from (match.groupdict() for match in self._field.tags.whole.whole.finditer(body, concurrent=False))
            return
        for line in body.split(options.get("line_sep") or "\n"):
            key, separator, value = line.partition(options.get("kv_sep") or ":")
            if separator:
                yield {"key": key.strip(), "value": value.strip() if options.get("strip", True) else value}

    def _parser(self, groups: Groups) -> Mapping[str, Any] | None:
        usual, by_group = self._field.options.get("value_parser"), self._field.options.get("value_parser_by")
        return by_group["parsers"].get(groups.get(by_group["group"]), usual) if by_group else usual

    def _typed(self, text: str, groups: Groups, types: frozenset[str]) -> Any:
        value = parse_value(text, self._parser(groups))
        return typed(value, types) if isinstance(value, str) else value


class _GrowingValue:
    """A value's text. It is held until it proves to be a string, and streamed from then on."""

    def __init__(self, writer: CallWriter, types: frozenset[str] | None) -> None:
        self._writer, self._types = writer, types  # with none, it is held to its end
        self.held: list[str] = []
        self.is_streaming = False

    def add(self, text: str) -> None:
        if not self.is_streaming:
            self.held.append(text)
            if self._types is None or len(self.held) > UNSURE_PIECES:
                return
            if not is_surely_a_string(text := "".join(self.held), self._types):
                return
            self.is_streaming = True
            self._writer.quote()
        self._writer.characters(text)
