"""The layout of the memory that the host and the control kernel share, in 32-bit words.

The host sends commands. The device keeps an entry for each sequence in the loop, and writes the output of each step.
"""

from enum import IntEnum

from soar.runtime.cache.spec import PAGE_TOKENS

CONTROL = "control:1"  # the kernel's role in a plan. Its number goes up with any change to this layout.
MAX_ENTRIES = 256  # the most sequences in the loop
RING_STEPS = 256  # the most steps that the device runs ahead of the host
MAX_LENT = MAX_ENTRIES * RING_STEPS // PAGE_TOKENS  # the pages that those can fill
RING_COMMANDS = 2 * MAX_ENTRIES + MAX_LENT  # never too few, since a run fills and empties each entry at most once
MAX_CASES = 128
MAX_STEPS = 1 << 14  # of one run, whatever else goes wrong


class Signal(IntEnum):
    """A flag or a count in pinned memory. Each has one writer, and is 0 when a run starts."""

    POSTED = 0  # by the host: its commands so far
    READ = 1  # by the host: the steps that it is done with
    PAUSED = 2  # by the host: it wants control back
    PUBLISHED = 3  # by the device: the steps whose results are whole
    ENDED = 4  # by the device
    SAMPLES_FULLY = 5  # by the host, before the run: some sequence needs more stages than `sample`


class Command(IntEnum):
    """An element of the input ring."""

    KIND = 0
    SUBJECT = 1  # an entry. For a page that is lent, the words from here on are what goes into each block table.
    STATE_INDEX = 2  # the rest is an `Entry`, for a sequence that joins
    POSITION = 3
    LIMIT = 4


class Kind(IntEnum):
    """What a command asks for."""

    JOIN = 1
    CANCEL = 2
    LEND = 3


class Entry(IntEnum):
    """A sequence in the loop."""

    STATE_INDEX = 0  # of the sequence
    POSITION = 1  # of its last token, which the next step computes
    LIMIT = 2  # on its length; 0 for an empty entry


class Counter(IntEnum):
    """A count in device memory. Each is 0 when a run starts."""

    STEPS = 0
    COMMANDS = 1  # that have been applied
    FREE_PAGES = 2


class Case(IntEnum):
    """A bucket. A step runs the first that holds its rows and suits its longest context and its sampling."""

    ROWS = 0
    MIN_CONTEXT = 1
    SAMPLES_FULLY = 2


class Condition(IntEnum):
    """The handles that steer the graph, as `Device.record_loop` gives them. These have 64 bits."""

    AGAIN = 0
    CASE = 1
    FIRST_STAY = 2


class Output(IntEnum):
    """An element of the output ring, beside each row of a step's results."""

    ENTRY = 0
    PAGE = 1  # that the step took for it, as the first block table has it, or NO_PAGE


RECORDS = Signal, Command, Kind, Entry, Counter, Case, Condition, Output
NO_PAGE = -1
CONTROL_BUFFERS = (
    *("signals", "commands", "counts", "outputs", "counters", "entries", "free_list", "cases", "conditions"),
    *("step", "decode_spans", "logit_rows", "samples", "settings", "bans", "history", "block_tables"),
)


def control_buffers(has_states: bool) -> tuple[str, ...]:
    """Returns the buffers that the control kernel takes."""
    return *CONTROL_BUFFERS, *(["state_slots"] if has_states else [])


def command_words(tables: int) -> int:
    """Returns the size of an element of the input ring, for a model with so many block tables."""
    return max(len(Command), Command.SUBJECT + tables)


def control_numbers(tables: int) -> tuple[str, ...]:
    """Returns the sizes of the state that the control kernel takes after its buffers."""
    return "max_length", "max_pages", *(["table_words"] if tables > 1 else [])
