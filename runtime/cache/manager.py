"""The engine's one view of the cache. It counts in tokens, and each group of layers turns those into its own units."""

from collections.abc import Iterable

from soar.runtime.cache.allocation import Allocation
from soar.runtime.cache.paged import PagedGroup


class CacheManager:
    """Hands out room in each group of layers that share an allocator. A token needs room in every group."""

    def __init__(self, pages: int, prefix_caching: bool) -> None:
        self.paged = PagedGroup(pages, prefix_caching)
        self.groups = [self.paged]  # every layer's spec is a `PagedKV`, and a page has a part in each

    @property
    def max_tokens(self) -> int:
        """The length of the longest sequence that fits when it is alone."""
        return min(group.max_tokens for group in self.groups)

    @property
    def usage(self) -> float:
        """The share of the fullest group that sequences hold."""
        return max(group.usage for group in self.groups)

    def admit(self, allocation: Allocation, limit: int) -> int | None:
        """Gives an empty allocation room for all its tokens, and returns its prefix hit. With no room, it returns None.

        The hit is the longest prefix, of at most `limit` tokens, from which every group can resume.
        """
        hits = {group: group.find(allocation, limit) for group in self.groups}
        tokens = min(hit.tokens for hit in hits.values())
        if any(hit.tokens > tokens for hit in hits.values()):
            return self.admit(allocation, tokens)
        if not all(group.can_admit(allocation, hit) for group, hit in hits.items()):
            return None
        for group, hit in hits.items():
            group.attach(allocation, hit)
        self.reserve(allocation, len(allocation.tokens))
        return tokens

    def reserve(self, allocation: Allocation, tokens: int) -> int:
        """Makes room for so many tokens in all, as far as memory is free. Returns how many of them have room."""
        allocation.capacity = min([group.reserve(allocation, tokens) for group in self.groups])
        return min(tokens, allocation.capacity)

    def commit(self, allocation: Allocation, computed: int) -> None:
        """Offers computed tokens to later sequences. Steps run in order, so it is enough that theirs is scheduled."""
        allocation.next_commit = min([group.commit(allocation, computed) for group in self.groups])

    def release(self, allocation: Allocation, computed: int, keep_cached: bool = True) -> None:
        """Frees all that an allocation holds. With `keep_cached`, its tokens stay until their room is needed."""
        for group in list(allocation.held):
            group.commit(allocation, computed)
            group.release(allocation, computed, keep_cached)
        allocation.capacity = allocation.next_commit = 0
        allocation.unsent.clear()

    def reset_prefix_cache(self) -> None:
        """Forgets all that no sequence holds."""
        for group in self.groups:
            group.forget_idle()

    def lend(self, most: int) -> list[int]:
        """Takes free pages, for the resident loop to hand out. Each is then adopted, or taken back."""
        return self.paged.take_pages(most)

    def adopt(self, allocation: Allocation, page: int) -> None:
        """Records that the device has put a lent page at the end of a block table."""
        allocation.held[self.paged].pages.append(page)
        self.reserve(allocation, 0)

    def take_back(self, pages: Iterable[int]) -> None:
        self.paged.drop_pages(pages)
