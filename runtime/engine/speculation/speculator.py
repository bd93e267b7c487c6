"""Adds drafts to a step, and keeps the results that they prove right.

Each token of a draft is one more row, from whose logits the device draws as it always does. A draw depends only on the
logits, the seed and the position. So as long as the draft equals the draws, the next draw is the very token that plain
decoding would have made. No guess can change the output.
"""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from soar.runtime.artifact.state import Result
from soar.runtime.cache.kv_pool import KVPool
from soar.runtime.engine.messages import Encoder, RunWait, Work
from soar.runtime.engine.scheduler import Chunk
from soar.runtime.engine.sequence import Sequence, common_length
from soar.runtime.engine.speculation.pacing import Pacer


class Proposer(Protocol):
    cost: float  # of one token, as a share of a step

    def propose(self, counts: dict[Sequence, int], run_wait: RunWait) -> dict[Sequence, list[int]]:
        """For running sequences, guesses up to so many of the tokens that follow those that the host has read."""

    def backlog(self, sequence: Sequence) -> int:
        """The tokens that it may have to compute before it can guess."""

    def reset(self) -> None: ...

    def close(self) -> None: ...


class DraftCounts(NamedTuple):
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def acceptance(self) -> float:
        return self.accepted_tokens / max(self.draft_tokens, 1)


class Speculator:
    def __init__(self, proposer: Proposer, most_tokens: int, doubling_rows: int, max_rows: int) -> None:
        self.proposer, self._max_rows = proposer, max_rows
        self._pacer = Pacer(most_tokens, doubling_rows, proposer.cost)
        self.counts = DraftCounts()
        self.drafts: dict[Sequence, list[int]] = {}  # in the newest step. No other is scheduled until it is read.

    def reset(self) -> None:
        self.drafts = {}
        self.proposer.reset()

    def draft(self, batch: list[Chunk], pool: KVPool, encoder: Encoder, run_wait: RunWait) -> list[Chunk]:
        """The rows to add at the end of a scheduled step."""
        rows = []
        for sequence, guess in self._propose(batch, run_wait).items():
            first = sequence.computed
            stop = pool.cover(sequence, min(first + len(guess), sequence.max_length - 1))
            if draft := guess[: stop - first]:
                self.drafts[sequence] = draft
                encoder.write_tokens(sequence, first, draft)
                rows += [Chunk(sequence, start, start + 1, True) for start in range(first, stop)]
        if not rows:
            self._pacer.record(0, 0)
        return rows

    def _propose(self, batch: list[Chunk], run_wait: RunWait) -> dict[Sequence, list[int]]:
        rows = len(batch)
        length = min(self._pacer.best_length(rows, rows), self._max_rows // rows - 1)
        if length < 1 or not all(draws and stop - start == 1 for _, start, stop, draws in batch):
            return {}
        # The step before may still be running. Rather than wait for its token, guess that too, and skip it.
        unread = {each: stop - len(each.tokens) for each, _, stop, _ in batch if stop + 1 < each.max_length}
        saving = self._pacer.saving(rows, length)
        counts = {each: count + length for each, count in unread.items() if self._may_catch_up(each, saving)}
        guesses = self.proposer.propose(counts, run_wait)
        if len(guesses) < rows:
            length = min(length, self._pacer.best_length(rows, len(guesses)))
        return {sequence: guess[unread[sequence] :][:length] for sequence, guess in guesses.items()}

    def _may_catch_up(self, sequence: Sequence, saving: float) -> bool:
        """Never before the first token, which would have to wait for it."""
        if not (backlog := self.proposer.backlog(sequence)):
            return True
        known = len(sequence.tokens)
        return known > sequence.prompt_length and self._pacer.repays(backlog, sequence.max_length - known, saving)

    def settle(self, work: Work, results: np.ndarray) -> tuple[Work, np.ndarray]:
        """The step as if it had held only the accepted tokens of each draft."""
        drafts, self.drafts = self.drafts, {}
        drawn, drafted = results[:, Result.TOKEN].tolist(), sum(map(len, drafts.values()))
        row, total, rejections = len(drawn) - drafted, 0, 0
        kept = list(range(row))
        first_draws = {sequence: drawn[index] for index, (sequence, _) in enumerate(work.draws[:row])}
        for sequence, draft in drafts.items():
            accepted = common_length(draft, [first_draws[sequence], *drawn[row : row + len(draft)]])
            total, rejections = total + accepted, rejections + (accepted < len(draft))
            if sequence.row < 0:  # it has ended or restarted since, and the engine ignores all its draws
                kept += range(row, row + len(draft))
            else:
                kept += range(row, row + accepted)
                sequence.computed += accepted
                sequence.in_flight += accepted
            row += len(draft)
        self._record(len(drafts), drafted, total, rejections)
        return replace(work, draws=[work.draws[index] for index in kept]), results[kept]

    def _record(self, drafts: int, tokens: int, accepted: int, rejections: int) -> None:
        self._pacer.record(accepted, rejections)
        self.counts = DraftCounts(*map(sum, zip(self.counts, (drafts, tokens, accepted), strict=True)))
