"""What one layer of a model keeps for a sequence between steps."""

from dataclasses import dataclass

from soar.runtime.graph.dtypes import ITEM_BYTES

PAGE_TOKENS = 64


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class PagedKV:
    """The keys and values of one attention layer, in pages of PAGE_TOKENS tokens."""

    heads: int
    key_size: int
    value_size: int
    dtype: str
    window: int | None = None  # the layer attends to this many of the latest tokens, or else to all

    @property
    def page_bytes(self) -> int:
        return self.heads * PAGE_TOKENS * (self.key_size + self.value_size) * ITEM_BYTES[self.dtype]


CacheSpec = PagedKV  # the union of every kind
