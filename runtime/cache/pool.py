"""Hands out the blocks of the KV pool. Pages that nobody holds stay cached until their blocks are needed."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from soar.runtime.cache.prefixes import Prefix, PrefixTree


@dataclass(eq=False, slots=True)
class Page:
    """64 tokens in the layers of one group."""

    group: object
    blocks: Sequence[int]  # one for each of the group's tables
    holders: int = 1
    prefix: Prefix | None = None  # that it ends, while it is cached


class BlockPool:
    """The one store of blocks that all groups draw on, and so one order in which their pages are evicted."""

    def __init__(self, blocks: int, prefixes: PrefixTree) -> None:
        self.blocks, self._prefixes = blocks, prefixes
        self.free = blocks  # blank, or in idle pages
        self._blank = list(reversed(range(blocks)))
        self._idle: OrderedDict[Page, None] = OrderedDict()  # cached, held by nobody; the next to be evicted first

    def take(self, count: int) -> list[int]:
        """Returns so many blocks, which must be free."""
        blank = self._blank
        while len(blank) < count:
            self.forget(next(iter(self._idle)))
        self.free -= count
        return [blank.pop() for _ in range(count)]

    def put_back(self, blocks: Sequence[int]) -> None:
        self._blank += blocks
        self.free += len(blocks)

    def hold(self, pages: Iterable[Page]) -> None:
        """Adds a holder to each of some cached pages."""
        for page in pages:
            if not page.holders:
                del self._idle[page]
                self.free -= len(page.blocks)
            page.holders += 1

    def drop(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.holders -= 1
            if page.holders:
                continue
            self.free += len(page.blocks)
            if page.prefix:
                self._idle[page] = None
            else:
                self._blank += page.blocks

    def refresh(self, pages: Iterable[Page]) -> None:
        """Makes those of the pages that are idle the last to be evicted."""
        for page in pages:
            if page in self._idle:
                self._idle.move_to_end(page)

    def remember(self, page: Page, prefix: Prefix) -> None:
        """Caches a page as the end of a prefix. If another of its group has the same content, that one stays."""
        if prefix.pages.setdefault(page.group, page) is page:
            page.prefix = prefix
            prefix.uses += 1

    def forget(self, page: Page) -> None:
        """Takes a cached page out of the prefix cache. Those that hold it keep it."""
        assert page.prefix
        del page.prefix.pages[page.group]
        self._prefixes.drop(page.prefix)
        page.prefix = None
        if not page.holders:
            del self._idle[page]
            self._blank += page.blocks

    def forget_idle(self) -> None:
        for page in list(self._idle):
            self.forget(page)
