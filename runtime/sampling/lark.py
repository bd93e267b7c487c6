"""The parts of a grammar in llguidance's dialect of Lark.

Its lexer takes the longest lexeme and never goes back. So where one lexeme may be the start of another, the shorter is
lost. Text that is free must be one lexeme with the text that ends it.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits

from soar.runtime.errors import SoarError

MAX_CHARACTERS = 100_000  # of a grammar, or of a schema without its annotations
REASON_CHARACTERS = 300  # llguidance quotes the whole of a faulty line
ROW_ITEMS = 10_000  # an object takes four for each optional property
REMEMBERED_TERMS = 256  # the tools of one request repeat the same few schemas of values
# With no bound on white space, a model that wants to say something else fills its reply with it.
FLEXIBLE = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,32}"}
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Else fixed text may only be spelled as the tokenizer encodes it, and a tokenizer may change the text as it does.
ANY_SPELLING = '%llguidance {"no_forcing": true}'
ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'


class SpecialTokens(NamedTuple):
    """The tokens that llguidance never takes for text, so that a grammar must name them."""

    ids: dict[str, int]  # by their text
    end_ids: frozenset[int]


class Terminal(NamedTuple):
    """An expression that the lexer can match: of strings and regular expressions, but of no rule or token."""

    expression: str


class Rules:
    """A grammar that is being written. Its methods return terms, which may stand in the body of a later rule."""

    def __init__(self, tokens: SpecialTokens) -> None:
        self._tokens = tokens
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._pieces: dict[str, list[str]] = {}
        self._count = 0

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ANY_SPELLING, ""])

    def new_name(self, stem: str = "rule") -> str:
        self._count += 1
        return f"{stem}_{self._count}"

    def define(self, head: str, alternatives: Iterable[str]) -> None:
        self._lines.append(f"{head}: {' | '.join(alternatives)}")

    def rule(self, *alternatives: str) -> str:
        return self._named("rule", "", " | ".join(alternatives))

    def lazy(self, expression: str) -> str:
        """Returns a lexeme that ends as soon as it matches, and then wins over any that could go on."""
        return self._named("rule", "[lazy]", expression)

    def _named(self, stem: str, options: str, body: str) -> str:
        if (stem, options, body) not in self._names:
            name = self._names[stem, options, body] = self.new_name(stem)
            self.define(name + options, [body])
        return self._names[stem, options, body]

    def sequence(self, *parts: str | Terminal) -> str:
        """Returns terms for the parts in turn: each special token of their fixed text, and one lexeme between two."""
        pieces = [piece for part in parts for piece in (self._split(part) if isinstance(part, str) else [part])]
        terms = []
        for is_token, run in groupby(pieces, self._tokens.ids.__contains__):
            if is_token:
                terms += [f"<[{self._tokens.ids[str(piece)]}]>" for piece in run]
            else:
                expressions = (quoted(piece) if isinstance(piece, str) else f"({piece.expression})" for piece in run)
                terms.append(self._named("TEXT", "", " ".join(expressions)))
        return " ".join(terms) or NOTHING

    def has_token(self, text: str) -> bool:
        return any(piece in self._tokens.ids for piece in self._split(text))

    def tokens_apart_from(self, markers: Iterable[str]) -> str | None:
        """Returns a term for any special token that neither ends the reply nor is part of a marker, if there is one."""
        markers = list(markers)
        ids = sorted(
            token
            for text, token in self._tokens.ids.items()
            if token not in self._tokens.end_ids and not any(text in each or each in text for each in markers)
        )
        runs = [[token for _, token in run] for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0])]
        return f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>" if runs else None

    def _split(self, text: str) -> list[str]:
        if text not in self._pieces:
            found = sorted((token for token in self._tokens.ids if token in text), key=len, reverse=True)
            pieces = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
            self._pieces[text] = [piece for piece in pieces if piece]
        return self._pieces[text]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def text_without(markers: Iterable[str]) -> str:
    """Returns an expression for any text that holds none of the markers."""
    anyone = " | ".join(map(quoted, markers))
    return f"({ANY_TEXT} & ~({ANY_TEXT} ({anyone}) {ANY_TEXT}))" if anyone else ANY_TEXT


def json_term(schema: dict[str, Any], options: dict[str, Any] = ONE_LINE) -> str:
    """Returns what stands in a rule for any text that is valid for a schema."""
    return f"%json {json.dumps({'x-guidance': options} | schema, ensure_ascii=False)}"


def parser_limits() -> LLParserLimits:
    return LLParserLimits(max_items_in_row=ROW_ITEMS, verbose_errors=False)


@lru_cache(REMEMBERED_TERMS)
def objection_to(term: str) -> str:
    """Returns why llguidance cannot compile a term, without the lines that it quotes. It is empty if it can."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: {term}", limits=parser_limits())
    if not is_error:
        return ""
    reason = re.split(r"\n +\d+ \| ", messages[0])[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|(?s:.*)\nerror: ", "", reason)


def unusable(reason: str) -> SoarError:
    return SoarError(f"The reply cannot be held to this constraint: {reason.strip()[:REASON_CHARACTERS].rstrip('.')}.")


def bounded(text: str, most: int = MAX_CHARACTERS) -> str:
    if len(text) > most:
        raise unusable(f"it has {len(text):,} characters, and the limit is {most:,}")
    return text


@contextmanager
def explaining_bad_json() -> Iterator[None]:
    try:
        yield
    except SoarError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise unusable(f"its schema is not JSON ({error})") from None
