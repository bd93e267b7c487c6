"""The host's account of one run of the loop: who has which seat, and which pages are lent."""

from soar.runtime.cache.kv_pool import KVPool
from soar.runtime.cache.spec import pages_for
from soar.runtime.engine.messages import Place
from soar.runtime.engine.resident.layout import MAX_LENT, NO_PAGE, Kind
from soar.runtime.engine.resident.rings import Rings
from soar.runtime.engine.sequence import Sequence


class Seating:
    def __init__(self, rings: Rings, pool: KVPool, sequences: list[Sequence]) -> None:
        """Starts the run. It queues behind any step in flight, whose tokens the device knows already."""
        self._rings, self._pool = rings, pool
        # Attention should start on the longest contexts. All grow by one token a turn, so this order lasts.
        self._sequences = sorted(sequences, key=lambda each: -each.computed)
        self._seats = {sequence: seat for seat, sequence in enumerate(self._sequences)}  # of those that still run
        self.lent: set[int] = set()  # and not yet seen in a turn
        joins = [(Kind.JOIN, seat, each.row, each.computed, each.max_length) for each, seat in self._seats.items()]
        rings.start([*joins, *self._loans()], any(each.stages != {"draw"} for each in sequences))

    def cancel(self, sequence: Sequence) -> None:
        """Its pages may be lent straight away, since the device obeys orders in turn."""
        if sequence in self._seats:
            self._rings.post([(Kind.CANCEL, self._seats.pop(sequence))])
        if not self._seats:
            self.take_back_pages()

    def lend_pages(self) -> None:
        self._rings.post(self._loans())

    def _loans(self) -> list[tuple[int, int]]:
        """As many pages as the device can fill before it needs the host anyway."""
        ahead = self._rings.length
        wanted = sum(
            pages_for(min(each.computed + ahead, each.max_length - 1)) - len(each.pages) for each in self._seats
        )
        pages = self._pool.lend(min(wanted, MAX_LENT) - len(self.lent))
        self.lent.update(pages)
        return [(Kind.LEND, page) for page in pages]

    def take_back_pages(self) -> None:
        """Whatever uses them next is queued behind the loop."""
        self._pool.take_back(self.lent)
        self.lent.clear()

    def follow(self, roster: list[list[int]]) -> list[Place]:
        """Does to the sequences what the scheduler would have done for this turn, and returns its draws."""
        draws = []
        for seat, page in roster:
            sequence = self._sequences[seat]
            if sequence.row >= 0:
                sequence.computed += 1
                sequence.in_flight += 1
            else:  # it ended or restarted before the device heard of it
                sequence.void_draws += 1
            if page != NO_PAGE and self._seats:
                self._assign(page, sequence)
            draws.append((sequence, sequence.computed))
        return draws

    def _assign(self, page: int, sequence: Sequence) -> None:
        self.lent.remove(page)
        if sequence.row >= 0:
            sequence.pages.append(page)
            sequence.sent_pages += 1
        else:
            self._pool.take_back([page])
