"""Divides a graph's symbolic numbers of rows into buckets, each served by one static program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import sympy

from soar.codegen.hooks import Fused
from soar.codegen.source import Call, Source, Value
from soar.passes.analysis.fusion import Fusion
from soar.passes.round_activations import round_activations
from soar.runtime.artifact.plan import Argument
from soar.runtime.graph import Graph

Calls = dict[Fused, list[Call]]
Twins = dict[Value, Value]


@dataclass(frozen=True)
class Stage:
    """A part of the work that the graph's caller starts by name. It has a bucket for each guard."""

    name: str
    guards: Sequence[sympy.Range]
    rows: str | None  # it runs the graph's kernels that have these rows, such as TOKENS
    opening: Sequence[Call] = ()  # the caller's own launches, which come before those
    min_contexts: Mapping[sympy.Range, int] = field(default_factory=dict)  # by guard
    # For arguments that describe all its rows, others that describe only those which a later stage reads.
    read_rows: Mapping[Argument, Argument] = field(default_factory=dict)
    only_caches: bool = False  # whether it runs only the kernels that the graph's KV depends on


@dataclass(frozen=True)
class Harness:
    """What a graph's caller needs of its plan, beyond the graph's own kernels."""

    stages: Sequence[Stage]
    helpers: dict[str, Source] = field(default_factory=dict)  # kernels that the host launches itself, by role
    buffers: dict[str, int] = field(default_factory=dict)  # the least bytes of each
    rounds_from: int | None = None  # the rows of the smallest bucket that may round activations to FP8


@dataclass
class Bucket:
    """A stage, for one range of rows."""

    stage: str
    guard: sympy.Range  # the numbers of rows that it serves
    graph: Graph
    kernels: list[Fused]
    opening: Sequence[Call] = ()
    min_context: int = 0
    calls: list[Call] = field(default_factory=list)  # filled by select_kernels
    calls_of: Calls = field(default_factory=dict)  # those of them that run each kernel
    twins: Twins = field(default_factory=dict)  # for what a repeated launch would make, what the first one makes

    @property
    def rows(self) -> int:
        return int(self.guard.stop) - 1  # not `sup`, which sympy takes 100 times as long to find


def bucket_shapes(graph: Graph, harness: Harness) -> list[Bucket]:
    rounded = round_activations(graph) if harness.rounds_from else None
    few = graph, _kernels(graph)
    many = (rounded, _kernels(rounded)) if rounded else few
    buckets = []
    for stage in harness.stages:
        for guard in stage.guards:
            own_graph, kernels = many if int(guard.stop) > (harness.rounds_from or 0) else few
            own = [fused for fused in kernels if fused.nodes[0].rows == stage.rows]
            if stage.only_caches:
                needed = own_graph.leading_to_kv()
                own = [fused for fused in own if not needed.isdisjoint(fused.nodes)]
            buckets.append(Bucket(stage.name, guard, own_graph, own, stage.opening, stage.min_contexts.get(guard, 0)))
    return buckets


def _kernels(graph: Graph) -> list[Fused]:
    fusion = Fusion(graph)
    return [Fused(nodes, fusion.users) for nodes in fusion.kernels()]


def graphs_of(buckets: list[Bucket]) -> list[Graph]:
    """Returns each distinct graph that the buckets run."""
    return list({id(bucket.graph): bucket.graph for bucket in buckets}.values())


def guards_up_to(limits: Sequence[int]) -> list[sympy.Range]:
    """Returns the ranges of rows that end at these limits. The first starts at 1."""
    return [sympy.Range(below + 1, limit + 1) for below, limit in pairwise((0, *limits))]
