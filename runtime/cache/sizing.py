"""Splits one budget of memory between the KV pool and the state slots."""

from dataclasses import dataclass
from typing import NamedTuple

from soar.runtime.cache.spec import PAGE_TOKENS, pages_for
from soar.runtime.errors import SoarError

LEAST_KV_SHARE, MOST_KV_SHARE = 0.4, 0.75  # of the budget, that slots leave to the KV pool
SNAPSHOTS_EACH = 3  # that a running chat needs room for, so that those of its turn last until the next
LEAST_SNAPSHOTS = 64  # since chats outnumber a small batch
CONVERSATION_SNAPSHOTS = 8  # with prefix caching off


class CacheSize(NamedTuple):
    """The pages of the KV pool, and the state slots."""

    pages: int
    slots: int


@dataclass(frozen=True, kw_only=True)
class CacheDemand:
    """What a model's cache costs, and what the engine's options ask of it."""

    page_bytes: int  # 0 with no attention
    slot_bytes: int  # 0 with no states
    max_seqs: int
    context_pages: int  # of the longest sequence
    needs_context: bool  # whether that length was asked for, and so cannot be lowered
    wanted_slots: int
    kv_cache_tokens: int | None
    num_state_slots: int | None

    def fit(self, share: int, free: int) -> CacheSize:
        """Returns the sizes that take `share` bytes, unless the options set them, and never more than `free`.

        Slots come first, up to those that are wanted, but they leave the KV pool 40% and one whole context.
        """
        budget = min(share, free)
        slots = self._slots(budget, free) if self.slot_bytes else 0
        taken = slots * self.slot_bytes
        return CacheSize(self._pages(budget - taken, free - taken), slots)

    def _slots(self, budget: int, free: int) -> int:
        if self.num_state_slots and self.num_state_slots * self.slot_bytes > free:
            most = max(free, 0) // self.slot_bytes
            raise SoarError(f"num_state_slots is {self.num_state_slots}, but there is memory for {most}.")
        if not self.num_state_slots and self.slot_bytes > budget:
            raise SoarError(
                f"A sequence's recurrent state takes {self.slot_bytes / 1e6:.1f} MB, and {max(budget, 0) / 1e6:.1f} MB "
                "are left. Raise gpu_memory_utilization, or free some memory."
            )
        affordable = (budget - self._kv_bytes(budget)) // self.slot_bytes
        return self.num_state_slots or max(min(self.wanted_slots, affordable), 1)

    def _kv_bytes(self, budget: int) -> int:
        """Returns the bytes that slots must leave. A context that may be lowered does not get all of the budget."""
        if self.kv_cache_tokens:
            return pages_for(self.kv_cache_tokens) * self.page_bytes
        context = self.context_pages * self.page_bytes
        usual = min(int(LEAST_KV_SHARE * budget), self.max_seqs * context)
        return max(usual, context if self.needs_context else min(context, int(MOST_KV_SHARE * budget)))

    def _pages(self, budget: int, free: int) -> int:
        if not self.page_bytes:  # they are only numbers: plenty for any step, and for the resident loop's loans
            return (1 << 16) + 8 * self.max_seqs
        pages = pages_for(self.kv_cache_tokens) if self.kv_cache_tokens else budget // self.page_bytes
        if self.kv_cache_tokens and pages * self.page_bytes > free:
            most = max(free, 0) // self.page_bytes * PAGE_TOKENS
            raise SoarError(f"kv_cache_tokens is {self.kv_cache_tokens}, but there is memory for {most} tokens.")
        if pages < 1 and self.slot_bytes and self.num_state_slots:
            raise SoarError(f"num_state_slots is {self.num_state_slots}, which leaves no memory for the KV pool.")
        if pages < 1:
            raise SoarError("No memory is left for the KV pool. Raise gpu_memory_utilization, or free some memory.")
        return pages


def wanted_slots(max_seqs: int, prefix_caching: bool) -> int:
    """Returns a slot for each sequence, and some for snapshots."""
    return max_seqs + (max(SNAPSHOTS_EACH * max_seqs, LEAST_SNAPSHOTS) if prefix_caching else CONVERSATION_SNAPSHOTS)
