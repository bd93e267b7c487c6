"""Decides which tokens each step computes.

A new request joins the very next step that has room, and does not wait for the running ones to finish. Those keep
their one token a step, and prompts fill the rest of the budget in chunks. When pages run out, the newest sequence
gives up its own and is computed again later.
"""

from collections import deque
from typing import NamedTuple

from soar.runtime.cache.kv_pool import KVPool
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.engine.sequence import Sequence


class Chunk(NamedTuple):
    """The tokens [start, stop) of a sequence."""

    sequence: Sequence
    start: int
    stop: int
    draws: bool  # whether they are its last, so that the next is drawn


class Scheduler:
    def __init__(self, pool: KVPool, max_seqs: int, max_tokens: int) -> None:
        assert max_seqs <= max_tokens, "every running sequence gets a token in every step"
        self.pool, self.max_tokens = pool, max_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first, so only the last can be partway through its prompt
        self.preemptions = 0
        self._budget = 0  # the tokens that the step being scheduled can still take
        self._free_rows = list(reversed(range(max_seqs)))

    def add(self, sequence: Sequence) -> None:
        assert sequence.max_length <= self.pool.pages * PAGE_TOKENS, "it must fit once it is alone"
        self.waiting.append(sequence)

    def schedule(self) -> list[Chunk]:
        batch, preemptions, self._budget = [], self.preemptions, self.max_tokens
        for sequence in self.running:  # preemption shortens the list from its end
            length = len(sequence.tokens) + sequence.in_flight
            has_room = sequence.computed < len(sequence.pages) * PAGE_TOKENS
            if length < sequence.max_length and (has_room or self._make_room(sequence)):
                batch.append(self._advance(sequence, length))
        while self._budget and self.preemptions == preemptions and (admitted := self._admit()):
            batch.append(self._advance(admitted, len(admitted.tokens)))
        return batch

    def finish(self, sequence: Sequence, reason: str) -> None:
        """Frees all that a sequence holds. A step in flight may still use it, but runs before any that reuses it."""
        sequence.finish_reason = reason
        self._remove(sequence, keep_cached=reason != "error")

    def restart(self, sequence: Sequence) -> None:
        """Computes a sequence again, with nothing from the cache. Its draws that are in flight must be ignored."""
        self._remove(sequence, keep_cached=False)
        sequence.has_borrowed = sequence.may_borrow = False
        sequence.in_flight = sequence.cached_tokens = 0
        sequence.score_rest_of_prompt()
        self.waiting.appendleft(sequence)

    def _remove(self, sequence: Sequence, keep_cached: bool) -> None:
        if sequence.row < 0:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._release(sequence, keep_cached)

    def _advance(self, sequence: Sequence, length: int) -> Chunk:
        start = sequence.computed
        is_last = length - start <= self._budget
        stop = sequence.computed = length if is_last else start + self._budget
        self._budget -= stop - start
        sequence.in_flight += is_last
        if stop // PAGE_TOKENS > len(sequence.prefixes):
            self.pool.publish(sequence)
        return Chunk(sequence, start, stop, is_last)

    def _make_room(self, sequence: Sequence) -> bool:
        """Finds a page for the next token, if need be by preempting newer sequences, or this one."""
        while not self.pool.grow(sequence):
            newest = self.running.pop()
            self._release(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _admit(self) -> Sequence | None:
        if not self.waiting or not self._free_rows or self.waiting[0].in_flight:
            return None
        sequence = self.waiting[0]
        # Logits come only from computing a token, so the one before each wanted position cannot come from the cache.
        reusable = (sequence.next_scored or len(sequence.tokens)) - 1 if sequence.may_borrow else 0
        if not self.pool.admit(sequence, reusable):
            return None
        sequence.has_borrowed |= sequence.computed > 0
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        sequence.row = self._free_rows.pop()
        self.running.append(self.waiting.popleft())
        return sequence

    def _release(self, sequence: Sequence, keep_cached: bool = True) -> None:
        self.pool.publish(sequence)
        self.pool.release(sequence, keep_cached)
        self._free_rows.append(sequence.row)
        sequence.row = -1
