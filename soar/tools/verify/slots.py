"""Builds the slots that runs start from, and judges what a kernel leaves in them, by the rules of `state_spec`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.cache.state_spec import FOLD_TOKENS, ConvState, RecurrentState, state_buffer, state_spec
from soar.runtime.graph import Node, recurrent
from soar.tools.verify.reference_run import Expected, Operands
from soar.tools.verify.runs import MAX_DRAFT, SLOTS, Run


class Slots(ABC):
    """The slots of one convolution or recurrence on the device."""

    def __init__(self, runner: ModelRunner, node: Node, dtype: str) -> None:
        self.node, self._dtype = node, getattr(torch, dtype)
        self._device, self._buffer = runner.device, runner.buffers[state_buffer(node.attrs["state"])]

    def load(self, runs: list[Run]) -> None:
        """Gives each run what it starts from. All else is NaN."""
        self._before = torch.full((SLOTS, self._buffer.nbytes // SLOTS), 0xFF, dtype=torch.uint8)
        for run in runs:
            self._write_past(self._before.view(self._dtype), run)
        self._device.upload(self._buffer.address, self._before.numpy())

    def judge(self, runs: list[Run]) -> tuple[bool, dict[Run, float]]:
        """Returns whether a slot that is no run's own has changed, and each run's error as a share of its limit."""
        after = torch.from_numpy(self._device.download(self._buffer)).view(SLOTS, -1)
        own = {run.slot(position) for run in runs for position in (run.start, run.stop - 1)}
        has_strayed = any(not after[slot].equal(self._before[slot]) for slot in set(range(SLOTS)) - own)
        return has_strayed, {run: self._excess(after.view(self._dtype), run) for run in runs}

    @abstractmethod
    def _write_past(self, slots: Tensor, run: Run) -> None: ...

    @abstractmethod
    def _excess(self, slots: Tensor, run: Run) -> float: ...


def slots_of(runner: ModelRunner, node: Node, operands: Operands) -> Slots:
    spec = state_spec(node)
    if isinstance(spec, ConvState):
        return _ConvSlots(runner, node, spec, operands)
    return _RecurrentSlots(runner, node, spec, operands)


class _ConvSlots(Slots):
    """A ring holds copies of inputs, so they must be exact."""

    def __init__(self, runner: ModelRunner, node: Node, spec: ConvState, operands: Operands) -> None:
        super().__init__(runner, node, spec.dtype)
        self._spec, self._x = spec, operands.exact[0].to(self._dtype)

    def _reached(self, slots: Tensor, run: Run, position: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the place and the value of each input that the token at a position reaches back to."""
        rings = slots.unflatten(1, (-1, self._spec.width))
        for earlier in range(max(position - self._spec.reach, 0), position):
            yield rings[run.slot(earlier), earlier % rings.shape[1]], self._x[earlier]

    def _write_past(self, slots: Tensor, run: Run) -> None:
        for position in run.first_guess, run.start:
            for place, value in self._reached(slots, run, position):
                place.copy_(value)

    def _excess(self, slots: Tensor, run: Run) -> float:
        kept = (pair for position in run.resumable for pair in self._reached(slots, run, position))
        return 0.0 if all(place.equal(value) for place, value in kept) else torch.inf


class _RecurrentSlots(Slots):
    """A state is judged as a later run would find it, with the slot's ring replayed on its checkpoint."""

    def __init__(self, runner: ModelRunner, node: Node, spec: RecurrentState, operands: Operands) -> None:
        super().__init__(runner, node, spec.dtype)
        self._spec = spec
        self._exact, *self._shaken = (_by_head(node, each) for each in (operands.exact, *operands.shaken))
        self._rates = dict(zip(node.extras, operands.exact[4:], strict=True)).get("rates")
        self._states = {0: torch.zeros(spec.heads, spec.key_size, spec.value_size)}  # the exact ones, by position

    def _state(self, position: int) -> Tensor:
        """Returns the exact state before the token at a position."""
        known = max(each for each in self._states if each <= position)
        self._states[position] = self._advance(self._states[known], self._exact, range(known, position))
        return self._states[position]

    def _advance(self, state: Tensor, operands: recurrent.Operands, positions: range) -> Tensor:
        for position in positions:
            _, state, _ = recurrent.step(self.node, state, operands.row(position), self._rates)
        return state

    def _write_past(self, slots: Tensor, run: Run) -> None:
        if not run.start:
            return
        slot, base = _Slot(slots[run.slot(run.start - 1)], self._spec), run.start - run.pending
        slot.checkpoint.copy_(self._state(base))
        slot.bases.fill_(base)
        for position in range(base, run.start):
            _, _, entry = recurrent.step(self.node, self._state(position), self._exact.row(position), self._rates)
            slot.write_entry(position, entry)

    def _excess(self, slots: Tensor, run: Run) -> float:
        if run.is_decode and not run.first_guess:
            base = _Slot(slots[run.slot(run.start)], self._spec).bases.min()
            if run.start - base >= FOLD_TOKENS:  # it has not folded, so later runs would overflow the ring
                return torch.inf
        shares = []
        for position in run.resumable:
            # The run was given an exact state, so only the roundings of its own tokens count.
            start = min(run.start, position)
            shaken = [self._advance(self._state(start), each, range(start, position)) for each in self._shaken]
            expected = Expected.around(self._state(position).flatten(1), [each.flatten(1) for each in shaken])
            got = self._replayed(_Slot(slots[run.slot(position - 1)], self._spec), position)
            shares.append(expected.excess(got.flatten(1), np.arange(self._spec.heads)))
        return float(np.max(shares))

    def _replayed(self, slot: "_Slot", position: int) -> Tensor:
        """Returns the state before a position, which is NaN if the slot's base does not lead there."""
        base, state = int(slot.bases[0]), slot.checkpoint
        if (slot.bases != base).any() or not max(position - len(slot.ring), 0) <= base <= position:
            return torch.full_like(state, torch.nan)
        for earlier in range(base, position):
            state = recurrent.replay(state, slot.read_entry(earlier, self._exact.log_decay.shape[1:]), self._rates)
        return state


class _Slot:
    """Views of the parts of one recurrent slot."""

    def __init__(self, items: Tensor, spec: RecurrentState) -> None:
        self._spec, self._group = spec, spec.heads // spec.key_heads
        self.checkpoint = items[: spec.checkpoint_items].view(spec.heads, spec.key_size, spec.value_size)
        self.bases = items[spec.checkpoint_items :][: spec.heads * spec.value_size].view(torch.int32)
        self.ring = items[spec.ring_offset :].view(spec.ring_length(MAX_DRAFT), spec.entry_items)

    def _entry(self, position: int) -> tuple[Tensor, ...]:
        spec = self._spec
        sizes = [spec.key_heads * spec.key_size, spec.heads * spec.value_size, spec.decays]
        return self.ring[position % len(self.ring), : sum(sizes)].split(sizes)

    def write_entry(self, position: int, entry: recurrent.Entry) -> None:
        values = entry.key[:: self._group], entry.update, entry.log_decay
        for place, value in zip(self._entry(position), values, strict=True):
            place.copy_(value.flatten())

    def read_entry(self, position: int, decay_shape: torch.Size) -> recurrent.Entry:
        key, update, log_decay = self._entry(position)
        key = key.view(self._spec.key_heads, -1, 1).repeat_interleave(self._group, 0)
        return recurrent.Entry(key, update.view(self._spec.heads, 1, -1), log_decay.view(decay_shape))


def _by_head(node: Node, operands: list[Tensor]) -> recurrent.Operands:
    q, k, v, log_decay, *extras = operands
    return recurrent.operands_of(node, q, k, v, log_decay, dict(zip(node.extras, extras, strict=True)).get("beta"))
