"""Guesses that a sequence goes on as it did the last time that its latest tokens came."""

import sys
from itertools import cycle, islice

from soar.runtime.engine.sequence import Sequence
from soar.runtime.engine.stepper import RunWait


class NgramLookup:
    """The proposer that needs no model."""

    cost = 0.0

    def __init__(self, lengths: range) -> None:
        self._lengths = lengths
        self._texts: dict[Sequence, str] = {}  # a character for each token, since strings search fast

    def propose(self, counts: dict[Sequence, int], run_wait: RunWait) -> dict[Sequence, list[int]]:
        self._texts = {sequence: self._text(sequence) for sequence in counts}
        starts = {sequence: self._after_match(text) for sequence, text in self._texts.items()}
        # A match that is nearer to the end than the guess is long means a loop, so the guess repeats it.
        return {
            sequence: list(islice(cycle(sequence.tokens[start : start + counts[sequence]]), counts[sequence]))
            for sequence, start in starts.items()
            if start
        }

    def backlog(self, sequence: Sequence) -> int:
        return 0

    def _text(self, sequence: Sequence) -> str:
        known = self._texts.get(sequence, "")
        return known + "".join([chr(token % sys.maxunicode) for token in sequence.tokens[len(known) :]])

    def _after_match(self, text: str) -> int:
        """Returns the position after the latest of the longest matches; 0 if there is none."""
        end = 0
        for length in self._lengths:
            if (start := text.rfind(text[-length:], 0, end or -1)) < 0:
                break
            end = start + length
        return end

    def reset(self) -> None:
        self._texts.clear()

    def close(self) -> None:
        self.reset()
