"""How the layers of a model share the KV pool.

The pool is a run of equal blocks. Each layer belongs to one block table, and a block holds 64 tokens of all the layers
of whichever table has it now. So what a sliding window gives back can serve any other layer.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from soar.runtime.cache.spec import PAGE_TOKENS, CacheSpec, pages_for

MOST_PAGES = 2**31 // PAGE_TOKENS  # of a sequence, whose positions have 32 bits


class Table(NamedTuple):
    """What the engine knows of a block table."""

    window: int | None = None  # it keeps the pages of this many of the latest tokens, or else all
    stride: int = 1  # an entry is a block's number times this, since kernels count in their own layer's pages

    def first_page(self, position: int) -> int:
        """Returns the index of the earliest page that the token at a position attends to."""
        return max(position - self.window + 1, 0) // PAGE_TOKENS if self.window else 0

    @property
    def most_pages(self) -> int:
        """The pages that let a sequence go on for ever. They span a token more than the window, as the host lags."""
        return pages_for(self.window) + 1 if self.window else MOST_PAGES


ONE_TABLE = (Table(),)
NO_ATTENTION = (Table(window=1),)  # its pages have no bytes, and are given back as soon as they are full


def table_array(name: str, table: int | None) -> str:
    """Returns the name in the device's state of a table's `block_tables` or `slots`."""
    return f"{name}:{table}" if table else name


def blocks_needed(tables: Sequence[Table], tokens: int) -> int:
    """Returns the blocks with which a sequence can grow to so many tokens."""
    return sum(min(pages_for(tokens), table.most_pages) for table in tables)


class _Place(NamedTuple):
    """Where a layer lies. The pool is cut into lanes, each with an equal part of every block, one after another."""

    lane_start: int  # the bytes of a block that are in earlier lanes
    lane_bytes: int  # and in this one
    offset: int = 0  # of the layer's page within those


class PoolLayout:
    """The tables of a model, and each layer's place in the pool. A page of the pool is a block for each table."""

    def __init__(self, specs: Sequence[CacheSpec]) -> None:
        self._specs = specs
        members = {spec.table: spec for spec in specs if spec.table is not None}  # one of each table
        if len(members) > 1:
            lane_bytes = math.lcm(*(spec.page_bytes for spec in specs))
            self.tables = tuple(
                Table(each.window, lane_bytes // each.page_bytes) for _, each in sorted(members.items())
            )
            self._places = _in_shared_lanes(specs, lane_bytes)
        else:
            self.tables = (Table(members[0].window),) if members else ONE_TABLE if specs else NO_ATTENTION
            self._places = _in_own_lanes(specs)
        self.block_bytes = max((place.lane_start + place.lane_bytes for place in self._places), default=0)
        self.page_bytes = len(self.tables) * self.block_bytes

    @property
    def max_pages(self) -> int:
        """The most pages in a pool of which kernels can reach every block."""
        blocks = (spec.max_pages // self.tables[spec.table or 0].stride for spec in self._specs)
        return min(blocks, default=MOST_PAGES) // len(self.tables)

    def extents(self, pages: int) -> list[tuple[int, int]]:
        """Returns the offset and the bytes of each layer's buffer. Those of different tables overlap."""
        blocks = pages * len(self.tables)
        return [(blocks * start + offset, blocks * nbytes - offset) for start, nbytes, offset in self._places]

    def pages_needed(self, sequences: int, tokens: int) -> int:
        """Returns the pages of a pool in which so many sequences can grow to so many tokens."""
        return -(-sequences * blocks_needed(self.tables, tokens) // len(self.tables))


def _in_own_lanes(specs: Sequence[CacheSpec]) -> list[_Place]:
    places, filled = [], 0
    for spec in specs:
        places.append(_Place(filled, spec.page_bytes))
        filled += spec.page_bytes
    return places


def _in_shared_lanes(specs: Sequence[CacheSpec], lane_bytes: int) -> list[_Place]:
    """Places each table's layers from the start of the block. Those of a table have pages of one size."""
    places, filled = [], Counter[int | None]()
    for spec in specs:
        offset = filled[spec.table] % lane_bytes
        places.append(_Place(filled[spec.table] - offset, lane_bytes, offset))
        filled[spec.table] += spec.page_bytes
    return places
