"""Chooses how many tokens to draft, from how often drafts have been right and from the size of the step.

Times are modelled, never measured, so that a run repeats: in 16 bits another draft length rounds differently. Their
unit is a step with no rows, which only reads the weights.
"""

from dataclasses import dataclass

# The rows that double a step's time. A CPU is bound by arithmetic much sooner than a GPU.
GPU_ROWS, CPU_ROWS = 128, 4
ROUND_COST = 0.2  # of a step with drafts: the next cannot be queued behind it, and one row has a faster kernel
LIKELY_REPLY = 128  # in tokens; most replies end long before their limit
PRIOR_ACCEPTANCE, PRIOR_TOKENS = 0.75, 2
KEPT_A_ROUND, KEPT_A_STEP = 0.9, 0.99  # of the evidence. It fades with no drafts too, so they are tried again.


@dataclass
class Pacer:
    """A fading record of how drafts have fared, and a model of what they cost."""

    most_tokens: int
    doubling_rows: int
    draft_cost: float  # of drafting one more token, as a share of a step
    accepted: float = 0.0
    judged: float = 0.0  # tokens that were accepted, or were the first of their draft to be rejected

    def best_length(self, rows: int, drafts: int) -> int:
        """Returns the length, perhaps 0, that is fastest if `drafts` of a step's `rows` get a draft."""
        times = self._token_times(rows, drafts)
        return times.index(min(times))

    def saving(self, rows: int, length: int) -> float:
        """Returns the time that each token should save if all of a step's rows get a draft of this length."""
        times = self._token_times(rows, rows)
        return times[0] - times[length]

    def repays(self, backlog: int, remaining: int, saving: float) -> bool:
        """Returns whether drafts for a sequence's remaining tokens should save more than its backlog costs."""
        return saving * min(remaining, LIKELY_REPLY) > self.draft_cost * backlog / self.doubling_rows

    def record(self, accepted: int, rejections: int) -> None:
        """Takes the outcome of one step, with drafts or without."""
        kept = KEPT_A_ROUND if accepted or rejections else KEPT_A_STEP
        self.accepted = kept * self.accepted + accepted
        self.judged = kept * self.judged + accepted + rejections

    def _token_times(self, rows: int, drafts: int) -> list[float]:
        """Returns the time for a token with drafts of each length, from none to the most."""
        acceptance = (self.accepted + PRIOR_ACCEPTANCE * PRIOR_TOKENS) / (self.judged + PRIOR_TOKENS)
        drafting = self.draft_cost * self._step_time(drafts)
        times, tokens = [self._step_time(rows) / rows], float(rows)
        for length in range(1, self.most_tokens + 1):
            tokens += drafts * acceptance**length
            times.append((ROUND_COST + length * drafting + self._step_time(rows + drafts * length)) / tokens)
        return times

    def _step_time(self, rows: int) -> float:
        return 1 + rows / self.doubling_rows
