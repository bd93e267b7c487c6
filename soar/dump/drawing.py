"""Lays out one layer's graph from top to bottom, with a band for each kernel."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import mean
from typing import NamedTuple

from soar.dump.listing import Block, Listing, type_text
from soar.runtime.graph import Node
from soar.runtime.graph.pointwise import POINTWISE

WIDTH, HEIGHT, WIRE = 124, 34, 2  # of a box, and of an edge that passes between boxes
GAP, PITCH, BAND_HEAD, MARGIN = 12, 50, 30, 14
SWEEPS, TITLE_LETTERS = 6, 16
KINDS = {"linear": "matmul", "attention": "attention", "paged_attention": "attention", "write_kv": "attention"}


class Box(NamedTuple):
    x: float  # of its centre
    y: float  # of its top
    title: str
    detail: str
    kind: str
    tooltip: str
    line: str | None  # of the model's source


class Band(NamedTuple):
    y: float
    height: float
    kernel: list[Node]


class Drawing(NamedTuple):
    width: float
    height: float
    boxes: list[Box]
    edges: list[str]  # SVG paths
    bands: list[Band]


@dataclass(eq=False)
class _Spot:
    """A node's place in its own row, or that of its edges in a row that they cross."""

    width: float
    x: float = 0
    above: "list[_Spot]" = field(default_factory=list)
    below: "list[_Spot]" = field(default_factory=list)


def draw(listing: Listing, block: Block) -> Drawing:
    kernels = [kernel for kernel in block.kernels if not kernel[0].is_static]
    groups = kernels if listing.is_fused else [[node for kernel in kernels for node in kernel]]
    rank, extents = _ranks(groups)
    spots, rows = _connect(rank, [node for group in groups for node in group])
    _arrange(rows)
    starts = [first for first, _ in extents] if listing.is_fused else []
    tops = [MARGIN + row * PITCH + BAND_HEAD * sum(first <= row for first in starts) for row in range(len(rows))]
    inside, layer = {node for group in groups for node in group}, next(iter(block.layers), None)
    boxes = [_box(node, spots[node, row].x, tops[row], node in inside, listing, layer) for node, row in rank.items()]
    edges = [
        _edge(spot, below, tops[i], tops[i + 1]) for i, row in enumerate(rows) for spot in row for below in spot.below
    ]
    bands = [
        Band(tops[first] - BAND_HEAD + 2, tops[last] - tops[first] + HEIGHT + BAND_HEAD + 6, group)
        for (first, last), group in zip(extents, groups, strict=True)
        if listing.is_fused
    ]
    width = max(spot.x + spot.width / 2 for row in rows for spot in row) + MARGIN
    return Drawing(round(width), tops[-1] + HEIGHT + MARGIN, boxes, edges, bands)


def _operands(node: Node) -> list[Node]:
    """Weights, constants and the step's inputs would crowd the drawing, so only tooltips name them."""
    return [source for source in dict.fromkeys(node.inputs) if source.inputs and not source.is_static]


def _ranks(groups: list[list[Node]]) -> tuple[dict[Node, int], list[tuple[int, int]]]:
    """Each node's row, just above its first reader; and each group's first and last rows."""
    rank: dict[Node, int] = {}
    extents: list[tuple[int, int]] = []
    for group in groups:
        depth = dict.fromkeys(group, 0)
        for node in reversed(group):
            for source in (source for source in _operands(node) if source not in rank):
                depth[source] = max(depth.get(source, 0), depth[node] + 1)
        last = (extents[-1][1] + 1 if extents else 0) + max(depth.values())
        rank |= {node: last - each for node, each in depth.items()}
        extents.append((min(rank[node] for node in group), last))
    return rank, extents


def _connect(rank: dict[Node, int], nodes: list[Node]) -> tuple[dict[tuple[Node, int], _Spot], list[list[_Spot]]]:
    spots = {(node, row): _Spot(WIDTH) for node, row in rank.items()}
    for node in nodes:
        for source in _operands(node):
            wire = [spots.setdefault((source, row), _Spot(WIRE)) for row in range(rank[source], rank[node])]
            for upper, lower in pairwise([*wire, spots[node, rank[node]]]):
                if lower not in upper.below:
                    upper.below.append(lower)
                    lower.above.append(upper)
    rows = defaultdict(list)
    for (_, row), spot in spots.items():
        rows[row].append(spot)
    return spots, [rows[row] for row in range(len(rows))]


def _arrange(rows: list[list[_Spot]]) -> None:
    """Sweeps up and down, moving each spot towards its neighbours in the row just placed."""
    for sweep in range(SWEEPS):
        for row in rows if sweep % 2 else rows[::-1]:
            neighbours = {spot: (spot.above if sweep % 2 else spot.below) or [spot] for spot in row}
            wanted = {spot: mean(other.x for other in others) for spot, others in neighbours.items()}
            row.sort(key=wanted.__getitem__)
            _spread(row, wanted)
    left = min(spot.x - spot.width / 2 for row in rows for spot in row)
    for spot in (spot for row in rows for spot in row):
        spot.x = round(spot.x - left + MARGIN)


def _spread(row: list[_Spot], wanted: dict[_Spot, float]) -> None:
    """The nearest places that keep the order and do not overlap: spots that collide move together, by their mean."""
    offsets = {row[0]: 0.0}
    for left, right in pairwise(row):
        offsets[right] = offsets[left] + (left.width + right.width) / 2 + GAP

    def shift(run: list[_Spot]) -> float:
        return mean(wanted[spot] - offsets[spot] for spot in run)

    runs: list[list[_Spot]] = []
    for spot in row:
        runs.append([spot])
        while len(runs) > 1 and shift(runs[-2]) > shift(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    for run in runs:
        for spot in run:
            spot.x = shift(run) + offsets[spot]


def _edge(upper: _Spot, lower: _Spot, top: float, next_top: float) -> str:
    start, middle = top + HEIGHT, (top + HEIGHT + next_top) / 2
    through = f"v{HEIGHT}" * (lower.width == WIRE)
    return f"M{upper.x} {start}C{upper.x} {middle} {lower.x} {middle} {lower.x} {next_top}{through}"


def _box(node: Node, x: float, y: float, inside: bool, listing: Listing, layer: int | None) -> Box:
    kind = "reduce" if "group" in node.attrs else "arithmetic" if node.op in (*POINTWISE, "rotary") else "move"
    module = node.module.rpartition(".")[2]
    module = f"layer {module}" if module.isdigit() else module
    title = module if not inside or node.op == "linear" else node.op
    title = title if len(title) <= TITLE_LETTERS else f"{title[: TITLE_LETTERS - 1]}…"
    kind = KINDS.get(node.op, kind) if inside else "outside"
    return Box(x, y, title, type_text(node), kind, listing.line(node, layer), next(iter(node.lines), None))
