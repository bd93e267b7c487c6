"""Constraints on a reply, through llguidance. Each sequence has a matcher, which says what may come next."""

import json
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens

from soar.runtime.errors import SoarError
from soar.runtime.messages import Place
from soar.runtime.sequence import Sequence
from soar.runtime.structured_outputs import StructuredOutputsParams
from soar.runtime.tokenizer import Tokenizer

MAX_CHARACTERS = 100_000  # of a constraint; compiling one this long can take a second
REASON_CHARACTERS = 300  # llguidance quotes the whole of a faulty line
# With no bound on white space, a model that wants to say something else fills its reply with it.
FLEXIBLE: Any = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,32}"}
ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Sets of tokens that are allowed at one stroke. The short ones halve the time of a mask in a string with a maxLength.
SLICES = [r"[\x20\x0A\x0D\x09]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (2, 4, 6, 8, 10, 14, 30, ""))]


class Grammars:
    """Any thread may ask for a matcher. Only the engine's fills masks."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Iterable[int]) -> None:
        self._vocabulary = _index_vocabulary(tokenizer, vocab_size, sorted(eos_token_ids))
        self._executor = LLExecutor()

    def matcher(self, constraint: StructuredOutputsParams) -> LLMatcher:
        """Never from a cache: a matcher's copies share one lexer, with its lock and its limit on states."""
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, _grammar(constraint), log_level=0, limits=limits)
        if matcher.is_error():
            raise _unusable(matcher.get_error())
        matcher.compute_bitmask()
        if matcher.is_error():
            raise _unusable("no text satisfies it, or it is too complex")
        return matcher

    def fill_masks(self, masks: np.ndarray, draws: list[Place], drafts: Mapping[Sequence, list[int]]) -> None:
        """A mask for each draw. A sequence's draws are together: its next token's, then one after each of its draft."""
        plain, drafted = [], []
        for sequence, rows in groupby(range(len(draws)), lambda row: draws[row][0]):
            assert sequence.matcher
            if sequence in drafts:
                drafted.append((sequence.matcher, next(rows), drafts[sequence]))
            else:
                plain.append((sequence.matcher, next(rows)))
        if plain:
            fill_next_token_bitmask_par(self._executor, plain, masks)
        if drafted:  # this leaves the rows after a forbidden token as they were, and their draws are never kept
            fill_next_token_bitmask_par_with_draft_tokens(self._executor, drafted, masks)


def _index_vocabulary(tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]) -> LLTokenizer:
    if not eos_token_ids:
        raise SoarError("structured_outputs needs a token that ends a reply, and this model names none.")
    text = tokenizer.backend.to_str()
    if tokenizer.vocab_size > vocab_size:  # tokens were added that the model cannot draw
        whole = json.loads(text)
        text = json.dumps(whole | {"added_tokens": [each for each in whole["added_tokens"] if each["id"] < vocab_size]})
    try:
        return LLTokenizer(text, n_vocab=vocab_size, eos_token=eos_token_ids, slices=SLICES)
    except ValueError as error:
        reason = str(error)[:REASON_CHARACTERS]
        raise SoarError(f"structured_outputs does not work with this model's tokenizer: {reason}.") from None


def _grammar(constraint: StructuredOutputsParams) -> str:
    """In llguidance's own format."""
    try:
        if constraint.regex is not None:
            return grammar_from("regex", _bounded(constraint.regex))
        if constraint.choice is not None:
            return grammar_from("choice", _bounded(constraint.choice))
        if constraint.grammar is not None:
            return grammar_from("grammar", _bounded(constraint.grammar))
        schema = _bounded(constraint.schema)
        return LLMatcher.grammar_from_json_schema(schema, ONE_LINE if constraint.disable_any_whitespace else FLEXIBLE)
    except (TypeError, ValueError, RecursionError) as error:
        raise _unusable(str(error)) from None


def _bounded(given: object) -> str:
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, allow_nan=False)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return text


def _unusable(reason: str) -> SoarError:
    return SoarError(f"The reply cannot be held to this constraint: {reason.strip()[:REASON_CHARACTERS].rstrip('.')}.")
