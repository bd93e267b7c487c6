"""State slots in which a number stands for each state, kept by the rules that the kernels follow."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from soar.runtime.backends.engine_reference import runs
from soar.runtime.cache.spec import PAGE_TOKENS, pages_for
from soar.runtime.cache.state_spec import FOLD_TOKENS, ConvState, RecurrentState

SPOILED = -1  # it plays NaN
REACH = 3


class Run(NamedTuple):
    """A run, and what it found in the slots."""

    index: int
    start: int
    stop: int
    offset: int
    is_decode: bool
    base: int
    is_spoiled: bool


class FakeStates:
    """One recurrence and one convolution. A state is its last token's fingerprint, and an update what that adds."""

    def __init__(self, slots, max_draft, state, fingerprints):
        self._state, self._fingerprints, self._max_draft = state, fingerprints, max_draft
        self.checkpoints, self.bases = [0] * slots, [0] * slots
        self._rings = np.zeros((slots, RecurrentState(1, 1, 1, 1, 1).ring_length(max_draft)), np.int64)
        self._inputs = np.zeros((slots, ConvState(1, REACH, "float32").ring_length(max_draft)), np.int64)

    def read(self, spans, has_prefill):
        """Checks the step's runs, and all that they read. Returns them."""
        decodes, prefills = runs(self._state, "decode_runs"), runs(self._state, "prefill_runs") if has_prefill else []
        every = decodes + prefills
        assert _rows(every) == _rows(spans) and len({run[0] for run in every}) == len(every)
        assert all(count <= 1 + self._max_draft for _, _, count, _ in decodes)
        if has_prefill:
            assert runs(self._state, "prefill_pieces") == [
                [number, page]
                for number, (_, start, count, _) in enumerate(prefills)
                for page in range(start // PAGE_TOKENS, pages_for(start + count))
            ]
        self._check_order(every)
        return [self._read(*run, is_decode=number < len(decodes)) for number, run in enumerate(every)]

    def _slot(self, index, position):
        return self._state["state_slots"].item(index, position // PAGE_TOKENS)

    def _check_order(self, every):
        """Runs execute in any order, so none may touch a slot that another writes."""
        writers = {}
        for index, start, count, _ in every:
            row = self._state["state_slots"][index, start // PAGE_TOKENS : pages_for(start + count)].tolist()
            assert 1 + sum(a != b for a, b in pairwise(row)) == len(set(row)), "a sequence returns to a slot"
            for slot in row:
                assert writers.setdefault(slot, index) == index, "two runs write one slot"
        for index, start, _, _ in every:
            for position in range(max(start - REACH, 0), start):
                assert writers.get(self._slot(index, position), index) == index, "a run reads what another writes"

    def _read(self, index, start, count, offset, is_decode):
        if not start:
            return Run(index, start, count, offset, is_decode, 0, False)
        context, slot = self._fingerprints(self._state["history"][index, :start]), self._slot(index, start - 1)
        base, length = self.bases[slot], self._rings.shape[1]
        assert base <= start, "a state takes in a token twice"
        parts = [self.checkpoints[slot], *(self._rings.item(slot, at % length) for at in range(base, start))]
        assert SPOILED in parts or sum(parts) == context[-1], "a slot holds the state of other tokens"
        assert start + count * is_decode - base <= length, "a run's entries replace those that it replays"
        for at in range(max(start - REACH, 0), start):
            parts.append(self._inputs.item(self._slot(index, at), at % self._inputs.shape[1]))
            assert parts[-1] in (context[at], SPOILED), "a slot holds the inputs of other tokens"
        return Run(index, start, start + count, offset, is_decode, base, SPOILED in parts)

    def write(self, run, hidden):
        """Stores what a run leaves. A bad row spoils all of a prefill run, and the rest of a decode run."""
        before = [0, *self._fingerprints(self._state["history"][run.index, : run.stop]).tolist()]  # each position
        is_bad = hidden[run.offset :][: run.stop - run.start] == SPOILED
        first_bad = run.stop if not is_bad.any() else run.start + is_bad.argmax() * run.is_decode

        def checkpoint(slot, position):
            is_sound = position <= first_bad and not run.is_spoiled
            self.checkpoints[slot], self.bases[slot] = before[position] if is_sound else SPOILED, position

        def enter(rings, position, value):
            rings[self._slot(run.index, position), position % rings.shape[1]] = (
                value if position < first_bad else SPOILED
            )

        if run.is_decode:
            is_guess = 0 < self._state["first_guesses"][run.index] <= run.start
            for position in range(run.start, run.stop):
                slot = self._slot(run.index, position)
                folds = position == run.start and not is_guess and position - run.base >= FOLD_TOKENS
                if folds or not position or slot != self._slot(run.index, position - 1):
                    checkpoint(slot, position)
                enter(self._rings, position, before[position + 1] - before[position])
                enter(self._inputs, position, before[position + 1])
            return
        page_ends = range((run.start // PAGE_TOKENS + 1) * PAGE_TOKENS, run.stop, PAGE_TOKENS)
        snapshots = [end for end in page_ends if self._slot(run.index, end - 1) != self._slot(run.index, end)]
        for end in [*snapshots, run.stop]:
            checkpoint(self._slot(run.index, end - 1), end)
            for position in range(max(end - REACH, run.start), end):
                enter(self._inputs, position, before[position + 1])


def _rows(spans):
    return sorted((offset + at, index, start + at) for index, start, count, offset in spans for at in range(count))
