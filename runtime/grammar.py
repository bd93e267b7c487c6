"""Constraints on a reply, through llguidance. Each sequence has a matcher, which says what may come next."""

import json
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens

from soar.runtime.errors import SoarError
from soar.runtime.lark import to_lark, unusable
from soar.runtime.messages import Place
from soar.runtime.sequence import Sequence
from soar.runtime.structured_outputs import StructuredOutputsParams
from soar.runtime.tokenizer import Tokenizer

# Sets of tokens that are allowed at one stroke. The short ones halve the time of a mask in a string with a maxLength.
SLICES = [r"[\x20\x0A\x0D\x09]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (2, 4, 6, 8, 10, 14, 30, ""))]
ROW_ITEMS = 10_000  # an object takes four for each optional property
STACK_BYTES = 512 << 20  # llguidance recurses along a chain of references, and an overflow would end the process
SLOW_SECONDS = 0.025  # for a mask, or to compile
OVERTIME_SECONDS = 1.0  # by which a sequence's slow masks may hold up all the others


@dataclass(eq=False)
class Matcher:
    parser: LLMatcher
    overtime: float = 0.0

    def take(self, token: int) -> SoarError | None:
        """Moves past a drawn token, or says why the reply cannot go on. A failed parser still accepts an end token."""
        if not self.parser.consume_token(token) or self.parser.is_error():
            reason = self.parser.get_error().partition("\n")[0]
            return unusable(f"it is too complex, or has come to a dead end ({reason})")
        return unusable("its masks take too long to compute") if self.overtime > OVERTIME_SECONDS else None


class _Job(NamedTuple):
    matcher: Matcher
    row: int  # of its first mask
    draft: list[int]


class Grammars:
    """Any thread may ask for matchers. Only the engine's fills masks."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Iterable[int]) -> None:
        self._vocabulary = _index_vocabulary(tokenizer, vocab_size, sorted(eos_token_ids))
        self._executor, self._setting_stack = LLExecutor(), threading.Lock()
        self._last_slow: tuple[StructuredOutputsParams, LLMatcher] | None = None
        self._masks_were_slow = False

    def matchers(self, constraint: StructuredOutputsParams, count: int) -> list[Matcher]:
        """A parser's copies share one lexer, with its lock and its limit on states.

        So each prompt gets its own, unless the same object is given again and was slow to compile.
        """
        if (known := self._last_slow) is None or known[0] is not constraint:
            began = time.perf_counter()
            known = constraint, self._compile_on_large_stack(to_lark(constraint))
            self._last_slow = known if time.perf_counter() - began > SLOW_SECONDS else self._last_slow
        return [Matcher(known[1].deep_copy()) for _ in range(count)]

    def _compile_on_large_stack(self, grammar: str) -> LLMatcher:
        with ThreadPoolExecutor(1, "soar-compile") as thread:
            with self._setting_stack:
                usual = threading.stack_size(STACK_BYTES)
                try:
                    compiling = thread.submit(self._compile, grammar)
                finally:
                    threading.stack_size(usual)
            return compiling.result()

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(max_items_in_row=ROW_ITEMS, verbose_errors=False)
        parser = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        if parser.is_error():
            raise unusable(parser.get_error())
        allowed = np.unpackbits(np.frombuffer(parser.compute_bitmask(), np.uint8), bitorder="little")
        if parser.is_error():
            raise unusable("no text satisfies it, or it is too complex")
        trial = parser.deep_copy()  # drafts need a parser that can go back
        if trial.consume_token(int(allowed.argmax())) and not trial.rollback(1):
            raise unusable(trial.get_error().partition("\n")[0])
        return parser

    def fill_masks(self, masks: np.ndarray, draws: list[Place], drafts: Mapping[Sequence, list[int]]) -> None:
        """A mask for each draw. A sequence's are together: its next token's, then one after each of its draft."""
        groups = groupby(range(len(draws)), lambda row: draws[row][0])
        jobs = [_Job(each.matcher, next(rows), drafts.get(each, [])) for each, rows in groups if each.matcher]
        if self._masks_were_slow:
            self._masks_were_slow = max(self._fill_and_charge(masks, job) for job in jobs) > 0
        else:
            began = time.perf_counter()
            self._fill(masks, jobs)
            self._masks_were_slow = time.perf_counter() - began > SLOW_SECONDS

    def _fill_and_charge(self, masks: np.ndarray, job: _Job) -> float:
        """A job alone runs on this thread, whose own clock does not count a busy machine against it."""
        began = time.thread_time()
        self._fill(masks, [job])
        overtime = max(time.thread_time() - began - SLOW_SECONDS * (1 + len(job.draft)), 0)
        job.matcher.overtime += overtime
        return overtime

    def _fill(self, masks: np.ndarray, jobs: list[_Job]) -> None:
        """The rows after a forbidden token of a draft stay as they were. Their draws are never kept."""
        if plain := [(matcher.parser, row) for matcher, row, draft in jobs if not draft]:
            fill_next_token_bitmask_par(self._executor, plain, masks)
        if drafted := [(matcher.parser, row, draft) for matcher, row, draft in jobs if draft]:
            fill_next_token_bitmask_par_with_draft_tokens(self._executor, drafted, masks)


def _index_vocabulary(tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]) -> LLTokenizer:
    if not eos_token_ids:
        raise unusable("this model names no token that ends a reply")
    text = tokenizer.backend.to_str()
    if tokenizer.vocab_size > vocab_size:  # tokens were added that the model cannot draw
        whole = json.loads(text)
        text = json.dumps(whole | {"added_tokens": [each for each in whole["added_tokens"] if each["id"] < vocab_size]})
    try:
        return LLTokenizer(text, n_vocab=vocab_size, eos_token=eos_token_ids, slices=SLICES)
    except ValueError as error:
        raise unusable(f"llguidance cannot read this model's tokenizer ({error})") from None
