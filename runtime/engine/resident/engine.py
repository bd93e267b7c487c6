"""An engine that hands over to the device whenever every sequence only decodes."""

import operator
from typing import Any

from soar.runtime.cache.spec import pages_for
from soar.runtime.engine.core import Engine
from soar.runtime.engine.messages import Place, RunWait
from soar.runtime.engine.resident.rings import Rings
from soar.runtime.engine.resident.seating import Seating
from soar.runtime.engine.sequence import Sequence


class ResidentEngine(Engine):
    def __init__(self, rings: Rings, *arguments: Any) -> None:
        """The other arguments are those of `Engine`."""
        self.rings = rings
        super().__init__(*arguments)

    def reset(self) -> None:
        self.rings.pause()
        self.seating: Seating | None = None  # from the start of a run until the host has read its last turn
        super().reset()

    def close(self) -> None:
        if self.seating:
            self.rings.pause()
            self.seating = None
        super().close()

    @property
    def has_work(self) -> bool:
        return super().has_work or self.seating is not None

    def step(self, run_wait: RunWait = operator.call) -> list[Sequence]:
        """While the loop runs, it reads every turn that is ready, so a sequence may gain several tokens."""
        if self.seating is None and (decoding := self._for_the_device()):
            self.seating = Seating(self.rings, self.scheduler.pool, decoding)
        if self.seating is None:
            return super().step(run_wait)
        if self.scheduler.waiting:
            self.rings.pause()
        if self._in_flight and self._wait:  # the host's last step, which the loop is queued behind
            work, self._in_flight = self._in_flight, None
            return self._read(work.draws, run_wait(self._wait))
        return self._drain(self.seating, run_wait)

    def _for_the_device(self) -> list[Sequence]:
        """The sequences that have more to draw, unless the next step needs the host."""
        running = self.scheduler.running
        if self.scheduler.waiting or len(running) > self.rings.seats or not all(map(_only_decodes, running)):
            return []
        return [sequence for sequence in running if sequence.computed + 1 < sequence.max_length]

    def _drain(self, seating: Seating, run_wait: RunWait) -> list[Sequence]:
        run_wait(self.rings.wait)
        has_ended, advanced = self.rings.has_ended, []
        for roster, results in self.rings.turns():
            advanced += self._read(seating.follow(roster), results)
        if has_ended:
            seating.take_back_pages()
            self.seating = None
            super().step(run_wait)  # it admits or preempts, so that the next run does not end for the same reason
        else:
            seating.lend_pages()
        return list(dict.fromkeys(advanced))

    def _finish(self, sequence: Sequence, reason: str) -> None:
        if self.seating:
            self.seating.cancel(sequence)
        super()._finish(sequence, reason)

    def _restart(self, sequence: Sequence, unread: list[Place]) -> None:
        if self.seating:
            self.seating.cancel(sequence)
        super()._restart(sequence, unread)


def _only_decodes(sequence: Sequence) -> bool:
    """Its last token was drawn, is the only one left to compute, and needs no mask to follow it."""
    last = len(sequence.tokens) + sequence.in_flight - 1
    has_spare_page = len(sequence.pages) > pages_for(last)  # as it may after preemption. The device assumes none.
    return sequence.prompt_length <= last == sequence.computed and not (sequence.matcher or has_spare_page)
