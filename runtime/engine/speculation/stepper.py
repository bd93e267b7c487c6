"""Makes rounds of the steps that only decode. `soar.runtime.backends.rounds` says what the device does in one.

The host queues a round before it reads the one before, so it knows where a sequence stands only to within a draft. It
gives each room for the furthest that it may have come. Any other step needs exact positions, and waits.
"""

from collections.abc import Iterator
from operator import add

from soar.runtime.artifact.state import NO_GUESS, REJECTED, Result
from soar.runtime.engine.scheduler import Chunk, Scheduler
from soar.runtime.engine.sequence import Sequence
from soar.runtime.engine.speculation.draft_model import DraftModel
from soar.runtime.engine.speculation.lookup import Lookup
from soar.runtime.engine.speculation.pacing import Pacer
from soar.runtime.engine.step_builder import Drafts
from soar.runtime.engine.stepper import DraftCounts, RunWait, StepOutput, Stepper, StepQueue


class SpeculativeStepper(Stepper):
    """Chooses the drafts of each step. The device makes them: by lookup, or with its backend's drafter."""

    def __init__(
        self, pacer: Pacer, max_rows: int, lookup: Lookup | None = None, draft_model: DraftModel | None = None
    ) -> None:
        self._pacer, self._max_rows, self._lookup, self.draft_model = pacer, max_rows, lookup, draft_model
        self.draft_counts: DraftCounts = DraftCounts()
        self._in_flight: Drafts | None = None

    def reset(self) -> None:
        self._in_flight = None
        if self.draft_model:
            self.draft_model.reset()

    def cancel(self, sequence: Sequence) -> None:
        if self.draft_model:
            self.draft_model.forget(sequence)

    def step(self, scheduler: Scheduler, queue: StepQueue, run_wait: RunWait) -> Iterator[StepOutput]:
        earlier, self._in_flight = self._in_flight, None
        if earlier and not (self._best_length(len(scheduler.running)) and scheduler.reserve_past_drafts()):
            yield self._settle(scheduler, earlier, queue.collect(run_wait))
            earlier = None
        batch = scheduler.schedule()
        is_round = any(chunk.sequence.unsettled for chunk in batch.chunks)  # even with no drafts
        drafts = self._choose(batch.chunks, scheduler, run_wait)
        if drafts.sequences:
            self._in_flight = drafts
        else:
            self._pacer.record(0, [])
        for output in queue.submit(batch, run_wait, drafts if drafts.sequences or is_round else None):
            yield self._settle(scheduler, earlier, output) if earlier else output

    def _best_length(self, rows: int) -> int:
        return rows and max(min(self._pacer.best_length(rows, rows), self._max_rows // rows - 1), 0)

    def _choose(self, chunks: list[Chunk], scheduler: Scheduler, run_wait: RunWait) -> Drafts:
        """Returns the drafts to add to a step, which have one length, and gives them room."""
        rows, length = len(chunks), self._best_length(len(chunks))
        if not length or any(chunk.start < chunk.sequence.admitted_length for chunk in chunks):
            return Drafts([], 0)
        longest = {chunk.sequence: _longest_draft(chunk.sequence) for chunk in chunks}
        length = min(length, max(longest.values()))
        sequences = [sequence for sequence, most in longest.items() if 0 < length <= most]
        if self._lookup:
            sequences = self._lookup.repeating(sequences)
        if self.draft_model and sequences:
            sequences = self._worth_catching_up(self.draft_model, sequences, self._pacer.saving(rows, length))
        if 0 < len(sequences) < rows:
            length = min(length, self._pacer.best_length(rows, len(sequences)))
        sequences = [sequence for sequence in sequences if length and scheduler.reserve_draft(sequence, length)]
        message = None
        if self.draft_model and sequences:
            sequences = self.draft_model.follow(sequences, length, run_wait)
            message = self.draft_model.table_changes(sequences)
        for sequence in sequences:
            scheduler.add_draft(sequence, length)
        ngrams = self._lookup.lengths if self._lookup else range(0)
        return Drafts(sequences, length if sequences else 0, ngrams, message)

    def _worth_catching_up(self, draft_model: DraftModel, sequences: list[Sequence], saving: float) -> list[Sequence]:
        """Returns those whose backlog the draft model should compute. It never does so ahead of the first token."""

        def is_worth(sequence: Sequence) -> bool:
            backlog, known = draft_model.backlog(sequence), len(sequence.tokens)
            has_begun = known > sequence.prompt_length
            return not backlog or (has_begun and self._pacer.repays(backlog, sequence.max_length - known, saving))

        return list(filter(is_worth, sequences))

    def _settle(self, scheduler: Scheduler, drafts: Drafts, output: StepOutput) -> StepOutput:
        """Counts what the device has accepted in a round, and returns the output without the other guesses' rows."""
        samples, results = output
        rows = len(drafts.sequences) * (1 + drafts.length)
        tokens = results[:, Result.TOKEN]
        is_kept = (tokens != REJECTED) & (tokens != NO_GUESS)
        shape = len(drafts.sequences), 1 + drafts.length
        kept_rows = is_kept[:rows].reshape(shape)  # a view
        guessed_rows = (tokens[:rows] != NO_GUESS).reshape(shape)
        accepted, guessed = [], []
        for entry, (kept, made) in enumerate(zip(kept_rows.sum(1).tolist(), guessed_rows.sum(1).tolist(), strict=True)):
            sequence = drafts.sequences[entry]
            if sequence.state_index < 0:  # it has ended or restarted, and the engine expects to drop all its samples
                kept_rows[entry] = True
                continue
            accepted.append(kept - 1)
            guessed.append(made - 1)
            scheduler.settle_draft(sequence, drafts.length, kept - 1)
            if self.draft_model:
                self.draft_model.settle(sequence, kept - 1)
        self._pacer.record(drafts.length, accepted)
        counts = sum(map(bool, guessed)), sum(guessed), sum(accepted)
        self.draft_counts = DraftCounts(*map(add, self.draft_counts, counts))
        return [sample for sample, kept in zip(samples, is_kept.tolist(), strict=True) if kept], results[is_kept]


def _longest_draft(sequence: Sequence) -> int:
    """A draft stops short of a token that a budget could force, since that depends on all those before it."""
    return sequence.first_forced - 1 - sequence.computed - sequence.unsettled
