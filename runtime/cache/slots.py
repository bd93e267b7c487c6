"""Hands out the state slots. Snapshots that nobody holds stay cached until their slots are needed."""

from collections import OrderedDict
from dataclasses import dataclass, field

from soar.runtime.cache.prefixes import Prefix, PrefixTree

KEPT_SHARE = 0.75  # of the room for snapshots. Up to this, spare ones are evicted before kept ones.


@dataclass(eq=False, slots=True)
class Slot:
    """One use of a state slot: first as a sequence's own, and then perhaps as a snapshot."""

    number: int
    holders: int = 1
    prefix: Prefix | None = None  # whose state it has, while it is cached
    is_spare: bool = False  # then it was taken only on the chance that some prompt forks near it
    turn: "Turn | None" = None  # that it is a snapshot of, until a later prompt continues that


@dataclass(slots=True)
class Turn:
    """The latest kept snapshots of a prompt and of its reply. Any may have been evicted since."""

    prompt: Slot | None = None
    reply: Slot | None = None
    anchor: Slot | None = None  # of an earlier prompt, since which every prompt has repeated the reply before it
    is_verbatim: bool = False  # whether its prompt repeats the whole reply before it, as the next then should
    tail_start: int = 0
    tail: list[int] = field(default_factory=list)  # once it has ended, its tokens from just before the reply

    @property
    def is_prompt_spare(self) -> bool:
        """Whether the next prompt should resume from the reply or the anchor, and not from between them."""
        return self.is_verbatim and self.reply is not None and self.prompt is not self.anchor


class SlotPool:
    """The one store of state slots, and the two orders in which snapshots are evicted."""

    def __init__(self, slots: int, prefixes: PrefixTree) -> None:
        self.slots, self._prefixes = slots, prefixes
        self.sequences = 0  # each of which owns a slot. The others are the room for snapshots.
        self._blank = list(reversed(range(slots)))
        self._kept: OrderedDict[Slot, None] = OrderedDict()  # cached, held by nobody; the next to be evicted first
        self._spare: OrderedDict[Slot, None] = OrderedDict()  # likewise

    @property
    def free(self) -> int:
        """The slots that are blank, or have a snapshot that nobody holds."""
        return len(self._blank) + len(self._kept) + len(self._spare)

    @property
    def snapshots(self) -> int:
        return self.slots - self.sequences - len(self._blank)

    @property
    def has_room_for_spare(self) -> bool:
        """Whether a spare snapshot would cost no kept one within its share, and leave half of the room free."""
        is_cheap = bool(self._blank or self._spare) or self._kept_exceed_share
        return is_cheap and 2 * self.free > self.slots - self.sequences

    @property
    def _kept_exceed_share(self) -> bool:
        return len(self._kept) > KEPT_SHARE * (self.slots - self.sequences)

    @property
    def next_evicted(self) -> Slot | None:
        """The snapshot that taking a slot would cost."""
        if self._blank:
            return None
        return next(iter(self._kept if self._kept_exceed_share or not self._spare else self._spare), None)

    def take(self) -> Slot:
        """Returns a slot, of which one must be free."""
        if evicted := self.next_evicted:
            self.forget(evicted)
        return Slot(self._blank.pop())

    def hold(self, slot: Slot) -> None:
        """Adds a holder to a cached snapshot."""
        if not slot.holders:
            del self._queue_of(slot)[slot]
        slot.holders += 1

    def drop(self, slot: Slot) -> None:
        slot.holders -= 1
        if slot.holders:
            return
        if slot.prefix:
            self._queue_of(slot)[slot] = None
        else:
            self._blank.append(slot.number)

    def refresh(self, slot: Slot | None, is_spare: bool = False) -> None:
        """Makes a snapshot the last to be evicted of the kept ones, or of the spare, if it is still cached."""
        if slot and slot.prefix:
            self.hold(slot)
            slot.is_spare = is_spare
            self.drop(slot)

    def remember(self, slot: Slot, prefix: Prefix) -> Slot:
        """Caches a snapshot as the state after a prefix. If that has one already, it stays, and is returned."""
        if prefix.snapshot is None:
            prefix.snapshot, slot.prefix = slot, prefix
            prefix.uses += 1
        self.refresh(prefix.snapshot, slot.is_spare and prefix.snapshot.is_spare)
        return prefix.snapshot

    def forget(self, slot: Slot) -> None:
        """Takes a cached snapshot out of the prefix cache. Those that hold it keep it."""
        assert slot.prefix
        self.hold(slot)
        slot.prefix.snapshot = None
        self._prefixes.drop(slot.prefix)
        slot.prefix = None
        self.drop(slot)

    def forget_idle(self) -> None:
        for slot in [*self._kept, *self._spare]:
            self.forget(slot)

    def _queue_of(self, slot: Slot) -> OrderedDict[Slot, None]:
        return self._spare if slot.is_spare else self._kept
