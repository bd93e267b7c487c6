"""Keeps a sequence's state slot, and chooses the page ends at which it leaves snapshots.

A snapshot costs only a slot, and is taken only if one is free. *Kept* ones are where a later prompt is likely to
resume: shortly before a prompt's end, where it forks from the known prefixes, and the latest of a reply. *Spare* ones
lie at even intervals, are evicted sooner, and become kept on their first hit. Of a prompt's own, those in its
middle go first, since prompts share a system prompt at the start, or all but a question at the end.

Some templates repeat reasoning through a loop of tool calls, and drop all of it at the next user message. That prompt
resumes from the loop's first, whose snapshot is therefore handed from turn to turn as their *anchor*.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from soar.runtime.cache.allocation import Allocation, common_length
from soar.runtime.cache.prefixes import Prefix
from soar.runtime.cache.slots import Slot, SlotPool, Turn
from soar.runtime.cache.spec import PAGE_TOKENS, pages_for

SNAPSHOT_INTERVAL = 4 * PAGE_TOKENS
PROMPT_MARGIN = 16  # the tokens at a prompt's end that a chat's next turn may render differently
START_WEIGHT = 4  # the spare snapshots that a long prompt retains at its start, for each at its end
SNAPSHOT_SHARE = 1 / 8  # of the slots, that sequences leave to prefix caching however many wait


@dataclass(slots=True)
class HeldSlots:
    """The slots of one sequence."""

    own: Slot  # that its last page names
    end: int  # the pages that name a slot
    snapshots: dict[int, Slot] = field(default_factory=dict)  # that it may yet read or write, by their tokens
    turn: Turn = field(default_factory=Turn)
    spares: dict[Slot, int] = field(default_factory=dict)  # that its prompt has left, and the `_depth` of each


class StateGroup:
    """The convolutions and recurrences of a model. `CacheManager` says what its methods do."""

    def __init__(self, pool: SlotPool, reach: int, prefix_caching: bool) -> None:
        """`reach` is the most earlier tokens that a convolution reads."""
        self.pool, self._prefix_caching = pool, prefix_caching
        self._reach = max(reach, 1)  # a recurrence reads the slot of the token before
        self.max_sequences = sequences_in(pool.slots, prefix_caching)
        self.unwritten: set[Slot] = set()  # snapshots that the step being scheduled may write, and so cannot read

    @property
    def usage(self) -> float:
        return self.pool.sequences / self.max_sequences

    @property
    def has_room(self) -> bool:
        """Whether one more sequence can have a slot."""
        return self.pool.free > 0 and self.pool.sequences < self.max_sequences

    def find(self, prefixes: list[Prefix], tokens: int) -> int:
        """Returns the tokens of the latest snapshot, up to so many."""
        pages = tokens // PAGE_TOKENS
        while pages and not prefixes[pages - 1].snapshot:
            pages -= 1
        return pages * PAGE_TOKENS

    def blocks_to_attach(self, allocation: Allocation, prefixes: list[Prefix], hit: int) -> int:
        return 0

    def first_room(self, allocation: Allocation, hit: int) -> int:
        """Returns room for one token. Each chunk reserves its own, so that a long prompt holds few snapshots."""
        return hit + 1

    def attach(self, allocation: Allocation, prefixes: list[Prefix], hit: int) -> None:
        pool, pages = self.pool, hit // PAGE_TOKENS
        snapshot = prefixes[-1].snapshot if hit else None
        if snapshot:
            pool.hold(snapshot)
            pool.refresh(snapshot)
        turn = self._next_turn(allocation, snapshot, hit) if snapshot else Turn()
        if snapshot and not pool.free:  # it was the last free slot, so the sequence goes on in it
            pool.forget(snapshot)
            held = HeldSlots(snapshot, pages + 1, {}, turn)
        else:
            held = HeldSlots(pool.take(), pages + 1, {hit: snapshot} if snapshot else {}, turn)
        pool.sequences += 1
        allocation.held[self] = held
        allocation.unsent.append(("state_slots", 0, [(snapshot or held.own).number] * pages + [held.own.number]))

    def capacity(self, allocation: Allocation) -> int:
        return allocation.held[self].end * PAGE_TOKENS

    def blocks_to_reserve(self, allocation: Allocation, tokens: int) -> int:
        return 0

    def reserve(self, allocation: Allocation, tokens: int) -> None:
        held, entries = allocation.held[self], []
        for page in range(held.end, pages_for(tokens)):
            if self._prefix_caching or allocation.is_kept:
                self._consider_snapshot(allocation, page * PAGE_TOKENS)
            entries.append(held.own.number)
        if entries:
            allocation.unsent.append(("state_slots", held.end, entries))
            held.end += len(entries)

    def adopt(self, allocation: Allocation, loan: Sequence[int]) -> None:
        """Records that the resident loop has carried the sequence's slot into a new page."""
        allocation.held[self].end += 1

    def commit(self, allocation: Allocation, index: int, prefix: Prefix) -> None:
        held, end = allocation.held[self], (index + 1) * PAGE_TOKENS
        if not (slot := held.snapshots.get(end)):
            return
        self.unwritten.add(slot)
        cached = self.pool.remember(slot, prefix)
        if end >= _prompt_end(allocation):
            slot.turn = held.turn
        if slot.is_spare:
            return
        if end < allocation.prompt_length:
            held.turn.prompt = cached
        else:
            self.pool.refresh(held.turn.reply, is_spare=True)
            held.turn.reply = cached

    def slide(self, allocation: Allocation, position: int) -> int:
        """Lets go of the snapshots that no run from a position on reads. Returns when the next will be one of them."""
        held = allocation.held[self]
        if passed := [end for end in held.snapshots if end + self._reach <= position]:
            for end in passed:
                self.pool.drop(held.snapshots.pop(end))
            if passed[0] < allocation.prompt_length:
                self._order_spares(held)
            self.pool.refresh(held.turn.prompt, held.turn.is_prompt_spare)  # after the reply's, which may be dropped
        return min(held.snapshots) + self._reach if held.snapshots else sys.maxsize

    def forget(self, prefix: Prefix) -> None:
        if prefix.snapshot:
            self.pool.forget(prefix.snapshot)

    def release(self, allocation: Allocation) -> None:
        held = allocation.held.pop(self)
        for slot in [*held.snapshots.values(), held.own]:
            self.pool.drop(slot)
        self.pool.sequences -= 1
        held.turn.tail_start = max(allocation.prompt_length - PROMPT_MARGIN, 0)
        held.turn.tail = allocation.tokens[held.turn.tail_start :]
        self.pool.refresh(held.turn.anchor)  # only now, so that it costs no waiting chat its latest snapshot
        self.pool.refresh(held.turn.reply)
        self.pool.refresh(held.turn.prompt, held.turn.is_prompt_spare)

    def _order_spares(self, held: HeldSlots) -> None:
        """Makes a prompt's spare snapshots the latest, with the deepest to be evicted first."""
        cached = [slot for slot in held.spares if slot.prefix and slot.is_spare]
        for slot in sorted(cached, key=held.spares.__getitem__, reverse=True):
            self.pool.refresh(slot, is_spare=True)

    def _next_turn(self, allocation: Allocation, snapshot: Slot, hit: int) -> Turn:
        """Returns the turn that resumes from a snapshot. If it continues a chat, what that has passed becomes spare."""
        turn = Turn(snapshot)
        if not (last := snapshot.turn):
            return turn
        repeated = common_length(last.tail, allocation.tokens[last.tail_start :])
        if last.tail and repeated >= min(len(last.tail), 2 * PROMPT_MARGIN):  # it has not dropped the reasoning
            turn.anchor = last.anchor or last.prompt
            turn.is_verbatim = repeated >= len(last.tail) - 1  # a template may have another end token
        if hit < _prompt_end(allocation):
            # A chat has moved on. No other prompt will leave the known prefixes here, or want the reply before.
            for passed in (last.prompt, last.reply, snapshot) if turn.anchor else (last.reply,):
                if passed is not turn.anchor:
                    self.pool.refresh(passed, is_spare=True)
            snapshot.turn, allocation.known_tokens = None, hit
        return turn

    def _consider_snapshot(self, allocation: Allocation, end: int) -> None:
        """Moves a sequence to another slot after so many tokens, if a snapshot there is wanted and has room."""
        prompt_end = _prompt_end(allocation)
        is_landmark = end == prompt_end or end == allocation.known_tokens < prompt_end
        if not is_landmark and end % SNAPSHOT_INTERVAL:
            return
        is_latest_of_reply = end >= max(allocation.prompt_length, len(allocation.tokens) - SNAPSHOT_INTERVAL)
        is_spare = not (is_landmark or is_latest_of_reply)
        if not (self.pool.has_room_for_spare if is_spare else self.pool.free):
            return
        held = allocation.held[self]
        if is_spare and end < allocation.prompt_length:
            depth, evicted = _depth(allocation, end), self.pool.next_evicted
            if evicted in held.spares and held.spares[evicted] <= depth:
                return
            held.spares[held.own] = depth
        held.snapshots[end], held.own.is_spare = held.own, is_spare
        held.own = self.pool.take()
        allocation.next_slide = min(allocation.next_slide, end + self._reach)
        if (index := end // PAGE_TOKENS - 1) < len(allocation.prefixes):  # its page was committed without it
            self.commit(allocation, index, allocation.prefixes[index])


def _prompt_end(allocation: Allocation) -> int:
    """Returns the last page end that a chat's next turn is sure to share."""
    return (allocation.prompt_length - PROMPT_MARGIN) // PAGE_TOKENS * PAGE_TOKENS


def _depth(allocation: Allocation, end: int) -> int:
    """Returns how far a position is from the ends of a prompt, near which others are likeliest to leave it."""
    return min(end, START_WEIGHT * (allocation.prompt_length - end))


def sequences_in(slots: int, prefix_caching: bool) -> int:
    """Returns how many sequences can run at once in so many slots."""
    return slots - int(SNAPSHOT_SHARE * slots) if prefix_caching else slots
