"""The state slots of the cpu backend. It keeps them by the rules in `state_spec`, as the kernels do."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from soar.runtime.artifact.state import Step
from soar.runtime.backends.engine_reference import State, runs
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.cache.state_spec import FOLD_TOKENS, ConvState, RecurrentState, StateSpec
from soar.runtime.graph import Node, recurrent


class Run(NamedTuple):
    """The tokens [start, stop) of a sequence."""

    slots: np.ndarray  # the sequence's row of `state_slots`
    start: int
    stop: int
    offset: int  # the first token's row in the step
    is_decode: bool
    may_fold: bool

    def slot(self, position: int) -> int:
        return self.slots.item(position // PAGE_TOKENS)

    def row(self, position: int) -> int:
        return self.offset + position - self.start

    def opens_slot(self, position: int) -> bool:
        """Returns whether a token is the first in its slot."""
        return position == 0 or self.slot(position) != self.slot(position - 1)

    def one_by_one(self) -> Iterator["Run"]:
        """Yields runs of one row each, that together do the same."""
        for position in range(self.start, self.stop):
            may_fold = self.may_fold and position == self.start
            yield self._replace(start=position, stop=position + 1, offset=0, may_fold=may_fold)


def step_runs(state: State) -> list[Run]:
    """Returns the runs of the current step, in the order of their rows."""
    found = []
    for name in ("decode_runs", "prefill_runs") if state["step"][Step.PREFILLS] else ("decode_runs",):
        for index, start, count, offset in runs(state, name):
            may_fold = not 0 < state["first_guesses"][index] <= start
            found.append(
                Run(state["state_slots"][index], start, start + count, offset, name == "decode_runs", may_fold)
            )
    return sorted(found, key=lambda run: run.offset)


class HostStates:
    """Every layer's slots. Their memory is committed only as they are first written."""

    def __init__(self, specs: Sequence[StateSpec], slots: int, max_draft: int) -> None:
        self.layers = [
            _ConvSlots(spec, slots, max_draft)
            if isinstance(spec, ConvState)
            else _RecurrentSlots(spec, slots, max_draft)
            for spec in specs
        ]
        self.runs: list[Run] = []  # of the step

    def convolve(self, node: Node, x: Tensor, taps: Tensor) -> Tensor:
        layer = self.layers[node.attrs["state"]]
        assert isinstance(layer, _ConvSlots)
        return torch.cat([layer.convolve(node, run, x, taps) for run in self.runs])

    def recur(self, node: Node, operands: recurrent.Operands, rates: Tensor | None) -> Tensor:
        layer = self.layers[node.attrs["state"]]
        assert isinstance(layer, _RecurrentSlots)
        return torch.stack([result for run in self.runs for result in layer.recur(node, run, operands, rates)])


class _ConvSlots:
    """The rings of one convolution."""

    def __init__(self, spec: ConvState, slots: int, max_draft: int) -> None:
        self._reach, self._length = spec.reach, spec.ring_length(max_draft)
        self._rings = _zeros(slots, self._length, spec.width)

    def convolve(self, node: Node, run: Run, x: Tensor, taps: Tensor) -> Tensor:
        earlier = range(max(run.start - self._reach, 0), run.start)
        past = self._rings[[run.slot(at) for at in earlier], [at % self._length for at in earlier]]
        for position in range(run.start, run.stop):
            later = position + self._reach
            if run.is_decode or later >= run.stop or run.slot(later) != run.slot(position):
                self._rings[run.slot(position), position % self._length] = x[run.row(position)]
        return recurrent.convolve(node, past, x[run.offset : run.row(run.stop)], taps)


class _RecurrentSlots:
    """The checkpoints and rings of one recurrence."""

    def __init__(self, spec: RecurrentState, slots: int, max_draft: int) -> None:
        self._length = spec.ring_length(max_draft)
        self._checkpoints = _zeros(slots, spec.heads, spec.key_size, spec.value_size)
        self._bases = [0] * slots
        self._rings: dict[tuple[int, int], recurrent.Entry] = {}  # by slot and place

    def recur(self, node: Node, run: Run, operands: recurrent.Operands, rates: Tensor | None) -> Iterator[Tensor]:
        """Yields the result of each of a run's tokens."""
        state, pending = self._restore(run, rates)
        for position in range(run.start, run.stop):
            if run.is_decode:
                folds = position == run.start and run.may_fold and pending >= FOLD_TOKENS
                if folds or run.opens_slot(position):
                    self._store(run.slot(position), position, state)
            elif position > run.start and run.opens_slot(position):
                self._store(run.slot(position - 1), position, state)
            result, state, entry = recurrent.step(node, state, operands.row(run.row(position)), rates)
            if run.is_decode:
                self._rings[run.slot(position), position % self._length] = entry.clone()
            yield result
        if not run.is_decode:
            self._store(run.slot(run.stop - 1), run.stop, state)

    def _restore(self, run: Run, rates: Tensor | None) -> tuple[Tensor, int]:
        """Returns the state before a run, and how many of its tokens came from the ring."""
        if not run.start:
            return torch.zeros_like(self._checkpoints[0]), 0
        slot = run.slot(run.start - 1)
        state, pending = self._checkpoints[slot], range(self._bases[slot], run.start)
        for position in pending:
            state = recurrent.replay(state, self._rings[slot, position % self._length], rates)
        return state, len(pending)

    def _store(self, slot: int, base: int, state: Tensor) -> None:
        self._checkpoints[slot], self._bases[slot] = state, base


def _zeros(*shape: int) -> Tensor:
    return torch.from_numpy(np.zeros(shape, np.float32))  # torch's own would touch every page
