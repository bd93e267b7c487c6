"""The host's ends of the two rings: commands go in, and steps come out.

Each side writes elements first and their count after, so the other never sees half of one. The device has a fence for
that, and x86-64 keeps the host's loads and stores in order.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from soar.runtime.artifact.state import RESULT_WORDS, StateLayout
from soar.runtime.backends.device import Action, Buffer, Device, shared_words
from soar.runtime.engine.resident import layout
from soar.runtime.engine.resident.layout import MAX_ENTRIES, RING_COMMANDS, Signal


class LoopCase(NamedTuple):
    """The launches of a whole decode step, and the batches that they suit."""

    rows: int
    min_context: int
    samples_fully: bool
    launches: list[Action]


class Rings:
    """The loop as a graph on the device, and the memory through which the host steers and reads it."""

    def __init__(
        self,
        device: Device,
        control: Any,
        state: Mapping[str, Buffer],
        limits: StateLayout,
        bind_cases: Callable[[Buffer], list[LoopCase]],
        overlaps: bool = False,
    ) -> None:
        """`bind_cases` gives the cases in the order of `Case`, with their results going to a buffer."""
        self._device, self._buffers, self.length = device, dict(state), layout.RING_STEPS
        tables = len(limits.tables)
        self._signals = self._share("signals", len(Signal))
        self._commands = self._share("commands", RING_COMMANDS, layout.command_words(tables))
        self._counts = self._share("counts", self.length)
        self._outputs = self._share("outputs", self.length, MAX_ENTRIES, len(layout.Output))
        self._results = self._share("results", self.length, MAX_ENTRIES, RESULT_WORDS)
        self._zeros = self._share("zeros", MAX_ENTRIES * len(layout.Entry) + len(layout.Counter))
        cases = bind_cases(self._buffers["results"])
        self.max_entries = min(cases[-1].rows, MAX_ENTRIES)
        self._allocate(cases, tables)
        values = [self._buffers[name].address for name in layout.control_buffers(limits.has_states)]
        values += *(limits.numbers[name] for name in layout.control_numbers(tables)), self.length, layout.MAX_STEPS
        steps = [[*each.launches, device.bind(control, 1, [*values, i], overlaps)] for i, each in enumerate(cases)]
        self._loop = device.record_loop(device.bind(control, 1, [*values, layout.MAX_CASES]), steps)
        device.upload(self._buffers["conditions"].address, np.array(self._loop.conditions, np.uint64))

    def _share(self, name: str, *shape: int) -> np.ndarray:
        words, self._buffers[name] = shared_words(self._device, *shape)
        words.fill(0)
        return words

    def _allocate(self, cases: list[LoopCase], tables: int) -> None:
        table = np.zeros((layout.MAX_CASES, len(layout.Case)), np.int32)
        table[: len(cases)] = [(each.rows, each.min_context, each.samples_fully) for each in cases]
        sizes = {"cases": table.nbytes, "free_list": 4 * layout.MAX_LENT * tables, "entries": self._zeros.nbytes}
        sizes["conditions"] = 8 * (layout.Condition.FIRST_STAY + len(cases))
        self._buffers |= {name: self._device.allocate(nbytes) for name, nbytes in sizes.items()}
        self._device.upload(self._buffers["cases"].address, table)
        # The counters follow the entries, so that one copy clears both.
        counters = self._buffers["entries"].address + 4 * MAX_ENTRIES * len(layout.Entry)
        self._buffers["counters"] = Buffer(counters, 4 * len(layout.Counter))

    def start(self, commands: Sequence[Sequence[int]], samples_fully: bool) -> None:
        """Queues a run of the loop. The one before must have ended."""
        self._signals[:] = 0
        self._signals[Signal.SAMPLES_FULLY] = samples_fully
        self.post(commands)
        self._device.upload(self._buffers["entries"].address, self._zeros)
        self._loop.start()

    def post(self, commands: Sequence[Sequence[int]]) -> None:
        posted = int(self._signals[Signal.POSTED])
        for number, command in enumerate(commands, posted):
            self._commands[number % RING_COMMANDS, : len(command)] = command
        self._signals[Signal.POSTED] = posted + len(commands)

    def pause(self) -> None:
        """Has the loop end after the step that is running."""
        self._signals[Signal.PAUSED] = 1

    @property
    def has_ended(self) -> bool:
        """Whether the run has ended. Once it has, `steps` gives all that are left."""
        return bool(self._signals[Signal.ENDED])

    @property
    def published(self) -> int:
        """The steps of the latest run so far."""
        return int(self._signals[Signal.PUBLISHED])

    def wait(self) -> None:
        """Waits until there is a step to read, or the loop has ended."""
        self._loop.wait(lambda: self.has_ended or self.published > self._signals[Signal.READ])

    def steps(self) -> Iterator[tuple[list[list[int]], np.ndarray]]:
        """Yields the outputs and results of each unread step, which are valid until the next is asked for."""
        for step in range(self._signals[Signal.READ], self.published):
            index = step % self.length
            count = self._counts[index]
            yield self._outputs[index, :count].tolist(), self._results[index, :count]
            self._signals[Signal.READ] = step + 1
