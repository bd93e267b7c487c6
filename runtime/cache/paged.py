"""Keeps the pages that a sequence holds in one kind of attention layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from soar.runtime.cache.allocation import Allocation
from soar.runtime.cache.layout import Table, table_array
from soar.runtime.cache.pool import BlockPool, Page
from soar.runtime.cache.prefixes import Prefix
from soar.runtime.cache.spec import PAGE_TOKENS, pages_for


@dataclass(slots=True)
class HeldPages:
    """The pages of one sequence, in order. The device's entries before them are stale, and no kernel reads those."""

    first: int  # the index of the earliest in the sequence
    pages: list[Page]
    hit: list[Page]  # that it resumed from, the last first. A window moves on, but others may share the same prefix.

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class PagedGroup:
    """The block tables that have the same window, or none. `CacheManager` says what its methods do."""

    def __init__(self, pool: BlockPool, tables: dict[int, Table]) -> None:
        """`tables` are given by number."""
        self._pool, self.numbers = pool, list(tables)
        self._table = tables[self.numbers[0]]  # as to the window, it speaks for all
        self._arrays = [(table_array("block_tables", number), table.stride) for number, table in tables.items()]

    def find(self, prefixes: list[Prefix], tokens: int) -> int:
        """Returns the most tokens, up to so many, for which all the pages that the next attends to are cached."""
        index, first = pages_for(tokens), self._table.first_page(tokens)
        while index > first:
            index -= 1
            if self not in prefixes[index].pages:
                tokens = index * PAGE_TOKENS
                first = self._table.first_page(tokens)
        return tokens

    def blocks_to_attach(self, allocation: Allocation, prefixes: list[Prefix], hit: int) -> int:
        first = self._table.first_page(hit)
        in_use = sum(prefix.pages[self].holders > 0 for prefix in prefixes[first:])
        return (pages_for(self.first_room(allocation, hit)) - first - in_use) * len(self.numbers)

    def first_room(self, allocation: Allocation, hit: int) -> int:
        """Returns the tokens that an allocation needs room for when it is admitted. A window can slide to the rest."""
        return min(len(allocation.tokens), (self._table.first_page(hit) + self._table.most_pages) * PAGE_TOKENS)

    def attach(self, allocation: Allocation, prefixes: list[Prefix], hit: int) -> None:
        first = self._table.first_page(hit)
        pages = [prefix.pages[self] for prefix in prefixes[first:]]
        self._pool.hold(pages)
        if hit % PAGE_TOKENS:
            self._pool.forget(pages[-1])  # since it is about to be filled further
        allocation.held[self] = HeldPages(first, pages, pages[::-1])
        for column, (array, stride) in enumerate(self._arrays):
            allocation.unsent.append((array, first, [page.blocks[column] * stride for page in pages]))

    def capacity(self, allocation: Allocation) -> int:
        return allocation.held[self].end * PAGE_TOKENS

    def blocks_to_reserve(self, allocation: Allocation, tokens: int) -> int:
        return max(pages_for(tokens) - allocation.held[self].end, 0) * len(self.numbers)

    def reserve(self, allocation: Allocation, tokens: int) -> None:
        held, width = allocation.held[self], len(self.numbers)
        if not (blocks := self._pool.take(self.blocks_to_reserve(allocation, tokens))):
            return
        for column, (array, stride) in enumerate(self._arrays):
            allocation.unsent.append((array, held.end, [block * stride for block in blocks[column::width]]))
        held.pages += [Page(self, blocks[at : at + width]) for at in range(0, len(blocks), width)]

    def adopt(self, allocation: Allocation, loan: Sequence[int]) -> None:
        allocation.held[self].pages.append(Page(self, [loan[number] for number in self.numbers]))

    def commit(self, allocation: Allocation, index: int, prefix: Prefix) -> None:
        held = allocation.held[self]
        self._pool.remember(held.pages[index - held.first], prefix)

    def slide(self, allocation: Allocation, position: int) -> int:
        """Returns the position at which the next page will have left the window."""
        held = allocation.held[self]
        passed = self._table.first_page(position) - held.first
        self._pool.drop(held.pages[:passed])
        self._pool.refresh(held.hit)
        del held.pages[:passed]
        held.first += passed
        assert self._table.window
        return (held.first + 1) * PAGE_TOKENS + self._table.window - 1

    def forget(self, prefix: Prefix) -> None:
        if self in prefix.pages:
            self._pool.forget(prefix.pages[self])

    def release(self, allocation: Allocation) -> None:
        held = allocation.held.pop(self)
        self._pool.drop(reversed(held.pages))  # a prefix then outlasts its continuations
        self._pool.refresh(held.hit)
