"""The layout of the memory that the host and the control kernel share, in 32-bit words.

A turn is one decode step of the loop, a seat is a sequence's place in it, and an order is a command from the host.
"""

from enum import IntEnum

from soar.runtime.artifact.state import DECODE_SPANS, SAMPLES
from soar.runtime.cache.spec import BLOCK_TABLES, PAGE_TOKENS

CONTROL = "control:1"  # the kernel's role in a plan. Its number goes up with any change to this file.
SEATS = 256  # the most sequences in the loop
RING_TURNS = 256  # the most turns that the device runs ahead of the host
MAX_LENT = SEATS * RING_TURNS // PAGE_TOKENS  # the pages that those can fill
RING_ORDERS = 2 * SEATS + MAX_LENT  # never too few, since a run fills and empties each seat at most once
MAX_CASES = 128
MAX_TURNS = 1 << 14  # of one run, whatever else goes wrong


class Signal(IntEnum):
    """A flag or a count in pinned memory. Each has one writer, and is 0 when a run starts."""

    POSTED = 0  # by the host: its orders so far
    READ = 1  # by the host: the turns that it is done with
    PAUSED = 2  # by the host: it wants control back
    PUBLISHED = 3  # by the device: the turns whose results are whole
    ENDED = 4  # by the device
    SAMPLES_FULLY = (
        5  # by the host, before the run: some sequence needs more of the sampler than its one required stage
    )


class Order(IntEnum):
    """An entry of the input ring."""

    KIND = 0
    SUBJECT = 1  # a seat, or the page that is lent
    ROW = 2  # the rest is a `Seat`, for one who joins
    POSITION = 3
    LIMIT = 4


class Kind(IntEnum):
    """What an order asks for."""

    JOIN = 1
    CANCEL = 2
    LEND = 3


class Seat(IntEnum):
    """A sequence in the device's queue."""

    ROW = 0  # the sequence's state index
    POSITION = 1  # of its last token, which the next turn computes
    LIMIT = 2  # on its length; 0 for an empty seat


class Counter(IntEnum):
    """A count in device memory. Each is 0 when a run starts."""

    TURNS = 0
    ORDERS = 1  # that have been obeyed
    FREE_PAGES = 2


class Case(IntEnum):
    """A bucket. A turn runs the first that holds its rows and suits its longest context and its sampling."""

    ROWS = 0
    MIN_CONTEXT = 1
    SAMPLES_FULLY = 2


class Condition(IntEnum):
    """The handles that steer the graph, as `Device.record_loop` gives them. These have 64 bits."""

    AGAIN = 0
    CASE = 1
    FIRST_STAY = 2


class Roster(IntEnum):
    """An entry of the output ring, beside each row of a turn's results."""

    SEAT = 0
    PAGE = 1  # that the turn took for it, or NO_PAGE


RECORDS = Signal, Order, Kind, Seat, Counter, Case, Condition, Roster
NO_PAGE = -1
CONTROL_BUFFERS = (
    *("signals", "orders", "counts", "rosters", "counters", "seats", "free_list", "cases", "conditions"),
    *("step", DECODE_SPANS, "logit_rows", SAMPLES, "settings", "bans", "history", BLOCK_TABLES),
)
