"""What one layer of a model keeps for a sequence between steps."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from soar.runtime.graph import Graph, Node
from soar.runtime.graph.dtypes import ITEM_BYTES

PAGE_TOKENS = 64


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class PagedKV:
    """The keys and values of one attention layer on one rank, in pages of PAGE_TOKENS tokens."""

    heads: int
    head_size: int
    value_size: int
    dtype: str
    window: int | None = None  # the layer attends to this many of the latest tokens, or else to all
    table: int | None = None  # the number of its block table. With None, all layers share one that keeps every page.

    @property
    def part_shapes(self) -> list[tuple[int, int, int]]:
        """The shapes of a page's keys and of its values, which follow them."""
        return [(self.heads, PAGE_TOKENS, size) for size in (self.head_size, self.value_size)]

    @property
    def page_items(self) -> int:
        return self.heads * PAGE_TOKENS * (self.head_size + self.value_size)

    @property
    def page_bytes(self) -> int:
        return self.page_items * ITEM_BYTES[self.dtype]

    @property
    def max_pages(self) -> int:
        """The most pages that kernels can reach. TMA sees the layer as a matrix, and its coordinates have 32 bits."""
        return 2**31 * min(self.head_size, self.value_size) // self.page_items - 1

    def bytes_read(self, length: int, queries: int = 1) -> int:
        """Returns the bytes that the layer reads for the last `queries` tokens of a sequence."""
        return min(length, (self.window or length) + queries - 1) * self.page_bytes // PAGE_TOKENS


CacheSpec = PagedKV  # the union of every kind


def cache_specs(graph: Graph) -> list[CacheSpec]:
    """Returns the spec of each layer of a graph."""
    nodes = graph.nodes()
    writes = {node.attrs["layer"]: node for node in nodes if node.op == "write_kv"}
    layers = {node.attrs["layer"]: node.attrs for node in nodes if node.op == "paged_attention"}
    return [_spec(attrs, writes[layer]) for layer, attrs in sorted(layers.items())]


def attention_layers(graph: Graph) -> list[int]:
    """Returns the number of the cache that each attention layer reads. Several may share one."""
    return [node.attrs["layer"] for node in graph.nodes() if node.op == "paged_attention"]


def _spec(attention: dict[str, Any], write: Node) -> PagedKV:
    heads, head_size, value_size = attention["kv_heads"], attention["head_size"], attention["value_size"]
    return PagedKV(heads, head_size, value_size, write.dtype, attention["window"], write.attrs.get("table"))


def page_bytes(specs: Iterable[CacheSpec]) -> int:
    """Returns the bytes of a page's keys and values in all these layers."""
    return sum(spec.page_bytes for spec in specs)


def layers_in(specs: Iterable[CacheSpec], dtype: str) -> list[int]:
    return [layer for layer, spec in enumerate(specs) if spec.dtype == dtype]


def cache_buffer(layer: int) -> str:
    """Returns the name by which a plan refers to a layer's cache."""
    return f"kv:{layer}"
