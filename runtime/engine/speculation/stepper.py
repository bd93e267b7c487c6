"""Adds drafts to a step, and keeps the results that they prove right.

Each token of a draft is one more row, from whose logits the device samples as it always does. A sample depends only on
the logits, the seed and the position. So as long as the draft equals the samples, the next is the very token that plain
decoding would have made. No guess can change the output.
"""

from collections.abc import Iterator
from itertools import chain
from operator import add
from typing import Protocol

import numpy as np

from soar.runtime.artifact.state import Result
from soar.runtime.cache.allocation import common_length
from soar.runtime.engine.scheduler import Chunk, Scheduler
from soar.runtime.engine.sequence import PendingSample, Sequence
from soar.runtime.engine.speculation.pacing import Pacer
from soar.runtime.engine.stepper import DraftCounts, RunWait, StepOutput, Stepper, StepQueue


class Proposer(Protocol):
    """A source of guesses."""

    cost: float  # of one token, as a share of a step

    def propose(self, counts: dict[Sequence, int], run_wait: RunWait) -> dict[Sequence, list[int]]:
        """For running sequences, guesses up to so many of the tokens that follow those that the host has read."""

    def backlog(self, sequence: Sequence) -> int:
        """Returns the tokens that it may have to compute before it can guess."""

    def reset(self) -> None: ...

    def close(self) -> None: ...


class SpeculativeStepper(Stepper):
    """Adds drafts to steps. One with drafts is read before the next is scheduled, and the others overlap as usual."""

    def __init__(self, proposer: Proposer, most_tokens: int, doubling_rows: int, max_rows: int) -> None:
        self.proposer, self._max_rows = proposer, max_rows
        self._pacer = Pacer(most_tokens, doubling_rows, proposer.cost)
        self.draft_counts: DraftCounts = DraftCounts()
        self._drafts: dict[Sequence, list[int]] = {}  # in the step in flight

    def reset(self) -> None:
        self._drafts = {}
        self.proposer.reset()

    def close(self) -> None:
        self.proposer.close()

    def step(self, scheduler: Scheduler, queue: StepQueue, run_wait: RunWait) -> Iterator[StepOutput]:
        if self._drafts:  # their fate decides where each sequence goes on
            yield self._verify(scheduler, *queue.collect(run_wait))
        batch = scheduler.schedule()
        if batch.chunks:
            batch.chunks.extend(self._place(self._propose(batch.chunks, run_wait), scheduler, queue))
        yield from queue.submit(batch, run_wait, self._drafts)

    def _place(self, guesses: dict[Sequence, list[int]], scheduler: Scheduler, queue: StepQueue) -> list[Chunk]:
        """Makes a draft of as much of each guess as the cache has room for, and returns a chunk for each token."""
        chunks = []
        for sequence, guess in guesses.items():
            first = sequence.computed
            last = max(sequence.first_forced - 1, first)  # whether a token is forced depends on all those before it
            stop = scheduler.cache.reserve(sequence.allocation, min(first + len(guess), last))
            if draft := guess[: stop - first]:
                self._drafts[sequence] = draft
                queue.builder.write_tokens(sequence, first, draft)
                chunks += [Chunk(sequence, start, start + 1, True) for start in range(first, stop)]
        if not chunks:
            self._pacer.record(0, 0)
        return chunks

    def _propose(self, chunks: list[Chunk], run_wait: RunWait) -> dict[Sequence, list[int]]:
        rows = len(chunks)
        length = min(self._pacer.best_length(rows, rows), self._max_rows // rows - 1)
        if length < 1 or not all(chunk.samples and chunk.stop - chunk.start == 1 for chunk in chunks):
            return {}
        # The step before may still be running. Rather than wait for its token, guess that too, and skip it.
        sequences = (chunk.sequence for chunk in chunks)
        unread = {each: each.computed - len(each.tokens) for each in sequences if each.computed + 1 < each.max_length}
        saving = self._pacer.saving(rows, length)
        counts = {each: count + length for each, count in unread.items() if self._may_catch_up(each, saving)}
        guesses = self.proposer.propose(counts, run_wait)
        if len(guesses) < rows:
            length = min(length, self._pacer.best_length(rows, len(guesses)))
        return {sequence: guess[unread[sequence] :][:length] for sequence, guess in guesses.items()}

    def _may_catch_up(self, sequence: Sequence, saving: float) -> bool:
        """Returns whether the proposer should compute its backlog. It never does so ahead of the first token."""
        if not (backlog := self.proposer.backlog(sequence)):
            return True
        known = len(sequence.tokens)
        return known > sequence.prompt_length and self._pacer.repays(backlog, sequence.max_length - known, saving)

    def _verify(self, scheduler: Scheduler, samples: list[PendingSample], results: np.ndarray) -> StepOutput:
        """Returns the output of a step as if it had held only the accepted tokens of each draft."""
        drafts, self._drafts = self._drafts, {}
        tokens = results[:, Result.TOKEN].tolist()
        rows_of: dict[Sequence, list[int]] = {}  # its own token's row, and then those of its draft
        for row, (sequence, _) in enumerate(samples):
            rows_of.setdefault(sequence, []).append(row)
        total = rejections = 0
        for sequence, draft in drafts.items():
            accepted = common_length(draft, [tokens[row] for row in rows_of[sequence]])
            total += accepted
            rejections += accepted < len(draft)
            if sequence.state_index >= 0:  # else it has ended or restarted, and the engine ignores all its samples
                del rows_of[sequence][accepted + 1 :]
                scheduler.catch_up([sequence] * accepted)
        self._pacer.record(total, rejections)
        drafted = sum(map(len, drafts.values()))
        self.draft_counts = DraftCounts(*map(add, self.draft_counts, (len(drafts), drafted, total)))
        kept = list(chain.from_iterable(rows_of.values()))
        return [samples[row] for row in kept], results[kept]
