"""Joins the programs of a round into one graph, when it is first wanted."""

from soar.runtime.artifact.plan import Program
from soar.runtime.backends.device import Action, Device, run_all
from soar.runtime.backends.launcher import Launcher

MOST_GRAPHS = 32  # each takes the driver's memory, and buckets, draft lengths and sampling stages combine in many ways


class RoundGraphs:
    """The graphs that have run most lately."""

    def __init__(self, device: Device, eager: bool) -> None:
        self._device, self._eager = device, eager
        self._launches: dict[int, list[Action]] = {}  # by the identity of their program
        self._graphs: dict[tuple[int, ...], Action] = {}  # the latest last

    def replay(self, programs: list[tuple[Launcher, Program]]) -> None:
        if self._eager or not programs:
            run_all(self._bound(programs))
            return
        key = tuple([id(program) for _, program in programs])
        self._graphs[key] = graph = self._graphs.pop(key, None) or self._device.record(self._bound(programs))
        graph()
        if len(self._graphs) > MOST_GRAPHS:
            self._device.discard(self._graphs.pop(next(iter(self._graphs))))

    def _bound(self, programs: list[tuple[Launcher, Program]]) -> list[Action]:
        for launcher, program in programs:
            if id(program) not in self._launches:
                self._launches[id(program)] = launcher.bind_program(program)
        return [launch for _, program in programs for launch in self._launches[id(program)]]
