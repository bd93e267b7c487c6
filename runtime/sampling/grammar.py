"""Constraints on a reply, through llguidance. Each sequence has a matcher, which says what may come next."""

import json
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens

from soar.runtime.errors import SoarError
from soar.runtime.sampling.grammar_trials import MEMORY_BYTES, TrialProcess, Tried, to_json
from soar.runtime.sampling.lark import unusable
from soar.runtime.sampling.matchers import MatcherCompiler, Vocabulary
from soar.runtime.sampling.reply_constraint import Constraint
from soar.runtime.text.tokenizer import Tokenizer

QUICK_SECONDS, COMPILE_SECONDS = 0.25, 4.0  # of processor time, for a constraint's first trial and for its second
JOBS_A_CORE = 2  # masks that are filled together
REMEMBERED_TRIALS = 256
SLOW_SECONDS = 0.025  # for a mask, or to compile
OVERTIME_SECONDS = 1.0  # by which a sequence's slow masks may hold up all the others


@dataclass(eq=False)
class Matcher:
    """How far one sequence has come in its grammar."""

    parser: LLMatcher
    grammar: str
    nbytes: int  # of memory, which it shares with the other choices of its prompt
    overtime: float = 0.0

    def take(self, token: int) -> SoarError | None:
        """Moves past a sampled token, or says why the reply must end. A failed parser still accepts an end token."""
        if self.overtime > OVERTIME_SECONDS:
            return unusable("its masks take too long to compute")
        if not self.parser.consume_token(token) or self.parser.is_error():
            reason = self.parser.get_error().partition("\n")[0]
            return unusable(f"it is too complex, or has come to a dead end ({reason})")
        return None


Drafts = Mapping[Matcher | None, list[int]]


class _MaskJob(NamedTuple):
    """The masks of one sequence in a step."""

    matcher: Matcher
    row: int  # of its first mask
    draft: list[int]


class Grammars:
    """Compiles constraints and fills masks. Any thread may ask for matchers. Only the engine's fills."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Iterable[int]) -> None:
        vocabulary = _vocabulary(tokenizer, vocab_size, sorted(eos_token_ids))
        self._trials = [TrialProcess(vocabulary, seconds) for seconds in (QUICK_SECONDS, COMPILE_SECONDS)]
        self._quick_trial, self._slow_trial = (lru_cache(REMEMBERED_TRIALS)(each.run) for each in self._trials)
        self._trials[0].start()  # it indexes the vocabulary while this process does
        self._compiler, self._executor = MatcherCompiler(vocabulary), LLExecutor()
        self._own = threading.local()  # its `last_slow` is a constraint, its parser and its grammar
        self._masks_were_slow = False
        self._batch = JOBS_A_CORE * len(os.sched_getaffinity(0))

    def close(self) -> None:
        for each in self._trials:
            each.close()

    def is_quick(self, constraint: Constraint) -> bool:
        """Returns whether a constraint compiles as usual ones do. It never waits for one that does not."""
        return self._quick_trial(to_json(constraint)) is not None

    def matchers(self, constraint: Constraint, count: int) -> list[Matcher]:
        """Returns a matcher for each choice of a prompt.

        A parser's copies share one lexer, with its lock and its limit on states.
        So each prompt gets its own, unless the same object is given again and was slow to compile.
        """
        last, parser, grammar = getattr(self._own, "last_slow", (None, None, ""))
        nbytes = 0
        if last is not constraint:
            grammar, nbytes = self._tried(constraint)
            began = time.perf_counter()
            parser = self._compiler.compile(grammar)
            if time.perf_counter() - began > SLOW_SECONDS:
                self._own.last_slow = constraint, parser, grammar
        assert parser is not None
        return [Matcher(parser.deep_copy(), grammar, nbytes) for _ in range(count)]

    def _tried(self, constraint: Constraint) -> Tried:
        text = to_json(constraint)
        if tried := self._quick_trial(text) or self._slow_trial(text):
            return tried
        raise unusable(f"compiling it takes over {COMPILE_SECONDS:g} seconds or {MEMORY_BYTES >> 30} GiB")

    def fill_masks(self, masks: np.ndarray, matchers: list[Matcher | None], drafts: Drafts) -> None:
        """Fills a mask for each matcher. One with a draft is repeated, for a mask after each token of that draft."""
        groups = groupby(range(len(matchers)), matchers.__getitem__)
        jobs = [_MaskJob(matcher, next(rows), drafts.get(matcher, [])) for matcher, rows in groups if matcher]
        if self._masks_were_slow:
            self._masks_were_slow = self._fill_singly(masks, jobs)
            return
        for start in range(0, len(jobs), self._batch):  # so that the choices of one slow request cannot add up
            began = time.perf_counter()
            self._fill(masks, jobs[start : start + self._batch])
            if time.perf_counter() - began > SLOW_SECONDS:
                self._fill_singly(masks, jobs[start + self._batch :])
                self._masks_were_slow = True
                return

    def _fill_singly(self, masks: np.ndarray, jobs: list[_MaskJob]) -> bool:
        """Returns whether any was slow. Once a grammar has had its overtime in this step, its other sequences fail."""
        overtimes: defaultdict[str, float] = defaultdict(float)
        for job in jobs:
            if max(overtimes[job.matcher.grammar], job.matcher.overtime) > OVERTIME_SECONDS:
                job.matcher.overtime = math.inf
                masks[job.row : job.row + 1 + len(job.draft)] = -1  # any token will do, since none is kept
            else:
                overtimes[job.matcher.grammar] += self._fill_and_charge(masks, job)
        return any(overtimes.values())

    def _fill_and_charge(self, masks: np.ndarray, job: _MaskJob) -> float:
        """Returns a job's overtime. Alone it runs on this thread, whose clock does not count a busy machine."""
        began = time.thread_time()
        self._fill(masks, [job])
        overtime = max(time.thread_time() - began - SLOW_SECONDS * (1 + len(job.draft)), 0)
        job.matcher.overtime += overtime
        return overtime

    def _fill(self, masks: np.ndarray, jobs: list[_MaskJob]) -> None:
        """Fills masks in parallel. Those after a forbidden token of a draft stay stale, and are never used."""
        if plain := [(matcher.parser, row) for matcher, row, draft in jobs if not draft]:
            fill_next_token_bitmask_par(self._executor, plain, masks)
        if drafted := [(matcher.parser, row, draft) for matcher, row, draft in jobs if draft]:
            fill_next_token_bitmask_par_with_draft_tokens(self._executor, drafted, masks)


def _vocabulary(tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]) -> Vocabulary:
    if not eos_token_ids:
        raise unusable("this model names no token that ends a reply")
    text = tokenizer.backend.to_str()
    if tokenizer.vocab_size > vocab_size:  # tokens were added that the model cannot sample
        whole = json.loads(text)
        text = json.dumps(whole | {"added_tokens": [each for each in whole["added_tokens"] if each["id"] < vocab_size]})
    return Vocabulary(text, vocab_size, eos_token_ids)
