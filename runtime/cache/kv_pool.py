"""Hands out the pages of the KV pool, and remembers what full pages hold so that later requests can share them."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import count

from soar.runtime.cache.spec import PAGE_TOKENS, pages_for
from soar.runtime.engine.sequence import PageKey, Prefix, Sequence, common_length


class KVPool:
    def __init__(self, pages: int, caching: bool) -> None:
        self.pages, self._caching = pages, caching
        self._holders = [0] * pages
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, held by nobody; the next to be evicted first
        self._cached: dict[PageKey, tuple[int, int]] = {}  # the page, and the number of the prefix that it ends
        self._keys: dict[int, PageKey] = {}
        self._numbers = count()

    @property
    def free_pages(self) -> int:
        return len(self._blank) + len(self._idle)

    def admit(self, sequence: Sequence, reusable: int) -> bool:
        """Gives a sequence pages for all its tokens, or none. Up to `reusable` tokens may come from the cache."""
        reusable = reusable if self._caching or sequence.keeps_kv else 0
        hits = self._longest_prefix(sequence, reusable // PAGE_TOKENS)
        needed = pages_for(len(sequence.tokens)) - len(hits)
        if needed + sum(page in self._idle for page, _ in hits) > self.free_pages:
            return False
        for page, prefix in hits:
            self._holders[page] += 1
            self._idle.pop(page, None)
            sequence.pages.append(page)
            sequence.prefixes.append(prefix)
        sequence.computed = len(hits) * PAGE_TOKENS
        self._resume_last_page(sequence, reusable)
        self.cover(sequence, len(sequence.tokens))
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Gives a sequence one more page, if there is one."""
        if self.free_pages:
            sequence.pages.append(self._take())
            return True
        return False

    def cover(self, sequence: Sequence, tokens: int) -> int:
        """Grows a sequence to hold so many tokens, as far as pages are free. Returns how many of them it holds."""
        while len(sequence.pages) * PAGE_TOKENS < tokens and self.grow(sequence):
            pass
        return min(tokens, len(sequence.pages) * PAGE_TOKENS)

    def lend(self, most: int) -> list[int]:
        """Free pages for the resident loop to hand out. Each comes back, or becomes a sequence's."""
        return [self._take() for _ in range(min(most, self.free_pages))]

    def take_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] = 0
            self._blank.append(page)

    def publish(self, sequence: Sequence) -> None:
        """Caches the pages that have become full. Steps run in order, so it is enough that their step was scheduled."""
        known = min(sequence.computed, len(sequence.tokens)) if self._caching or sequence.keeps_kv else 0
        for index in range(len(sequence.prefixes), known // PAGE_TOKENS):
            key = _key(_prefix(sequence), sequence.tokens, index)
            sequence.prefixes.append(self._remember(key, sequence.pages[index]))

    def release(self, sequence: Sequence, keep_cached: bool = True) -> None:
        if sequence.keeps_kv and keep_cached:
            self._leave_last_page(sequence)
        for page in reversed(sequence.pages):  # a prefix then outlasts its continuations
            if not keep_cached:
                self._forget(page)
            self._holders[page] -= 1
            if self._holders[page] == 0 and page in self._keys:
                self._idle[page] = None
            elif self._holders[page] == 0:
                self._blank.append(page)
        sequence.pages, sequence.prefixes, sequence.computed, sequence.sent_pages = [], [], 0, 0

    def forget_idle(self) -> None:
        """Empties the cache of every page that no sequence holds."""
        for page in self._idle:
            self._forget(page)
        self._blank += self._idle
        self._idle.clear()

    def _leave_last_page(self, sequence: Sequence) -> None:
        """Caches a part-filled page. Its key is too short for any search to find, so nobody comes to share it."""
        full = len(sequence.prefixes)
        if tokens := tuple(sequence.tokens[full * PAGE_TOKENS : sequence.computed]):
            assert len(tokens) < PAGE_TOKENS, "its full pages have been published"
            sequence.last_page = _prefix(sequence), tokens
            self._remember(sequence.last_page, sequence.pages[full])

    def _resume_last_page(self, sequence: Sequence, reusable: int) -> None:
        """Takes that page out of the cache to go on filling it, if it is still there and its start still fits."""
        key = sequence.last_page
        if key is None or key not in self._cached or key[0] != _prefix(sequence):
            return
        if shared := common_length(key[1], sequence.tokens[sequence.computed : reusable]):
            page, _ = self._cached[key]
            self._forget(page)
            del self._idle[page]
            self._holders[page] = 1
            sequence.pages.append(page)
            sequence.computed += shared

    def _remember(self, key: PageKey, page: int) -> int:
        """The number of the prefix that the page ends. If another page has the same content, that one stays."""
        if key not in self._cached:
            self._cached[key], self._keys[page] = (page, next(self._numbers)), key
        return self._cached[key][1]

    def _longest_prefix(self, sequence: Sequence, most: int) -> list[tuple[int, int]]:
        hits: list[tuple[int, int]] = []
        while len(hits) < most and (
            hit := self._cached.get(_key(hits[-1][1] if hits else sequence.salt, sequence.tokens, len(hits)))
        ):
            hits.append(hit)
        return hits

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


def _prefix(sequence: Sequence) -> Prefix:
    return sequence.prefixes[-1] if sequence.prefixes else sequence.salt


def _key(prefix: Prefix, tokens: list[int], index: int) -> PageKey:
    return prefix, tuple(tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
