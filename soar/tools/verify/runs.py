"""Makes up the steps in which a kernel that keeps a state is tried. Their runs are parts of the first text."""

from collections.abc import Iterator
from itertools import chain, cycle
from typing import NamedTuple

import numpy as np

from soar.runtime.artifact.state import Step
from soar.runtime.backends.engine_reference import State
from soar.runtime.cache.spec import PAGE_TOKENS, pages_for
from soar.runtime.cache.state_spec import FOLD_TOKENS

MOST_RUNS, MAX_DRAFT = 40, 2  # of a step, and of a run
SLOTS = 2 * MOST_RUNS + 1


class Run(NamedTuple):
    """The tokens [start, stop) of a sequence, and the slots that it has."""

    is_decode: bool
    start: int
    stop: int
    pending: int = 0  # the tokens before it that are in a ring, and not yet in the checkpoint
    snapshot: int = 0  # the position at which the sequence moves from its first slot to its second
    first_guess: int = 0
    slots: tuple[int, int] = (0, 0)

    def slot(self, position: int) -> int:
        return self.slots[position >= self.snapshot]

    @property
    def resumable(self) -> list[int]:
        """The positions from which a later run may go on. Any token of a decode run may be taken back."""
        if self.is_decode:
            return list(range(max(self.first_guess or self.start, 1), self.stop + 1))
        return [self.snapshot, self.stop] if self.start < self.snapshot < self.stop else [self.stop]

    def __str__(self) -> str:
        return f"a {'decode' if self.is_decode else 'prefill'} run of the positions {self.start} to {self.stop - 1}"


USUAL = Run(True, 22, 23, pending=2)
FOLDING = Run(True, 41, 42, pending=FOLD_TOKENS)
DRAFT = Run(True, PAGE_TOKENS - 2, PAGE_TOKENS - 1 + MAX_DRAFT, pending=1, snapshot=PAGE_TOKENS)
DECODES = (
    USUAL,
    FOLDING,
    DRAFT,
    Run(True, 2 * PAGE_TOKENS, 2 * PAGE_TOKENS + 1, pending=3, snapshot=2 * PAGE_TOKENS),
    Run(True, 31, 32, pending=FOLD_TOKENS, first_guess=30),
    Run(True, 0, 1),
)
MIXED = (
    USUAL,
    Run(False, PAGE_TOKENS - 5, 2 * PAGE_TOKENS + 9, pending=3, snapshot=PAGE_TOKENS),
    FOLDING,
    Run(False, 0, 13),
    DRAFT,
    Run(False, PAGE_TOKENS, 4 * PAGE_TOKENS, snapshot=PAGE_TOKENS),
)


def steps(stage: str, rows: int, length: int) -> Iterator[list[Run]]:
    """Yields steps of up to so many rows, until each kind of run that a text of this length allows has been in one."""
    kinds = [run for run in (MIXED if stage == "mixed" else DECODES) if run.start < length]
    following, taken, rng = cycle(kinds), 0, np.random.default_rng(0)
    while taken < len(kinds):
        step, room, free = list[Run](), rows, rng.permutation(SLOTS).tolist()
        while room and len(step) < MOST_RUNS:
            run = next(following)
            count = min(run.stop - run.start, length - run.start, room)
            slots = free.pop(), free.pop()
            step.append(run._replace(is_decode=run.is_decode or count == 1, stop=run.start + count, slots=slots))
            room -= count
        taken += len(step)
        yield step


def describe_step(state: State, runs: list[Run]) -> np.ndarray:
    """Writes the runs into a host copy of the device's state, and returns the position of each row."""
    arrays: dict[str, list[tuple[int, ...]]] = {"decode_runs": [], "prefill_runs": [], "prefill_pieces": []}
    offset = 0
    for index, run in enumerate(runs):
        if not run.is_decode:
            pages = range(run.start // PAGE_TOKENS, pages_for(run.stop))
            arrays["prefill_pieces"] += [(len(arrays["prefill_runs"]), page) for page in pages]
        count = run.stop - run.start
        arrays["decode_runs" if run.is_decode else "prefill_runs"].append((index, run.start, count, offset))
        state["state_slots"][index] = [run.slot(page * PAGE_TOKENS) for page in range(state["state_slots"].shape[1])]
        state["first_guesses"][index] = run.first_guess
        offset += count
    for name, records in arrays.items():
        state[name][: len(records)] = np.reshape(records, (-1, state[name].shape[1]))
        state[f"{name}_count"][0] = len(records)
    state["step"][Step.TOKENS] = offset
    return np.fromiter(chain.from_iterable(range(run.start, run.stop) for run in runs), int)
