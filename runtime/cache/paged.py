"""Hands out the pages of the KV pool, and remembers what full pages hold so that later requests can share them."""

import sys
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from soar.runtime.cache.allocation import Allocation, common_length
from soar.runtime.cache.spec import PAGE_TOKENS, pages_for

# A page's content: the number of the prefix before it, and its own tokens. Keys compare in full, so a hash collision
# is harmless, and numbers are never reused, so a key cannot come to mean another prefix.
Prefix = int | str | None  # before a first page, the salt stands in for the number
PageKey = tuple[Prefix, tuple[int, ...]]


@dataclass(slots=True)
class BlockTable:
    """The pages of one sequence, in order."""

    pages: list[int]
    prefixes: list[Prefix]  # the salt, then the number of the prefix that each committed page ends


class PageHit(NamedTuple):
    """The start of a sequence that the pool holds. It is valid until the pool next changes."""

    tokens: int
    table: BlockTable  # of the full pages
    tail: int | None = None  # a part-filled page that follows them


class PagedGroup:
    """The layers whose KV lies in pages, with one block table a sequence. `CacheManager` says what its methods do."""

    def __init__(self, pages: int, prefix_caching: bool) -> None:
        self.pages, self._prefix_caching = pages, prefix_caching
        self.max_tokens = pages * PAGE_TOKENS
        self._holders = [0] * pages
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, held by nobody; the next to be evicted first
        self._cached: dict[PageKey, tuple[int, int]] = {}  # the page, and the number of the prefix that it ends
        self._keys: dict[int, PageKey] = {}
        self._numbers = count()

    @property
    def free_pages(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def usage(self) -> float:
        return 1 - self.free_pages / self.pages

    def find(self, allocation: Allocation, limit: int) -> PageHit:
        limit = limit if self._prefix_caching or allocation.is_kept else 0
        table = BlockTable([], [allocation.salt])
        for index in range(limit // PAGE_TOKENS):
            if not (found := self._cached.get(_key(table.prefixes[-1], allocation.tokens, index))):
                break
            table.pages.append(found[0])
            table.prefixes.append(found[1])
        full = len(table.pages) * PAGE_TOKENS
        key = allocation.bookmarks.get(self, ())
        has_tail = key in self._cached and key[0] == table.prefixes[-1]
        if has_tail and (shared := common_length(key[1], allocation.tokens[full:limit])):
            return PageHit(full + shared, table, self._cached[key][0])
        return PageHit(full, table)

    def can_admit(self, allocation: Allocation, hit: PageHit) -> bool:
        in_use = sum(page not in self._idle for page in hit.table.pages)
        return pages_for(len(allocation.tokens)) - in_use <= self.free_pages

    def attach(self, allocation: Allocation, hit: PageHit) -> None:
        table = allocation.held[self] = hit.table
        if hit.tail is not None:
            self._forget(hit.tail)  # since it is about to be filled further
            table.pages.append(hit.tail)
        for page in table.pages:
            self._holders[page] += 1
            self._idle.pop(page, None)
        allocation.unsent.append(("block_tables", 0, table.pages.copy()))

    def reserve(self, allocation: Allocation, tokens: int) -> int:
        """Returns the allocation's capacity."""
        pages = allocation.held[self].pages
        if tokens > len(pages) * PAGE_TOKENS and (new := self.take_pages(pages_for(tokens) - len(pages))):
            allocation.unsent.append(("block_tables", len(pages), new))
            pages += new
        return len(pages) * PAGE_TOKENS

    def commit(self, allocation: Allocation, computed: int) -> int:
        """Caches the pages that have become full, and returns the tokens that fill the next."""
        if not (self._prefix_caching or allocation.is_kept):
            return sys.maxsize
        table = allocation.held[self]
        for index in range(len(table.prefixes) - 1, min(computed, len(allocation.tokens)) // PAGE_TOKENS):
            key = _key(table.prefixes[-1], allocation.tokens, index)
            table.prefixes.append(self._remember(key, table.pages[index]))
        return len(table.prefixes) * PAGE_TOKENS

    def release(self, allocation: Allocation, computed: int, keep_cached: bool) -> None:
        table = allocation.held.pop(self)
        if not keep_cached:
            for page in table.pages:
                self._forget(page)
        elif allocation.is_kept:
            self._cache_tail(allocation, table, computed)
        self.drop_pages(reversed(table.pages))  # a prefix then outlasts its continuations

    def forget_idle(self) -> None:
        for page in self._idle:
            self._forget(page)
        self._blank += self._idle
        self._idle.clear()

    def take_pages(self, most: int) -> list[int]:
        return [self._take() for _ in range(min(most, self.free_pages))]

    def drop_pages(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page] == 0 and page in self._keys:
                self._idle[page] = None
            elif self._holders[page] == 0:
                self._blank.append(page)

    def _cache_tail(self, allocation: Allocation, table: BlockTable, computed: int) -> None:
        """Caches a part-filled page. Its key is too short for a search to find, so only the bookmark leads to it."""
        full = len(table.prefixes) - 1
        if tokens := tuple(allocation.tokens[full * PAGE_TOKENS : computed]):
            assert len(tokens) < PAGE_TOKENS, "its full pages have been committed"
            key = table.prefixes[-1], tokens
            self._remember(key, table.pages[full])
            allocation.bookmarks = {**allocation.bookmarks, self: key}  # a new dict, since forks share the old

    def _remember(self, key: PageKey, page: int) -> int:
        """Returns the number of the prefix that the page ends. If another page has the same content, that one stays."""
        if key not in self._cached:
            self._cached[key] = page, next(self._numbers)
            self._keys[page] = key
        return self._cached[key][1]

    def _take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            self._forget(page)
        self._holders[page] = 1
        return page

    def _forget(self, page: int) -> None:
        if page in self._keys:
            del self._cached[self._keys.pop(page)]


def _key(prefix: Prefix, tokens: list[int], index: int) -> PageKey:
    return prefix, tuple(tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
