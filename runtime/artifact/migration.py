"""Reads an artifact of format 1 as one of today's. Nothing else knows that there were others, and no file changes."""

from typing import Any

from soar.formats.exact12 import Exact12
from soar.formats.fp8 import Fp8

FORMAT = 2

Json = dict[str, Any]


def migrate_graph(nodes: list[Json], version: int) -> list[Json]:
    """Format 1 had an op `unpack` for exact12, and gave a `linear` the scales of an FP8 matrix as a third input."""
    if version == FORMAT:
        return nodes
    migrated: list[Json] = []
    numbers: list[int] = []  # the new number of each old node
    dequantised: dict[tuple[int, ...], int] = {}  # by the parts that each reads
    for old in nodes:
        node: Json = old | {"inputs": [numbers[source] for source in old["inputs"]]}
        if node["op"] == "unpack":
            node |= {"op": "dequantise", "attrs": Exact12().to_attrs()}
        if node["op"] == "linear" and len(node["inputs"]) == 3:
            x, *parts = node["inputs"]
            if tuple(parts) not in dequantised:
                dequantised[tuple(parts)] = len(migrated)
                migrated.append(_fp8_matrix(parts, migrated, node["attrs"]["operands"]))
            node |= {"inputs": [x, dequantised[tuple(parts)]], "attrs": {}}
        numbers.append(len(migrated))
        migrated.append(node)
    return migrated


def _fp8_matrix(parts: list[int], nodes: list[Json], dtype: str) -> Json:
    shape, scales_shape = (nodes[part]["shape"] for part in parts)
    attrs = Fp8.with_scales(shape[1], scales_shape[1]).to_attrs()
    return {"op": "dequantise", "inputs": parts, "shape": shape, "dtype": dtype, "attrs": attrs}
