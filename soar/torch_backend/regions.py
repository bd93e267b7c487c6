"""Finds the runs of traced ops that SOAR can compile, and lowers each to a graph."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import SymBool, SymFloat, SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from soar import ops
from soar.frontend.aten import MOVEMENTS, TRANSPOSES
from soar.frontend.lower import attribute, lower_op
from soar.frontend.origins import source_lines
from soar.frontend.precision import HALVES, Precision
from soar.frontend.traced import FLOATS, is_mutation, op_name
from soar.frontend.views import Unsupported, View, layout
from soar.passes.pack_weights import PackedGraph
from soar.passes.rewrite import settle_outputs
from soar.runtime.graph import Graph, Node, in_order
from soar.targets import TARGETS
from soar.torch_backend.flattening import DTYPES, KNOWN, RESHAPES, Flattener

MAX_GROUP = 1 << 16  # one program holds all the values that it reduces
# A kernel's expression is a tree, built by recursion. Each step of a loop that reads its last value twice doubles it.
MAX_DEPTH, MAX_TERMS = 100, 1 << 12
HAS_NO_EFFECT = KNOWN | MOVEMENTS | {"getitem"}  # unless it works in place


class Port(NamedTuple):
    """A value that a region takes or gives."""

    name: str  # of its input, weight or output in the graph
    source: fx.Node
    dtype: torch.dtype
    shape: tuple[int, ...]  # of one row, unless it is a weight
    is_weight: bool  # whether all rows share it
    is_number: bool  # whether it is a Python number that changes between calls
    is_transposed: bool = False  # whether it is its transpose that is contiguous


@dataclass
class Region:
    """Some traced ops, and the graph that computes them."""

    members: list[fx.Node]
    graph: Graph
    operands: list[Port]
    results: list[Port]
    leading_rank: int  # how many dimensions of its activations are rows
    device: torch.device

    @property
    def ports(self) -> list[Port]:
        return self.operands + self.results

    def optimised(self, graph: Graph) -> "Region":
        """Returns the region with its graph after the passes, and an operand for each weight of that."""
        assert isinstance(graph, PackedGraph)
        ports = {port.name: port for port in self.operands}
        packed = (node for node in graph.nodes() if node.op == "weight")
        weights = [_in_place(node, graph.recipes[node.attrs["name"]], ports) for node in packed]
        return replace(self, graph=graph, operands=[*(ports[name] for name in graph.inputs()), *weights])


def _in_place(weight: Node, recipe: Node, ports: Mapping[str, Port]) -> Port:
    """Returns the port of a packed weight. It marks a matrix as transposed if that is how it lies in memory."""
    assert recipe.op == "weight", "nothing of a weight is computed ahead"
    port = ports[recipe.attrs["name"]]._replace(name=weight.attrs["name"])
    if len(weight.shape) == 1:
        return port
    example = port.source.meta["val"]
    flips = not example.is_contiguous() and example.T.is_contiguous()
    weight.attrs = weight.attrs | {"transposed": flips != bool(recipe.attrs.get("transposed"))}
    if flips and op_name(port.source) in ("t", "numpy_T", "mT") and port.source.all_input_nodes[0].op == "placeholder":
        return port._replace(source=port.source.all_input_nodes[0])  # which saves making two views in each call
    return port._replace(is_transposed=flips)


class _Declined(Exception):
    """An op must run eagerly. The arguments are the op and the reason."""


def find_regions(graph: fx.Graph, dynamic: Collection[sympy.Symbol], eager: dict[fx.Node, str]) -> Iterator[Region]:
    """Yields regions, each of which the caller must replace in the graph. `eager` gets the reason for each other op."""
    done = next(iter(graph.nodes))
    while (first := done.next).op != "output":
        if first in eager or not isinstance(first.target, torch._ops.OpOverload) or _is_number(first):
            done = first
            continue
        try:
            region = _lower(_grow(first, dynamic, eager))
        except _Declined as declined:
            eager[declined.args[0]] = str(declined.args[1]).replace("token", "row")
        else:
            yield region


def _grow(first: fx.Node, dynamic: Collection[sympy.Symbol], eager: Collection[fx.Node]) -> Flattener:
    """Takes ops from `first` on. It passes over one that it cannot take, if that may as well run before them all."""
    try:
        if op_name(first) in RESHAPES | TRANSPOSES:
            raise Unsupported("only reshapes or transposes, which needs no kernel")
        flat = Flattener(first, dynamic)
        _check_device(flat.device)
        flat.add(first)
    except Unsupported as reason:
        raise _Declined(first, reason) from None
    node = first.next
    while (node not in eager and _try_to_add(flat, node)) or _can_run_first(node, flat.copies):
        node = node.next
    return flat


def _check_device(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and target_name(device) not in TARGETS):
        raise Unsupported(f"is on {device}, for which SOAR has no kernels")


def target_name(device: torch.device) -> str:
    return "sm{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else "cpu"


def _try_to_add(flat: Flattener, node: fx.Node) -> bool:
    try:
        flat.add(node)
    except Unsupported:
        return False
    return True


def _can_run_first(node: fx.Node, members: Collection[fx.Node]) -> bool:
    has_no_effect = _is_number(node) or (op_name(node) in HAS_NO_EFFECT and not is_mutation(node))
    return has_no_effect and not any(source in members for source in node.all_input_nodes)


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), int | float | SymInt | SymFloat | SymBool)


def _lower(flat: Flattener) -> Region:
    """Lowers the copies of a region's ops. Kernels skip the roundings to a dtype that its operands are in."""
    results = [node for node in flat.copies if any(user not in flat.copies for user in node.users)]
    _check_results(results, flat)
    flat.graph.output([flat.copies[node] for node in results])
    values: dict[fx.Node, Any] = {copy: _leaf(copy) for copy in flat.placeholders.values()}
    operand_dtypes = {source.meta["val"].dtype for source, *_ in flat.placeholders if not _is_number(source)}
    precision = Precision(list(flat.copies.values()), (), operand_dtypes.intersection(HALVES))
    for node, copy in flat.copies.items():
        try:
            values[copy] = lower_op(copy, values, precision)
        except Unsupported as reason:
            raise _Declined(node, reason) from None
        if isinstance(values[copy], View):
            attribute(values[copy].node, _module_path(node), source_lines(node))
            _check_size(node, values[copy].node)
    ports = [_port(f"output{number}", node, flat.copies[node]) for number, node in enumerate(results)]
    graph = Graph({port.name: values[flat.copies[port.source]].materialise() for port in ports})
    settle_outputs(graph, {port.name: FLOATS[port.dtype] for port in ports})
    for each in graph.nodes():  # lowering takes a model's weights and projections for finite, and these may not be
        each.op = {"maximum": "max", "minimum": "min"}.get(each.op, each.op)
    operands = [_port(copy.name, key[0], copy) for key, copy in flat.placeholders.items()]
    return Region(list(flat.copies), graph, operands, ports, len(flat.lead), flat.device)


def _check_results(results: list[fx.Node], flat: Flattener) -> None:
    """Declines an op whose result would differ from a new, contiguous tensor. One that nothing reads goes too."""
    if not results:
        raise _Declined(next(reversed(flat.copies)), "has a result that nothing reads")
    taken = [source.meta["val"].untyped_storage() for source, *_ in flat.placeholders if not _is_number(source)]
    for node in results:
        value = node.meta["val"]
        if not isinstance(value, Tensor) or any(value.untyped_storage() is storage for storage in taken):
            raise _Declined(node, "gives a view of another tensor, which needs no kernel")
        if value.dtype not in DTYPES:
            raise _Declined(node, f"gives a tensor of {value.dtype}")
        if not value.is_contiguous():
            raise _Declined(node, "gives a tensor that is not contiguous")
        if statically_known_true(value.untyped_storage().nbytes() > value.numel() * value.element_size()):
            raise _Declined(node, "gives a part of another tensor, which needs no kernel")
        taken.append(value.untyped_storage())


def _check_size(node: fx.Node, lowered: Node) -> None:
    """Declines an op that reduces too many values, or would make a kernel's expression too large."""
    depths: dict[Node, int] = {}
    terms: dict[Node, int] = {}
    for each in in_order([lowered]):
        if each.attrs.get("group", 0) > MAX_GROUP:
            raise _Declined(node, f"reduces over more than {MAX_GROUP} values")
        inlined = [] if each.op == "linear" else each.inputs
        reads = 4 if each.op == "norm" else 1  # a LayerNorm names its input four times
        depths[each] = 1 + max((depths[source] for source in inlined), default=0)
        terms[each] = 1 + reads * sum(terms[source] for source in inlined)
    if depths[lowered] > MAX_DEPTH or terms[lowered] > MAX_TERMS:
        raise _Declined(node, "ends a chain of ops that is too long for one kernel")


def _leaf(placeholder: fx.Node) -> View | Node:
    shape, row_axis = layout(placeholder.meta["val"])
    name, dtype = placeholder.name, FLOATS[placeholder.meta["val"].dtype]
    if placeholder.meta["role"] == "matrix":
        return ops.weight(name, tuple(shape), dtype)
    if row_axis is None:
        return View.of(ops.weight(name, (math.prod(shape),), dtype), shape, None)
    return View.of(ops.graph_input(name, math.prod(shape[1:]), dtype), shape, row_axis)


def _port(name: str, source: fx.Node, copy: fx.Node) -> Port:
    shape, row_axis = layout(copy.meta["val"])
    is_weight = row_axis is None
    return Port(
        name, source, copy.meta["val"].dtype, tuple(shape if is_weight else shape[1:]), is_weight, _is_number(source)
    )


def _module_path(node: fx.Node) -> str:
    """Returns the op's innermost module, without the variable that Dynamo names first, as in L['self'].mlp."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return re.sub(r"^\w\['\w+'\]\.?", "", paths[-1]) if paths else ""
