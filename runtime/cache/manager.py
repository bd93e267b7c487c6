"""The engine's one view of the cache. It counts in tokens, and each group of layers turns those into its own units."""

import sys
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product

from soar.runtime.cache.allocation import Allocation, common_length
from soar.runtime.cache.layout import MOST_PAGES, Table, blocks_needed
from soar.runtime.cache.paged import PagedGroup
from soar.runtime.cache.pool import BlockPool
from soar.runtime.cache.prefixes import Parent, Prefix, PrefixKey, PrefixTree
from soar.runtime.cache.slots import SlotPool
from soar.runtime.cache.spec import PAGE_TOKENS, pages_for
from soar.runtime.cache.states import StateGroup

Loan = Sequence[int]  # a block for each table


class CacheManager:
    """Hands out room in each group of layers: blocks of one pool, or state slots. A token needs room in every group."""

    def __init__(
        self,
        pages: int,
        tables: Sequence[Table],
        prefix_caching: bool,
        slots: int = 0,
        reach: int = 0,
        lookahead: int = 0,
    ) -> None:
        """A model with states has `slots`, and its convolutions read up to `reach` earlier tokens.

        What a position holds may depend on `lookahead` later tokens, as an MTP head's KV does on the next. A page's
        key then has those too.
        """
        self.tables, self._prefix_caching, self._lookahead = tables, prefix_caching, lookahead
        self.prefixes = PrefixTree()
        self.pool = BlockPool(pages * len(tables), self.prefixes)
        by_window: dict[int | None, dict[int, Table]] = {}
        for number, table in enumerate(tables):
            by_window.setdefault(table.window, {})[number] = table
        self.groups: list[PagedGroup | StateGroup] = [PagedGroup(self.pool, each) for each in by_window.values()]
        self.sliding = [group for group, window in zip(self.groups, by_window, strict=True) if window]
        self.states = StateGroup(SlotPool(slots, self.prefixes), reach, prefix_caching) if slots else None
        if self.states:
            self.groups.append(self.states)
            self.sliding.append(self.states)
        self.pool_tokens = pages * PAGE_TOKENS  # that fit in every layer at once
        longest = bisect_right(_page_ends(0, MOST_PAGES), self.pool.blocks, key=partial(blocks_needed, tables))
        self.max_tokens = longest * PAGE_TOKENS  # of a sequence that is alone

    @property
    def usage(self) -> float:
        """The share of the pool that sequences hold."""
        return 1 - self.pool.free / self.pool.blocks

    def sequences_that_fit(self, tokens: int) -> int:
        """Returns how many sequences can grow to so many tokens at once."""
        return self.pool.blocks // blocks_needed(self.tables, tokens)

    def begin_step(self) -> None:
        """Hears that every chunk so far is in a queued step, so the next may read the snapshots that they write."""
        if self.states:
            self.states.unwritten.clear()

    def admit(self, allocation: Allocation, limit: int) -> int | None:
        """Gives an empty allocation room to compute its tokens, and returns its prefix hit; or None, with no room.

        The hit is the longest prefix, of at most `limit` tokens, from which every group can resume. A group with a
        window gets only as much as it must always have, and `reserve` adds to that. A hit on a snapshot that this
        step writes is worth a step's wait, so then it returns None too, and sets `awaits_hit`.
        """
        allocation.awaits_hit = False
        if self.states and not self.states.has_room:
            return None
        prefixes, hit = self._find(allocation, limit if self._prefix_caching or allocation.is_kept else 0)
        if self.states and hit and prefixes[-1].snapshot in self.states.unwritten:
            allocation.awaits_hit = True
            return None
        if sum(group.blocks_to_attach(allocation, prefixes, hit) for group in self.groups) > self.pool.free:
            return None
        allocation.prefixes = prefixes[: hit // PAGE_TOKENS]
        for prefix in allocation.prefixes:
            prefix.uses += 1
        for group in self.groups:  # all hold their hits before any evicts
            group.attach(allocation, prefixes, hit)
        for group in self.groups:
            group.reserve(allocation, group.first_room(allocation, hit))
        allocation.capacity = min(group.capacity(allocation) for group in self.groups)
        return hit

    def reserve(self, allocation: Allocation, tokens: int) -> int:
        """Makes room for so many tokens in all, as far as memory is free. Returns how many of them have room."""
        if tokens <= allocation.capacity:
            return tokens
        if self._cost(allocation, tokens) > self.pool.free:
            lengths = _page_ends(allocation.capacity // PAGE_TOKENS, pages_for(tokens))
            cost = partial(self._cost, allocation)
            tokens = allocation.capacity + bisect_right(lengths, self.pool.free, key=cost) * PAGE_TOKENS
        for group in self.groups:
            group.reserve(allocation, tokens)
        allocation.capacity = pages_for(tokens) * PAGE_TOKENS
        return tokens

    def has_any_room(self, allocation: Allocation, position: int) -> bool:
        """Returns whether some group, if not all, has room for the token at a position."""
        return any(group.capacity(allocation) > position for group in self.groups)

    def commit(self, allocation: Allocation, computed: int) -> None:
        """Offers computed tokens to later sequences. Steps run in order, so it is enough that theirs is scheduled."""
        if not (self._prefix_caching or allocation.is_kept):
            allocation.next_commit = sys.maxsize
            return
        prefixes = allocation.prefixes
        for end in _page_ends(len(prefixes), self._known(allocation, computed) // PAGE_TOKENS):
            prefixes.append(self._cache_page(allocation, end))
        allocation.next_commit = (len(prefixes) + 1) * PAGE_TOKENS

    def slide(self, allocation: Allocation, position: int) -> None:
        """Gives back the pages and snapshots that no token from a position on reads. They stay cached until needed.

        Another sequence may write to them in the next step to be queued, so all that read them must be queued by now.
        """
        self.commit(allocation, position)
        allocation.next_slide = min(group.slide(allocation, position) for group in self.sliding)

    def release(self, allocation: Allocation, computed: int, keep_cached: bool = True) -> None:
        """Frees all that an allocation holds. With `keep_cached`, its tokens stay until their room is needed."""
        if not allocation.held:
            return
        if keep_cached:
            self.commit(allocation, computed)
        else:
            for group, prefix in product(self.groups, allocation.prefixes):
                group.forget(prefix)
        if keep_cached and allocation.is_kept and not self.states:  # a state resumes only from a page's end
            self._cache_tail(allocation, computed)
        for group in self.groups:
            group.release(allocation)
        while allocation.prefixes:
            self.prefixes.drop(allocation.prefixes.pop())
        allocation.capacity = allocation.next_commit = allocation.next_slide = 0
        allocation.unsent.clear()

    def reset_prefix_cache(self) -> None:
        """Forgets all that no sequence holds."""
        self.pool.forget_idle()
        if self.states:
            self.states.pool.forget_idle()

    def lend(self, most: int) -> list[Loan]:
        """Takes free pages, for the resident loop to hand out. Each is then adopted, or taken back."""
        width = len(self.tables)
        blocks = self.pool.take(max(min(most, self.pool.free // width), 0) * width)
        return [blocks[at : at + width] for at in range(0, len(blocks), width)]

    def adopt(self, allocation: Allocation, loan: Loan) -> None:
        """Records that the device has put a lent block at the end of each block table."""
        for group in self.groups:
            group.adopt(allocation, loan)
        allocation.capacity += PAGE_TOKENS

    def take_back(self, loans: Iterable[Loan]) -> None:
        self.pool.put_back([block for loan in loans for block in loan])

    def _cost(self, allocation: Allocation, tokens: int) -> int:
        """Returns the blocks that an allocation lacks for so many tokens."""
        return sum([group.blocks_to_reserve(allocation, tokens) for group in self.groups])

    def _find(self, allocation: Allocation, limit: int) -> tuple[list[Prefix], int]:
        """Returns the prefix that each page of the hit ends, and its tokens."""
        known, prefixes = self.prefixes.known, list[Prefix]()
        parent: Parent = allocation.salt
        for end in _page_ends(0, limit // PAGE_TOKENS):
            if not (found := known.get(self._key(parent, allocation, end - PAGE_TOKENS, end))):
                break
            prefixes.append(parent := found)
        tokens = allocation.known_tokens = len(prefixes) * PAGE_TOKENS
        bookmark = allocation.bookmark
        if bookmark and bookmark[0] == parent and bookmark in known:
            prefixes.append(known[bookmark])
            _, wanted = self._key(parent, allocation, tokens, limit)
            tokens += max(common_length(bookmark[1], wanted) - self._lookahead, 0)
        # A shorter hit moves a window back, so each group is asked again until all agree.
        while (agreed := min(group.find(prefixes, tokens) for group in self.groups)) < tokens:
            tokens = agreed
        return prefixes[: pages_for(tokens)], tokens

    def _cache_page(self, allocation: Allocation, end: int) -> Prefix:
        """Caches the page after an allocation's prefixes, which ends at so many tokens. The caller holds the result."""
        index = len(allocation.prefixes)
        parent = allocation.prefixes[-1] if index else allocation.salt
        prefix = self.prefixes.hold(self._key(parent, allocation, index * PAGE_TOKENS, end))
        for group in self.groups:
            group.commit(allocation, index, prefix)
        return prefix

    def _cache_tail(self, allocation: Allocation, computed: int) -> None:
        """Caches a part-filled page. Its key is too short for a search to find, so only the bookmark leads to it."""
        if (end := self._known(allocation, computed)) % PAGE_TOKENS:
            allocation.prefixes.append(tail := self._cache_page(allocation, end))
            allocation.bookmark = tail.key

    def _known(self, allocation: Allocation, computed: int) -> int:
        """Returns how many of the computed positions depend only on tokens that the host has read."""
        return min(computed, len(allocation.tokens) - self._lookahead)

    def _key(self, parent: Parent, allocation: Allocation, start: int, stop: int) -> PrefixKey:
        return parent, tuple(allocation.tokens[start : stop + self._lookahead])


def _page_ends(first: int, stop: int) -> range:
    """Returns the length of a sequence at the end of each of the pages [first, stop)."""
    return range((first + 1) * PAGE_TOKENS, stop * PAGE_TOKENS + 1, PAGE_TOKENS)
