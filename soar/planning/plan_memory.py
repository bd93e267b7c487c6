"""Gives every buffer a fixed place, which makes the buckets a launch plan.

Activations share one arena. What outlives a program never does: weights, caches, counters, the graph's inputs and
outputs, and what one stage leaves for the next.
"""

from collections import defaultdict
from functools import cache
from itertools import accumulate
from typing import Any

import networkx as nx
import sympy

from soar.codegen.sizes import ceil_div, check_indexable
from soar.codegen.source import ROWS, Call, Descriptor, Scratch, Source, Value
from soar.ops import stored_as
from soar.passes.analysis.routing import routed_matmuls
from soar.planning.bucket_shapes import Bucket, Harness, graphs_of
from soar.runtime.artifact.plan import Argument, Kernel, Launch, Plan, Program, Route
from soar.runtime.cache.spec import cache_buffer
from soar.runtime.graph import Graph, Node
from soar.runtime.graph.columns import Columns
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.targets import Target

ALIGNMENT = 1024
ARRIVALS = Argument("arrivals")


def plan_memory(buckets: list[Bucket], harness: Harness, target: Target, reuse: bool) -> Plan:
    memory = _Memory(graphs_of(buckets), harness, reuse)
    programs = [_program(bucket, memory.place(bucket)) for bucket in buckets]
    kernels = {
        source.key: Kernel(source.function, list(source.types), source.warps, source.stages)
        for source in sources_of(buckets, harness.helpers)
    }
    roles = {role: source.key for role, source in harness.helpers.items()}
    return Plan(
        target.name, target.pdl, target.span_tokens, kernels, programs, roles, dict(memory.sizes), memory.tables
    )


def _program(bucket: Bucket, launches: list[Launch]) -> Program:
    matmuls = routed_matmuls(fused.core for fused in bucket.kernels if fused.core)
    routes: dict[Node, Route] = {}
    for number, (call, launch) in enumerate(zip(bucket.calls, launches, strict=True) if matmuls else ()):
        for ids, place in zip(call.arguments, launch.arguments, strict=True):
            if isinstance(ids, Node) and ids in matmuls and ids not in routes:
                parts = (part for each in matmuls[ids] for part in each.inputs[1].inputs or each.inputs[1:2])
                names = [f"weight:{part.attrs['name']}" for part in parts]
                routes[ids] = Route(number, place, ids.width, matmuls[ids][0].attrs["experts"], names)
    return Program(bucket.stage, bucket.rows, launches, bucket.min_context, list(routes.values()))


def sources_of(buckets: list[Bucket], helpers: dict[str, Source]) -> list[Source]:
    """Returns each distinct kernel of the buckets and the helpers."""
    sources = *helpers.values(), *(call.source for bucket in buckets for call in bucket.calls)
    return list({source.key: source for source in sources if isinstance(source, Source)}.values())


def lasting_values(graph: Graph) -> dict[Node, str]:
    """Returns the activations that outlast their program, and the names of their buffers."""
    crossing = (source for node in graph.nodes() for source in node.inputs if source.rows not in (None, node.rows))
    carried = (node for node in dict.fromkeys(map(stored_as, crossing)) if node.op != "input")
    outputs = {node: name for name, node in graph.outputs.items()}
    return {node: f"hidden:{i}" for i, node in enumerate(carried)} | outputs


class _Memory:
    """Places the values of one bucket after another, and keeps each buffer's largest size."""

    def __init__(self, graphs: list[Graph], harness: Harness, reuse: bool) -> None:
        self.reuse = reuse
        self.lasting = {node: name for graph in graphs for node, name in lasting_values(graph).items()}
        self.sizes = defaultdict(int, harness.buffers)
        self.tables: dict[str, tuple[str, list[Any]]] = {}
        self._table_names: dict[Node | Columns, str] = {}
        self._outputs = {node for graph in graphs for node in graph.outputs.values()}

    def place(self, bucket: Bucket) -> list[Launch]:
        rows = max(ceil_div(bucket.rows, call.row_tile) * call.row_tile for call in bucket.calls)
        offsets = self._pack_arena(bucket, rows)
        launches, arrivals = [], 0
        for call in bucket.calls:
            programs = _evaluate(call.programs, bucket.rows)
            arguments = tuple(self._argument(value, offsets, bucket, rows) for value in call.arguments)
            arrivals = arrivals if call.follows else 0  # launches that run together count in places of their own
            if ARRIVALS in arguments:
                arguments = tuple(each._replace(offset=arrivals) if each == ARRIVALS else each for each in arguments)
                arrivals += 16 * ceil_div(programs, 4)
                self._reserve(ARRIVALS.name, arrivals)
            launches.append(Launch(call.source.key, programs, arguments))
        return launches

    def _pack_arena(self, bucket: Bucket, rows: int) -> dict[Node | Scratch, int]:
        lifetimes = self._lifetimes(bucket.calls)
        sizes = {
            value: _evaluate(value.nbytes, bucket.rows) if isinstance(value, Scratch) else _node_bytes(value, rows)
            for value in lifetimes
        }
        slots = _share_slots(lifetimes, sizes) if self.reuse else {value: i for i, value in enumerate(lifetimes)}
        slot_sizes: dict[int, int] = defaultdict(int)
        for value, slot in slots.items():
            slot_sizes[slot] = max(slot_sizes[slot], ceil_div(sizes[value], ALIGNMENT) * ALIGNMENT)
        starts, end = {}, 0
        for slot, size in slot_sizes.items():
            starts[slot], end = end, end + size
        self._reserve("arena", end)
        return {value: starts[slot] for value, slot in slots.items()}

    def _lifetimes(self, calls: list[Call]) -> dict[Node | Scratch, range]:
        """Returns for each value in the arena the time from its first use to its last. A follower takes no time."""
        lifetimes: dict[Node | Scratch, range] = {}
        for time, call in zip(accumulate(int(not call.follows) for call in calls), calls, strict=True):
            for value in (_home(each) for each in call.arguments if not isinstance(each, Argument)):
                if isinstance(value, Scratch) or (isinstance(value, Node) and self._is_temporary(value)):
                    lifetimes[value] = range(lifetimes[value].start if value in lifetimes else time, time + 1)
        return lifetimes

    def _is_temporary(self, node: Node) -> bool:
        return not node.is_static and node.op not in ("input", "write_kv") and node not in self.lasting

    def _argument(self, value: Value, offsets: dict[Node | Scratch, int], bucket: Bucket, rows: int) -> Argument:
        if isinstance(value, Argument):
            return value
        if isinstance(value, Descriptor):
            node = value.node
            if isinstance(node, Scratch):  # of 16-bit values
                height = _evaluate(node.nbytes, bucket.rows) // (2 * value.columns)
            elif node.is_static:
                height = node.shape[1] if node.attrs.get("transposed") else node.width
            else:  # the caller's buffers have as many rows as fit
                height = 0 if node.op in ("input", "write_kv") or node in self._outputs else rows
            return self._argument(node, offsets, bucket, rows)._replace(matrix=(height, value.columns))
        value = _home(value)
        if isinstance(value, Columns) or (isinstance(value, Node) and value.op == "constant"):
            return self._table(value)
        if isinstance(value, Scratch) or value in offsets:
            return Argument("arena", offsets[value])
        if value in self.lasting:
            self._reserve(self.lasting[value], _node_bytes(value, rows))
            return Argument(self.lasting[value])
        if value.op == "write_kv":
            return Argument(cache_buffer(value.attrs["layer"]))
        return Argument(f"weight:{value.attrs['name']}" if value.op == "weight" else value.attrs["name"])

    def _table(self, value: Node | Columns) -> Argument:
        if value not in self._table_names:
            name = self._table_names[value] = f"table:{len(self.tables)}"
            self.tables[name] = (
                ("int32", value.index.tolist())
                if isinstance(value, Columns)
                else ("float32", list(value.attrs["values"]))
            )
        return Argument(self._table_names[value])

    def _reserve(self, name: str, nbytes: int) -> None:
        self.sizes[name] = max(self.sizes[name], nbytes)


def _home(value: Node | Columns | Scratch | Descriptor) -> Node | Columns | Scratch:
    stored = value.node if isinstance(value, Descriptor) else value
    return stored_as(stored) if isinstance(stored, Node) else stored


def _share_slots(lifetimes: dict[Node | Scratch, range], sizes: dict[Node | Scratch, int]) -> dict[Node | Scratch, int]:
    """Colours the graph of values that are alive together, the largest first."""
    interference, alive = nx.Graph(), list[Node | Scratch]()
    for value, lifetime in lifetimes.items():
        alive = [other for other in alive if lifetimes[other].stop > lifetime.start]
        interference.add_node(value)
        interference.add_edges_from((value, other) for other in alive)
        alive.append(value)
    return nx.greedy_color(interference, lambda *_: sorted(lifetimes, key=lambda value: -sizes[value]))


def _node_bytes(node: Node, rows: int) -> int:
    check_indexable(rows, node.width)
    return rows * node.width * ITEM_BYTES[node.dtype]


@cache
def _evaluate(size: sympy.Expr, rows: int) -> int:
    return int(size.subs(ROWS, rows))
