"""Constraints on a reply, through llguidance. Each sequence has a matcher, which says what may come next."""

import json
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens

from soar.runtime.errors import SoarError
from soar.runtime.grammar_trials import MEMORY_BYTES, TrialProcess
from soar.runtime.lark import to_json, unusable
from soar.runtime.matchers import MatcherCompiler, Vocabulary
from soar.runtime.messages import Place
from soar.runtime.sequence import Sequence
from soar.runtime.structured_outputs import StructuredOutputsParams
from soar.runtime.tokenizer import Tokenizer

QUICK_SECONDS, COMPILE_SECONDS = 0.25, 4.0  # of processor time, for a constraint's first trial and for its second
REMEMBERED_TRIALS = 256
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
        vocabulary = _vocabulary(tokenizer, vocab_size, sorted(eos_token_ids))
        self._trials = [TrialProcess(vocabulary, seconds) for seconds in (QUICK_SECONDS, COMPILE_SECONDS)]
        self._quick_trial, self._slow_trial = (lru_cache(REMEMBERED_TRIALS)(each.grammar) for each in self._trials)
        self._trials[0].start()  # it indexes the vocabulary while this process does
        self._compiler, self._executor = MatcherCompiler(vocabulary), LLExecutor()
        self._own = threading.local()  # its `last_slow` is a constraint and its parser
        self._masks_were_slow = False

    def close(self) -> None:
        for each in self._trials:
            each.close()

    def is_quick(self, constraint: StructuredOutputsParams) -> bool:
        """Whether it compiles as usual ones do. Finding that out never waits for one that does not."""
        return self._quick_trial(to_json(constraint)) is not None

    def matchers(self, constraint: StructuredOutputsParams, count: int) -> list[Matcher]:
        """A parser's copies share one lexer, with its lock and its limit on states.

        So each prompt gets its own, unless the same object is given again and was slow to compile.
        """
        known = getattr(self._own, "last_slow", None)
        if known is None or known[0] is not constraint:
            grammar, began = self._tried_grammar(constraint), time.perf_counter()
            known = constraint, self._compiler.compile(grammar)
            if time.perf_counter() - began > SLOW_SECONDS:
                self._own.last_slow = known
        return [Matcher(known[1].deep_copy()) for _ in range(count)]

    def _tried_grammar(self, constraint: StructuredOutputsParams) -> str:
        text = to_json(constraint)
        if grammar := self._quick_trial(text) or self._slow_trial(text):
            return grammar
        raise unusable(f"compiling it takes over {COMPILE_SECONDS:g} seconds or {MEMORY_BYTES >> 30} GiB")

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


def _vocabulary(tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]) -> Vocabulary:
    if not eos_token_ids:
        raise unusable("this model names no token that ends a reply")
    text = tokenizer.backend.to_str()
    if tokenizer.vocab_size > vocab_size:  # tokens were added that the model cannot draw
        whole = json.loads(text)
        text = json.dumps(whole | {"added_tokens": [each for each in whole["added_tokens"] if each["id"] < vocab_size]})
    return Vocabulary(text, vocab_size, eos_token_ids)
