"""Chooses how many tokens to draft, from how often drafts have been right and from the size of the step."""

from dataclasses import dataclass, field

from soar.runtime.engine.speculation.costs import StepCosts

# The rows that double a step's time. A CPU is bound by arithmetic much sooner than a GPU.
GPU_ROWS, CPU_ROWS = 128, 4
ROUND_COST = 0.1  # of a step: one row has faster kernels, and the plain step after a round cannot be queued behind it
LIKELY_REPLY = 128  # in tokens; most replies end long before their limit
PRIOR_ACCEPTANCE = 0.75  # which counts as one token
KEPT_A_ROUND, KEPT_A_STEP = 0.97, 0.995  # of the evidence. It fades with no drafts too, so they are tried again.


@dataclass
class Acceptance:
    """A fading count of guesses, and of those that were right."""

    right: float = 0.0
    judged: float = 0.0

    @property
    def rate(self) -> float:
        return (self.right + PRIOR_ACCEPTANCE) / (self.judged + 1)

    def record(self, right: int, judged: int) -> None:
        kept = KEPT_A_ROUND if judged else KEPT_A_STEP
        self.right, self.judged = kept * self.right + right, kept * self.judged + judged


@dataclass
class Pacer:
    """A record of how drafts have fared, and a model of what they cost."""

    most_tokens: int
    costs: StepCosts
    first: Acceptance = field(default_factory=Acceptance)  # of a draft's first token
    later: Acceptance = field(default_factory=Acceptance)  # of one after a right one. With lookup it is far higher.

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
        return saving * min(remaining, LIKELY_REPLY) > self.costs.catching_up(backlog)

    def record(self, length: int, accepted: list[int]) -> None:
        """Takes the outcome of one step: the tokens that were accepted of each draft, if it had any."""
        begun = [count for count in accepted if count]
        right = sum(begun) - len(begun)
        self.first.record(len(begun), len(accepted))
        self.later.record(right, right + sum(count < length for count in begun))

    def _token_times(self, rows: int, drafts: int) -> list[float]:
        """Returns the time for a token with drafts of each length, from none to the most."""
        step, guess = self.costs.step, self.costs.guess(drafts)
        times, tokens, chance = [step(rows) / rows], float(rows), self.first.rate
        for length in range(1, self.most_tokens + 1):
            tokens += drafts * chance
            chance *= self.later.rate
            times.append((ROUND_COST + length * guess + step(rows + drafts * length)) / tokens)
        return times
