"""Splits a reply's text into content and tool calls, as it grows.

What may be a call is held until it is whole, since a stream cannot take back half of one that turns out malformed. No
text is read twice, and the result does not depend on how the text was cut into pieces.
"""

import json
import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import NamedTuple

from soar.runtime.text.chat_messages import read_arguments

NOT_JSON = re.compile(r"[^\s\d\[\]:,.+\-Eaeflnrstu]")  # outside strings; the letters are of true, false, null and 1e9
THINK, END_THINK = "<think>", "</think>"  # around the reasoning that opens a reply, where a model may rehearse a call


@dataclass(frozen=True)
class ToolCallStyle:
    """How a family of models writes a call: a JSON object between two markers."""

    opening: str
    closing: str
    needs_markers: bool
    sign: str  # a pattern for what its chat templates write when they show a call
    written: str  # a call, as a format of its name and its arguments in JSON


STYLES = {  # by vLLM's names
    "hermes": ToolCallStyle(
        "<tool_call>",
        "</tool_call>",
        True,
        r'<tool_call>\s*\{\s*"(name|arguments)"',
        '<tool_call>\n{{"name": {}, "arguments": {}}}\n</tool_call>',
    ),
    "llama3_json": ToolCallStyle(
        "<|python_tag|>",
        ";",
        False,
        r'\{"name": "\w+", "parameters": \{"(?!type|properties)',
        '{{"name": {}, "parameters": {}}}',
    ),
}


class ToolCall(NamedTuple):
    """A call that the model has made."""

    name: str
    arguments: str  # a JSON object


class ToolParser:
    """Finds the calls in one reply. It is a state machine, and each state is a method that takes a lexeme."""

    def __init__(self, style: ToolCallStyle, names: Container[str]) -> None:
        self._style, self._names = style, names
        self._lexer, self._content = _Lexer(style.opening, style.closing, THINK, END_THINK), _Content()
        self._state: Callable[[str], None] = self._in_text
        self._held: list[str] = []  # since the start of what may be a call
        self._object_start = self._depth = 0  # in `_held`; of braces
        self._unclosed: ToolCall | None = None
        self._calls: list[ToolCall] = []

    @property
    def markers(self) -> tuple[str, ...]:
        """The tokens that must show in the text, though a model may have them as special tokens."""
        return THINK, END_THINK, *((self._style.opening, self._style.closing) if self._style.needs_markers else ())

    def resume(self, opening: str, prefill: str) -> None:
        """Takes up the state in which a prompt ends, as `RenderedChat` gives it. None of that text is content."""
        templated = opening.rstrip().removesuffix(prefill.strip())
        if templated.rfind(THINK) > templated.rfind(END_THINK):
            self._in_thought(THINK)
        self.feed(prefill, is_last=False)
        self._content.forget(unsettled=sum(map(len, self._held)) + len(self._lexer.tail))

    def feed(self, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        """Returns the content and the calls that this text settles."""
        for lexeme in self._lexer.split(text, is_last):
            self._state(lexeme)
        if is_last:
            self._finish()
        calls, self._calls = self._calls, []
        return self._content.take(is_last), calls

    def _in_text(self, lexeme: str) -> None:
        self._state = self._in_text
        if lexeme == self._style.opening:
            self._hold(lexeme, self._before_object)
        elif lexeme == "{" and not self._style.needs_markers and not self._content.has_begun:
            self._before_object(lexeme)  # after other text, it would only be an example
        elif lexeme == THINK and not self._content.has_begun:
            self._in_thought(lexeme)
        else:
            self._content.add(lexeme)

    def _in_thought(self, lexeme: str) -> None:
        self._content.add(lexeme)
        self._state = self._in_text if lexeme == END_THINK else self._in_thought

    def _before_object(self, lexeme: str) -> None:
        if lexeme == "{":
            self._object_start, self._depth = len(self._held), 1
            self._hold(lexeme, self._in_object)
        elif lexeme.isspace():
            self._held.append(lexeme)
        else:
            self._give_up(lexeme)

    def _in_object(self, lexeme: str) -> None:
        if lexeme == '"':
            self._hold(lexeme, self._in_string)
        elif lexeme in ("{", "}"):
            self._held.append(lexeme)
            self._depth += 1 if lexeme == "{" else -1
            if not self._depth:
                self._end_object()
        elif NOT_JSON.search(lexeme):
            self._give_up(lexeme)
        else:
            self._held.append(lexeme)

    def _in_string(self, lexeme: str) -> None:
        self._hold(lexeme, self._in_object if lexeme == '"' else self._in_escape if lexeme == "\\" else self._in_string)

    def _in_escape(self, lexeme: str) -> None:
        self._hold(lexeme, self._in_string)

    def _before_closing(self, lexeme: str) -> None:
        if lexeme == self._style.closing and self._unclosed:
            self._accept(self._unclosed, self._in_text)
        elif lexeme.isspace():
            self._held.append(lexeme)
        else:
            self._give_up(lexeme)

    def _before_optional_closing(self, lexeme: str) -> None:
        if lexeme == self._style.closing:
            self._state = self._in_text
        elif lexeme.isspace():
            self._content.add(lexeme)
        else:
            self._in_text(lexeme)

    def _end_object(self) -> None:
        call = _read_call("".join(self._held[self._object_start :]), self._names)
        if call is None:
            self._give_up()
        elif self._style.needs_markers:
            self._unclosed, self._state = call, self._before_closing
        else:
            self._accept(call, self._before_optional_closing)

    def _finish(self) -> None:
        if self._unclosed:  # its closing marker may have been the request's stop string
            self._accept(self._unclosed, self._in_text)
        else:
            self._give_up()

    def _hold(self, lexeme: str, state: Callable[[str], None]) -> None:
        self._held.append(lexeme)
        self._state = state

    def _accept(self, call: ToolCall, state: Callable[[str], None]) -> None:
        self._calls.append(call)
        self._content.skip_call()
        self._held, self._unclosed, self._state = [], None, state

    def _give_up(self, lexeme: str = "") -> None:
        """Releases what is held as content. The lexeme that shows it to be no call may open the next one."""
        self._content.add("".join(self._held))
        self._held, self._unclosed = [], None
        self._in_text(lexeme)


class _Lexer:
    """Cuts text into markers, braces, quotes, backslashes, and runs of anything else."""

    def __init__(self, *markers: str) -> None:
        self._separator = re.compile("(" + "|".join([*map(re.escape, markers), r'[{}"\\]']) + ")")
        self._beginnings = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._longest = max(map(len, markers))
        self.tail = ""  # the end of the text, while it could still grow into a marker

    def split(self, text: str, is_last: bool) -> list[str]:
        text = self.tail + text
        starts = () if is_last else range(max(len(text) - self._longest, 0), len(text))
        end = next((start for start in starts if text[start:] in self._beginnings), len(text))
        self.tail = text[end:]
        return [lexeme for lexeme in self._separator.split(text[:end]) if lexeme]


class _Content:
    """The text around the calls, less the white space that they would leave at its two ends."""

    def __init__(self) -> None:
        self._settled: list[str] = []
        self._spaces: list[str] = []  # that end the text so far
        self.has_begun = self._follows_call = False
        self._prompted = 0  # characters yet to be added that are the prompt's

    def forget(self, unsettled: int) -> None:
        """Drops the text so far as the prompt's, with `unsettled` characters that may yet be added."""
        self._spaces, self._prompted, self._follows_call = [], unsettled, False

    def add(self, text: str) -> None:
        text, self._prompted = text[self._prompted :], max(self._prompted - len(text), 0)
        if words := text.rstrip():
            is_first_after_call = self._follows_call and not self.has_begun
            self._settled += [words.lstrip()] if is_first_after_call else [*self._spaces, words]
            self._spaces, self.has_begun, self._follows_call = [], True, False
        self._spaces.append(text[len(words) :])

    def skip_call(self) -> None:
        self._follows_call, self._prompted = True, 0

    def take(self, is_last: bool) -> str:
        if is_last and not self._follows_call:
            self._settled += self._spaces
        settled, self._settled = self._settled, []
        return "".join(settled)


def _read_call(text: str, names: Container[str]) -> ToolCall | None:
    """Returns the call in a JSON object, if any. Models mix up the words for arguments, and leave line breaks raw."""
    try:
        fields = json.loads(text, strict=False)
        name = fields.pop("name")
        given = fields.get("arguments", fields.get("parameters"))
        arguments = json.dumps(read_arguments(given), ensure_ascii=False, allow_nan=False)
        arguments.encode()  # a lone surrogate could not come back in the next request
    except (KeyError, ValueError, RecursionError):
        return None
    has_stray_arguments = given is None and fields.keys() - {"type", "arguments", "parameters"}
    if has_stray_arguments or "description" in fields:  # the second is a tool's definition, repeated
        return None
    return ToolCall(name, arguments) if isinstance(name, str) and name in names else None
