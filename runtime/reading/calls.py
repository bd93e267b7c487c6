"""Turns the parts of a tool call, in whatever syntax they were read, into events whose arguments are JSON."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from soar.runtime.reading.events import Arguments, CallEnd, CallStart, Event
from soar.runtime.reading.values import ArgumentTypes, typed


class MalformedCallError(Exception):
    """The text is not, or does not go on as, a call."""


class ToolSchema(NamedTuple):
    """What a reader needs to know of a tool."""

    types: ArgumentTypes
    is_custom: bool = False  # it takes free text, which the model writes as its one argument


UNKNOWN_TOOL = ToolSchema(ArgumentTypes())


class CallWriter:
    """Writes the calls of one reply. A call gets its last brace only if it is valid, so a broken one is never JSON."""

    def __init__(self, emit: Callable[[Event], None], tools: Mapping[str, ToolSchema]) -> None:
        self._emit, self.tools = emit, tools
        self.calls_left = math.inf  # any more are read and dropped
        self.is_open = False
        self._tool = UNKNOWN_TOOL
        self._json: list[str] = []  # of the open call's arguments
        self._keys = 0

    def start(self, name: str) -> None:
        if not name:
            raise MalformedCallError
        self._tool, self._json, self._keys = self.tools.get(name, UNKNOWN_TOOL), [], 0
        self.is_open = True
        self.calls_left -= 1
        self._send(CallStart(name, self._tool.is_custom))
        self._syntax("{")

    def key(self, key: str) -> frozenset[str]:
        """Starts an argument, and returns the types that it may have."""
        self._syntax(f"{', ' if self._keys else ''}{to_json(key)}: ")
        self._keys += 1
        return self._tool.types.at(key)

    def quote(self) -> None:
        """Opens or closes a value that is a string."""
        self._syntax('"')

    def characters(self, text: str) -> None:
        """Writes more of a value that is a string."""
        self._value(to_json(text)[1:-1], text)

    def json(self, text: str) -> None:
        """Writes more of any other value."""
        self._value(text, text)

    def value(self, value: Any) -> None:
        """Writes a whole value."""
        self._value(to_json(value), value if isinstance(value, str) else to_json(value))

    def end(self) -> None:
        try:
            json.dumps(json.loads("".join(self._json) + "}"), allow_nan=False)
        except (ValueError, RecursionError):
            raise MalformedCallError from None
        self._syntax("}")
        self._close(CallEnd())

    def whole(self, name: str, arguments: Mapping[str, Any]) -> None:
        """Writes a call that had to be read to its end first."""
        self.start(name)
        for key, value in arguments.items():
            types = self.key(key)
            self.value(typed(value, types) if isinstance(value, str) and "string" not in types else value)
        self.end()

    def abandon(self, written: str) -> None:
        self._close(CallEnd(broken_text=written))

    def _close(self, event: CallEnd) -> None:
        self._send(event)
        self.is_open = False

    def _syntax(self, text: str) -> None:
        self._json.append(text)
        if not self._tool.is_custom:
            self._send(Arguments(text))

    def _value(self, as_json: str, as_text: str) -> None:
        self._json.append(as_json)
        if not self._tool.is_custom or self._keys == 1:
            self._send(Arguments(as_text if self._tool.is_custom else as_json))

    def _send(self, event: Event) -> None:
        if self.calls_left >= 0:
            self._emit(event)


def to_json(value: Any) -> str:
    """Returns a value's JSON. A lone surrogate is malformed, since it could not come back in the next request."""
    try:
        return json.dumps(value, ensure_ascii=False).encode().decode()
    except (ValueError, RecursionError):
        raise MalformedCallError from None
