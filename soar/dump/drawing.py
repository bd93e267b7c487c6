"""Lays out one layer's graph from top to bottom, with a band for each kernel."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import mean
from typing import NamedTuple

from soar import ops
from soar.dump.listing import Block, Listing, picks_text, type_text
from soar.runtime.graph import Node
from soar.runtime.graph.pointwise import POINTWISE

WIDTH, HEIGHT = 124, 34  # a box, in pixels
WIRE = 2  # the width of an edge that passes between boxes
GAP, PITCH, BAND_HEAD, MARGIN = 12, 50, 30, 14
SWEEPS = 6
TITLE_LETTERS = 16
KINDS = {"linear": "matmul", "attention": "attention", "paged_attention": "attention", "write_kv": "attention"}


class Box(NamedTuple):
    """A box shows one op."""

    x: float  # its centre
    y: float  # its top
    title: str
    detail: str
    kind: str
    tooltip: str
    line: str | None  # the line of the model's source that it links to


class Band(NamedTuple):
    """A band lies behind the boxes of one fused kernel."""

    y: float
    height: float
    kernel: list[Node]


class Drawing(NamedTuple):
    """A drawing holds the shapes of one layer's SVG."""

    width: float
    height: float
    boxes: list[Box]
    edges: list[str]  # SVG paths
    bands: list[Band]


@dataclass(eq=False)
class _Spot:
    """A spot is a node's place on its own level, or the place of its edges on a level that they cross."""

    width: float
    x: float = 0
    above: "list[_Spot]" = field(default_factory=list)
    below: "list[_Spot]" = field(default_factory=list)


def draw(listing: Listing, block: Block) -> Drawing:
    """Lays out the ops of a block of equal layers. Each op gets a level, and then a place along it."""
    kernels = [kernel for kernel in block.kernels if not kernel[0].is_static]
    groups = kernels if listing.is_fused else [[node for kernel in kernels for node in kernel]]
    level_of, extents = _assign_levels(groups)
    spots, levels = _connect(level_of, [node for group in groups for node in group])
    _arrange(levels)
    starts = [first for first, _ in extents] if listing.is_fused else []
    tops = [MARGIN + i * PITCH + BAND_HEAD * sum(first <= i for first in starts) for i in range(len(levels))]
    inside = {node for group in groups for node in group}
    layer = next(iter(block.layers), None)
    boxes = [_box(node, spots[node, i].x, tops[i], node in inside, listing, layer) for node, i in level_of.items()]
    edges = [_edge(spot, below, tops[i], tops[i + 1]) for (_, i), spot in spots.items() for below in spot.below]
    bands = [
        Band(tops[first] - BAND_HEAD + 2, tops[last] - tops[first] + HEIGHT + BAND_HEAD + 6, group)
        for (first, last), group in zip(extents, groups, strict=True)
        if listing.is_fused
    ]
    width = max(spot.x + spot.width / 2 for level in levels for spot in level) + MARGIN
    return Drawing(round(width), tops[-1] + HEIGHT + MARGIN, boxes, edges, bands)


def _operands(node: Node) -> list[Node]:
    """Returns the inputs that get an edge. Weights, constants and the step's inputs would crowd the drawing."""
    return [source for source in dict.fromkeys(node.inputs) if source.inputs and not source.is_static]


def _assign_levels(groups: list[list[Node]]) -> tuple[dict[Node, int], list[tuple[int, int]]]:
    """Returns each node's level, just above its first reader, and each group's first and last levels."""
    level_of: dict[Node, int] = {}
    extents: list[tuple[int, int]] = []
    for group in groups:
        depth = dict.fromkeys(group, 0)
        for node in reversed(group):
            for source in (source for source in _operands(node) if source not in level_of):
                depth[source] = max(depth.get(source, 0), depth[node] + 1)
        last = (extents[-1][1] + 1 if extents else 0) + max(depth.values())
        level_of |= {node: last - each for node, each in depth.items()}
        extents.append((min(level_of[node] for node in group), last))
    return level_of, extents


def _connect(level_of: dict[Node, int], nodes: list[Node]) -> tuple[dict[tuple[Node, int], _Spot], list[list[_Spot]]]:
    """Returns the spots by node and level, and the spots of each level. Edges join neighbouring levels only."""
    spots = {(node, level): _Spot(WIDTH) for node, level in level_of.items()}
    for node in nodes:
        for source in _operands(node):
            wire = [spots.setdefault((source, i), _Spot(WIRE)) for i in range(level_of[source], level_of[node])]
            for upper, lower in pairwise([*wire, spots[node, level_of[node]]]):
                if lower not in upper.below:
                    upper.below.append(lower)
                    lower.above.append(upper)
    levels = defaultdict(list)
    for (_, level), spot in spots.items():
        levels[level].append(spot)
    return spots, [levels[level] for level in range(len(levels))]


def _arrange(levels: list[list[_Spot]]) -> None:
    """Sweeps up and down, moving each spot towards its neighbours in the level just placed."""
    for sweep in range(SWEEPS):
        for level in levels if sweep % 2 else levels[::-1]:
            neighbours = {spot: (spot.above if sweep % 2 else spot.below) or [spot] for spot in level}
            wanted = {spot: mean(other.x for other in others) for spot, others in neighbours.items()}
            level.sort(key=wanted.__getitem__)
            _spread(level, wanted)
    left = min(spot.x - spot.width / 2 for level in levels for spot in level)
    for spot in (spot for level in levels for spot in level):
        spot.x = round(spot.x - left + MARGIN)


def _spread(level: list[_Spot], wanted: dict[_Spot, float]) -> None:
    """Moves spots as near to `wanted` as keeps them in order and apart. Spots that collide move together."""
    offsets = {level[0]: 0.0}
    for left, right in pairwise(level):
        offsets[right] = offsets[left] + (left.width + right.width) / 2 + GAP

    def shift(run: list[_Spot]) -> float:
        return mean(wanted[spot] - offsets[spot] for spot in run)

    runs: list[list[_Spot]] = []
    for spot in level:
        runs.append([spot])
        while len(runs) > 1 and shift(runs[-2]) > shift(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    for run in runs:
        for spot in run:
            spot.x = shift(run) + offsets[spot]


def _edge(upper: _Spot, lower: _Spot, top: float, next_top: float) -> str:
    start, middle = top + HEIGHT, (top + HEIGHT + next_top) / 2
    through = f"v{HEIGHT}" if lower.width == WIRE else ""
    return f"M{upper.x} {start}C{upper.x} {middle} {lower.x} {middle} {lower.x} {next_top}{through}"


def _box(node: Node, x: float, y: float, inside: bool, listing: Listing, layer: int | None) -> Box:
    kind = "reduce" if "group" in node.attrs else "arithmetic" if node.op in (*POINTWISE, "rotary") else "move"
    module = node.module.rpartition(".")[2]
    module = f"layer {module}" if module.isdigit() else module
    title = module if not inside or node.op == "linear" else node.op
    if inside and (node.op == "topk" or ops.is_indexed(node)):
        title = picks_text(node)
    title = title if len(title) <= TITLE_LETTERS else f"{title[: TITLE_LETTERS - 1]}…"
    kind = "routing" if node.traits.kind == "routing" else kind
    kind = "state" if node.traits.keeps_state else kind
    kind = KINDS.get(node.op, kind) if inside else "outside"
    return Box(x, y, title, type_text(node), kind, listing.line(node, layer), next(iter(node.lines), None))
