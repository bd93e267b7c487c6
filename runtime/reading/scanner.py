"""Matches patterns in a text that arrives in pieces. What it finds does not depend on where the text was cut.

Its methods are generators, which yield while they need more text. So a reader is written as if it had the whole reply.
"""

from collections.abc import Callable, Generator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import regex

MAX_HELD = 1024  # characters that wait on a pattern; then it is decided, so that no text is searched again and again
LOOKBEHIND = 64  # characters that stay in sight once they have been read

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]


class Pattern:
    """A regular expression, in which a dot also matches a line break.

    Each search passes `concurrent=False`. It would else release the GIL, and then wait for it behind the engine.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.whole = regex.compile(source, regex.DOTALL)
        # This never matches. So its partial matches are the places where only more text can decide.
        self.undecided = regex.compile(f"(?>{source})(?!)", regex.DOTALL)

    def first_in(self, text: str, start: int = 0) -> regex.Match[str] | None:
        return self.whole.search(text, start, concurrent=False)

    def last_in(self, text: str) -> regex.Match[str] | None:
        """Returns the last match that is not empty."""
        matches = list(self.whole.finditer(text, concurrent=False))
        return next((match for match in reversed(matches) if match[0]), None)

    @cached_property
    def after_spaces(self) -> "Pattern":
        return Pattern(rf"\s*(?:{self.source})")

    @cached_property
    def after_a_few_spaces(self) -> "Pattern":
        return Pattern(rf"\s{{0,4}}(?:{self.source})")

    @cached_property
    def at_the_end(self) -> "Pattern":
        return Pattern(rf"\n?(?:{self.source})\s*\Z")


class Found(NamedTuple):
    """A pattern, and where it has matched."""

    pattern: Pattern
    match: regex.Match[str]


class Scanner:
    """A position in a growing text."""

    def __init__(self) -> None:
        self._text, self._at = "", 0
        self.position = 0  # the characters that have been read
        self.has_ended = False
        self._tape: list[str] | None = None
        self._awaited: Sequence[Pattern] = ()

    @property
    def held(self) -> int:
        """The number of characters that have come and are not yet read."""
        return len(self._text) - self._at

    def add(self, text: str) -> None:
        forgotten = max(self._at - LOOKBEHIND, 0)
        self._text, self._at = self._text[forgotten:] + text, self._at - forgotten

    def start_anew(self) -> None:
        """Forgets what has been read, so that `^` matches here."""
        self._text, self._at = self._text[self._at :], 0

    def is_plain(self, text: str) -> bool:
        """Returns whether `before`, which is waiting, would give all of a next text to its sink."""
        for pattern in self._awaited:
            match = pattern.whole.search(text, 0, None, False, True)
            if match and match.start() < len(text):
                return False
        return self._at == len(self._text)

    def read(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self.position += len(text)
        if self._tape is not None:
            self._tape.append(text)
        return text

    def record(self) -> None:
        """Starts to keep what is read, and drops what was kept before."""
        self._tape = []

    def stop_recording(self) -> str:
        kept, self._tape = "".join(self._tape or ()), None
        return kept

    def before(self, patterns: Sequence[Pattern], sink: Sink | None = None) -> Reading[Found | None]:
        """Gives text to `sink` up to the first match, which it leaves unread. Returns None at the end of the text."""
        self._awaited = patterns
        while True:
            found, stop = self._search(patterns)
            if (text := self.read(stop - self._at)) and sink:
                sink(text)
            if found or self.has_ended:
                return found
            yield

    def through(self, patterns: Sequence[Pattern], sink: Sink | None = None) -> Reading[Found | None]:
        """Does the same, and reads the match too."""
        if found := (yield from self.before(patterns, sink)):
            self.read(len(found.match[0]))
        return found

    def take(self, pattern: Pattern) -> Reading[regex.Match[str] | None]:
        """Reads a pattern if it comes next."""
        while True:
            match = pattern.whole.match(self._text, self._at, concurrent=False)
            is_open = pattern.undecided.match(self._text, self._at, concurrent=False, partial=True)
            if self._must_decide(self._at) or not (is_open or (match and self._needs_the_end(pattern, match))):
                self.read(len(match[0]) if match else 0)
                return match
            yield

    def _search(self, patterns: Sequence[Pattern]) -> tuple[Found | None, int]:
        """Returns the first match that no more text can change, and the end of the text that is in no match.

        Of two that start together, it is that of the earlier pattern.
        """
        text, at = self._text, self._at
        first, start, undecided = None, len(text) + 1, len(text)
        for pattern in patterns:
            if partial := pattern.undecided.search(text, at, None, False, True):
                undecided = min(undecided, partial.start())
            if (match := pattern.whole.search(text, at, None, False)) and match.start() < start:
                first, start = Found(pattern, match), match.start()
        if first and start < undecided and self._needs_the_end(*first):
            undecided = start
        if start >= undecided and not self._must_decide(undecided):
            return None, undecided
        return first, min(start, len(text))

    def _must_decide(self, start: int) -> bool:
        return self.has_ended or len(self._text) - start > MAX_HELD

    def _needs_the_end(self, pattern: Pattern, match: regex.Match[str]) -> bool:
        """Returns whether a match rests on the text ending where it does so far, as one with `$` may."""
        longer = pattern.whole.match(f"{self._text}\0", match.start(), concurrent=False)
        return longer is None or longer.end() != match.end()
