"""Tells which sequences are worth a draft by n-gram lookup. A round pays for its rows even where it finds no match."""

import sys

from soar.runtime.engine.sequence import Sequence


class Lookup:
    """The host's view of lookup. It lags the device by a step, but text that repeats itself mostly goes on so."""

    def __init__(self, lengths: range) -> None:
        self.lengths = lengths  # of the matches that count
        self._texts: dict[Sequence, str] = {}  # a character for each token, since strings search fast

    def repeating(self, sequences: list[Sequence]) -> list[Sequence]:
        """Returns those whose latest tokens have come before."""
        self._texts = {sequence: self._text(sequence) for sequence in sequences}
        return [each for each, text in self._texts.items() if text.rfind(text[-self.lengths.start :], 0, -1) >= 0]

    def _text(self, sequence: Sequence) -> str:
        known = self._texts.get(sequence, "")
        return known + "".join([chr(token % sys.maxunicode) for token in sequence.tokens[len(known) :]])
