"""Keeps the cache of a draft model, which computes a sequence only once drafts for it are worth that.

Each sequence has a shadow there, with the same state index. Rounds keep a shadow two tokens behind the newest of its
sequence. One that has missed some steps first catches up, in steps of the draft model's own.
"""

import numpy as np

from soar.runtime.backends.interface import Backend, empty_cache
from soar.runtime.engine.scheduler import count_computed, schedule_up_to
from soar.runtime.engine.sequence import Sequence
from soar.runtime.engine.stepper import RunWait, StepQueue

LAG = 2  # the tokens with which a draft begins


class DraftModel:
    """The shadows of the running sequences. Nothing is preempted here: one that finds no room gets no draft."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.reset()

    def reset(self) -> None:
        self.cache = empty_cache(self.backend, prefix_caching=True)
        self.shadows: dict[Sequence, Sequence] = {}
        self._queue = StepQueue(self.backend)

    def backlog(self, sequence: Sequence) -> int:
        """Returns the tokens that it may have to compute before it can draft for a sequence that is scheduled."""
        shadow = self.shadows.get(sequence)
        return sequence.computed - LAG - (shadow.computed if shadow else 0)

    def follow(self, sequences: list[Sequence], length: int, run_wait: RunWait) -> list[Sequence]:
        """Readies the shadows of some scheduled sequences for a round, and returns those that can have a draft."""
        for sequence in [each for each, shadow in self.shadows.items() if shadow.state_index != each.state_index]:
            self.forget(sequence)
        room = self.backend.layout.max_length
        sequences = [each for each in sequences if each.computed + each.unsettled + length <= room]
        for sequence in sequences:
            if sequence not in self.shadows:
                self.shadows[sequence] = _shadow_of(sequence)
        self._catch_up({self.shadows[each]: each.computed - LAG for each in sequences}, run_wait)
        ready = [each for each in sequences if not self.backlog(each) and self._has_room(each, length)]
        for sequence in ready:
            count_computed(self.shadows[sequence], 1)
        return ready

    def table_changes(self, sequences: list[Sequence]) -> np.ndarray | None:
        return self._queue.builder.table_changes(self.shadows[each] for each in sequences)

    def settle(self, sequence: Sequence, accepted: int) -> None:
        """Hears how many guesses came true. Their KV is kept."""
        count_computed(self.shadows[sequence], accepted)

    def forget(self, sequence: Sequence) -> None:
        if shadow := self.shadows.pop(sequence, None):
            self.cache.release(shadow.allocation, shadow.computed)

    def _catch_up(self, goals: dict[Sequence, int], run_wait: RunWait) -> None:
        while (batch := schedule_up_to(goals, self.backend.layout.max_tokens, self.cache)).chunks:
            for chunk in batch.chunks:
                self._queue.builder.clear_first_guess(chunk.sequence)
            list(self._queue.submit(batch, run_wait))  # they have no results

    def _has_room(self, sequence: Sequence, length: int) -> bool:
        allocation, tokens = self.shadows[sequence].allocation, sequence.computed + sequence.unsettled + length - 1
        return allocation.capacity > 0 and self.cache.reserve(allocation, tokens) == tokens


def _shadow_of(sequence: Sequence) -> Sequence:
    """Returns a sequence with the same list of tokens. Those are all settled, so no guess enters the prefix cache."""
    shadow = Sequence(sequence.tokens, sequence.params, sequence.max_length, salt=sequence.allocation.salt)
    shadow.state_index, shadow.allocation.prompt_length = sequence.state_index, sequence.prompt_length
    return shadow
