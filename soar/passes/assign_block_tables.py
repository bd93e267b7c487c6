"""Gives layers with a sliding window block tables of their own, so that they can give back the pages behind it."""

import math
from collections import defaultdict

from soar import ops
from soar.passes.rewrite import Report
from soar.runtime.cache.layout import table_array
from soar.runtime.cache.spec import CacheSpec, cache_specs
from soar.runtime.graph import Graph

USUAL_PADDING = 0.1  # of any kind of layer. Less takes smaller blocks, and so more tables for the host to write.
MOST_PADDING = 0.25  # of the whole cache, where even the smallest block fits badly


def assign_block_tables(graph: Graph, report: Report) -> Graph:
    """Sorts the layers into tables whose blocks are equally large. A model with no window keeps its one table."""
    specs = cache_specs(graph)
    if not any(spec.window for spec in specs):
        return graph
    writes = [node for node in graph.nodes() if node.op == "write_kv"]
    tables = _tables(specs)
    if isinstance(tables, str):
        report.record("own_block_table", writes[0], tables)
        return graph
    slots = [ops.step_input(table_array("slots", table)) for table in range(max(tables.values()) + 1)]
    for write in writes:
        table = tables[write.attrs["layer"]]
        write.attrs = write.attrs | {"table": table}
        write.inputs = [write.inputs[0], slots[table], *write.inputs[2:]]
        if write.attrs["part"] == ops.KEYS:
            report.record("own_block_table", write, None)
    return graph


def _tables(specs: list[CacheSpec]) -> dict[int, int] | str:
    """Returns each layer's table, or why they must all share one that keeps every page."""
    if len({spec.window for spec in specs}) == 1:
        return dict.fromkeys(range(len(specs)), 0)
    kinds = defaultdict(list)  # by dtype too, so that a table's pages stay equal when the cpu backend widens them
    for layer, spec in enumerate(specs):
        kinds[spec.window, spec.dtype, spec.page_bytes].append(layer)
    sizes = [page_bytes * len(layers) for (*_, page_bytes), layers in kinds.items()]
    block = _block_bytes(sizes, math.lcm(*(spec.page_bytes for spec in specs)))
    if (padding := _padding(sizes, block)) > MOST_PADDING:
        return f"blocks that suit the pages of every layer would make the cache {padding:.0%} larger"
    members = [
        layers[first : first + block // page_bytes]
        for (*_, page_bytes), layers in kinds.items()
        for first in range(0, len(layers), block // page_bytes)
    ]
    return {layer: table for table, layers in enumerate(sorted(members)) for layer in layers}


def _block_bytes(sizes: list[int], step: int) -> int:
    """Returns the largest multiple of `step` that suits every kind of layer, given the bytes of a page in each."""
    blocks = range(step, min(sizes) + step, step)
    return max(
        (each for each in blocks if all(_padding([size], each) <= USUAL_PADDING for size in sizes)), default=step
    )


def _padding(sizes: list[int], block: int) -> float:
    """Returns what rounding each size up to whole blocks adds, as a share of them all."""
    return sum(-size % block for size in sizes) / sum(sizes)
