"""What each op means, in torch. The CPU backend runs these, and passes and kernels are judged by them."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from soar.formats import format_of
from soar.formats.fp8 import FP8_MAX, LEAST_REACH, Fp8
from soar.runtime.graph import Graph, Node, recurrent
from soar.runtime.graph.pointwise import POINTWISE

Operation = Callable[..., Tensor]
FEW_ROWS = 32  # up to which BLAS is faster with the weights on the left


class Cache(Protocol):
    """What a step's sequences keep between steps, as the ops that touch it see it."""

    def write(self, node: Node, values: Tensor, slots: Tensor) -> Tensor: ...

    def attend(self, node: Node, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        """Runs `attend` on each sequence. `keys` and `values` are what `write` returned in this step."""

    def convolve(self, node: Node, x: Tensor, taps: Tensor) -> Tensor:
        """Runs `recurrent.convolve` on each sequence."""

    def recur(self, node: Node, operands: recurrent.Operands, rates: Tensor | None) -> Tensor:
        """Runs `recurrent.recur` on each sequence."""


class Collectives(Protocol):
    """The other ranks of a split model, as `soar.ops` describes these ops."""

    rank: int  # of this process

    def broadcast(self, x: Tensor) -> Tensor: ...

    def all_reduce(self, x: Tensor) -> Tensor: ...

    def all_gather(self, x: Tensor) -> Tensor: ...


class WholeSequences:
    """Stands in for the pool in a step that holds some sequences whole, one after another."""

    def __init__(self, lengths: list[int]) -> None:
        self._lengths = lengths

    def write(self, node: Node, values: Tensor, slots: Tensor) -> Tensor:
        return values

    def attend(self, node: Node, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        keys, values = (each.unflatten(1, (node.attrs["kv_heads"], -1)).transpose(0, 1) for each in (keys, values))
        lengths = self._lengths
        sequences = zip(queries.split(lengths), keys.split(lengths, 1), values.split(lengths, 1), strict=True)
        return torch.cat([attend(node, *sequence, sinks) for sequence in sequences])

    def convolve(self, node: Node, x: Tensor, taps: Tensor) -> Tensor:
        return torch.cat([recurrent.convolve(node, x[:0], rows, taps) for rows in x.split(self._lengths)])

    def recur(self, node: Node, operands: recurrent.Operands, rates: Tensor | None) -> Tensor:
        sequences = (operands.rows(slice(*rows)) for rows in pairwise([0, *accumulate(self._lengths)]))
        return torch.cat([recurrent.recur(node, None, sequence, rates)[0] for sequence in sequences])


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def take(node: Node, x: Tensor) -> Tensor:
    columns, axis = node.attrs["columns"], 0 if node.is_static else 1
    if (columns.step or 0) > 0:
        return x[(slice(None),) * axis + (slice(columns.index[0], columns.index[-1] + 1, columns.step),)]
    return x.index_select(axis, torch.from_numpy(columns.index))


def topk(node: Node, x: Tensor) -> Tensor:
    groups = x.unflatten(1, (-1, node.attrs["group"]))
    order = groups.sort(dim=2, descending=True, stable=True).indices  # torch.topk leaves the order of ties open
    return order[..., : node.width // groups.shape[1]].flatten(1).int()


def gather(node: Node, x: Tensor, index: Tensor) -> Tensor:
    groups = x.expand(len(index), -1).unflatten(1, (-1, node.attrs["group"]))
    return groups.gather(2, index.long().unflatten(1, (groups.shape[1], -1))).flatten(1)


def scatter(node: Node, x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return x.float().expand(len(index), -1).scatter(1, index.long(), values.float().expand(index.shape))


def linear(node: Node, x: Tensor, weight: Tensor, ids: Tensor | None = None, shares: Tensor | None = None) -> Tensor:
    if ids is None:
        return _product(x, weight)
    experts, ids = weight.unflatten(0, (node.attrs["experts"], -1)), ids.long().expand(len(x), -1)
    inputs = x.unflatten(1, (-1, weight.shape[1])).expand(*ids.shape, -1)
    picks = x.new_empty(*ids.shape, experts.shape[1])
    for expert in ids.unique():
        picks[ids == expert] = _product(inputs[ids == expert], experts[expert])
    return picks.flatten(1) if shares is None else (picks * shares[..., None]).sum(1)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """Multiplies by a matrix. Some BLAS builds use one thread for one row, so that becomes a batch of parts."""
    if 1 < len(x) <= FEW_ROWS:
        return (weight @ x.T).T.contiguous()
    parts = math.gcd(len(weight), torch.get_num_threads())
    if len(x) > 1 or parts == 1 or not weight.is_contiguous():
        return functional.linear(x, weight)
    return torch.bmm(x.expand(parts, 1, -1), weight.unflatten(0, (parts, -1)).mT).view(1, -1)


def fp8_scales(node: Node, x: Tensor) -> Tensor:
    return x.unflatten(1, (node.width, -1)).abs().amax(2).clamp(min=LEAST_REACH) / FP8_MAX


def to_fp8(node: Node, x: Tensor, scales: Tensor) -> Tensor:
    return (x / scales.repeat_interleave(node.width // scales.shape[1], 1)).to(torch.float8_e4m3fn).float()


def norm(node: Node, x: Tensor) -> Tensor:
    normalise = functional.layer_norm if node.attrs["centred"] else functional.rms_norm
    group = node.attrs["group"]
    return normalise(x.unflatten(1, (-1, group)), (group,), eps=node.attrs["eps"]).flatten(1)


def rotary(node: Node, x: Tensor, angles: Tensor) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    pairs = torch.view_as_complex(x.unflatten(1, (-1, node.attrs["head_size"] // 2, 2)))
    turns = torch.complex(*angles.chunk(2, 1))
    pairs[..., : turns.shape[1]] *= turns[:, None]
    return x


def attention(node: Node, queries: Tensor, *others: Tensor) -> Tensor:
    """Computes attention within one whole sequence."""
    return paged_attention(node, WholeSequences([len(queries)]), queries, *others)


def attend(node: Node, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
    """Attends from a sequence's last queries to its keys and values, which are [KV heads, length, size].

    `queries` is [count, KV heads, group, size]. What it has beyond the keys' size scores the values.
    """
    (count, kv_heads, group, size), (_, length, head_size) = queries.shape, keys.shape
    window, softcap = node.attrs["window"], node.attrs["softcap"]
    grouped = queries.permute(1, 2, 0, 3).flatten(1, 2) * node.attrs["scale"]
    scores = grouped[..., :head_size] @ keys.mT
    if size > head_size:
        scores += grouped[..., head_size:] @ values.mT
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if count > 1 or window:
        age = torch.arange(length - count, length)[:, None] - torch.arange(length)
        scores.unflatten(1, (-1, count)).masked_fill_((age < 0) | (age >= (window or length)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(kv_heads, group, 1).repeat_interleave(count, 1)], 2)
    return (scores.softmax(-1)[..., :length] @ values).unflatten(1, (-1, count)).permute(2, 0, 1, 3).flatten(1)


def write_kv(node: Node, cache: Cache, x: Tensor, slots: Tensor, scales: Tensor | None = None) -> Tensor:
    return cache.write(node, x.float() if scales is None else (x / scales).to(torch.float8_e4m3fn).float(), slots)


def paged_attention(node: Node, cache: Cache, queries: Tensor, keys: Tensor, values: Tensor, *others: Tensor) -> Tensor:
    extras, kv_heads = dict(zip(node.extras, others, strict=True)), node.attrs["kv_heads"]

    def scaled(x: Tensor, size: str, scale: str) -> Tensor:
        """Returns x by KV head and query head, times the scales of an FP8 pool."""
        x = x.unflatten(1, (kv_heads, -1, node.attrs[size]))
        return x * extras[scale].view(kv_heads, 1, -1) if scale in extras else x

    queries = scaled(queries, "head_size", "key_scale")
    if "value_queries" in extras:
        queries = torch.cat([queries, scaled(extras["value_queries"], "value_size", "value_scale")], 3)
    attended = cache.attend(node, queries, keys, values, extras.get("sinks"))
    return scaled(attended, "value_size", "value_scale").flatten(1)


def causal_conv(node: Node, cache: Cache | None, x: Tensor, taps: Tensor) -> Tensor:
    return (cache or WholeSequences([len(x)])).convolve(node, x, taps)


def recurrence(
    node: Node, cache: Cache | None, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, *rest: Tensor
) -> Tensor:
    extras = dict(zip(node.extras, rest, strict=True))
    operands = recurrent.operands_of(node, q, k, v, decay, extras.get("beta"))
    return (cache or WholeSequences([len(q)])).recur(node, operands, extras.get("rates"))


REFERENCES: dict[str, Operation] = {
    "constant": lambda node: torch.tensor(node.attrs["values"], dtype=torch.float32, device="cpu"),
    "lookup": lambda node, table, index: table[index].flatten(1),
    "topk": topk,
    "gather": gather,
    "scatter": scatter,
    "linear": linear,
    "quantise": lambda node, matrix: format_of(node.attrs).encode(node.attrs["role"], matrix),
    "pack": lambda node, plain: format_of(node.attrs).pack(node.attrs["role"], plain),
    "dequantise": lambda node, *parts: format_of(node.attrs).decode(*parts),
    "literal": lambda node: widened(node.attrs["tensor"]),
    "transpose_heads": lambda node, matrix: matrix.unflatten(0, (node.attrs["heads"], -1)).mT.flatten(0, 1),
    "take": take,
    "concat": lambda node, *parts: torch.cat(parts, 0 if node.is_static else 1),
    "mean": lambda node, x: x.unflatten(1, (node.width, -1)).mean(2),
    "sum": lambda node, x: x.unflatten(1, (node.width, -1)).sum(2),
    "amax": lambda node, x: x.unflatten(1, (node.width, -1)).amax(2),
    "where": lambda node, chosen, first, second: torch.where(chosen != 0, first, second),  # torch's takes only bools
    "fp8_scales": fp8_scales,
    "to_fp8": to_fp8,
    "from_fp8": lambda node, codes, scales: Fp8().decode(codes, scales),
    "norm": norm,
    "rotary": rotary,
    "attention": attention,
    "write_kv": write_kv,
    "paged_attention": paged_attention,
    "causal_conv": causal_conv,
    "recurrence": recurrence,
}


def operation(node: Node, cache: Cache | None = None, group: Collectives | None = None) -> Operation:
    """Returns the function from the values of a node's inputs to its own."""
    compute = _operation(node, cache, group)
    reads_integers = any(source.rows and source.dtype == "int32" for source in node.inputs)
    if reads_integers and not node.traits.keeps_integers:  # they would overflow, or fail
        dtype = torch.int32 if node.dtype == "int32" else torch.float32
        return lambda *operands: compute(*(operand.float() for operand in operands)).to(dtype)
    return compute


def _operation(node: Node, cache: Cache | None, group: Collectives | None) -> Operation:
    if node.op in POINTWISE and node.op not in REFERENCES:
        function = POINTWISE[node.op]
        compute = partial(attrgetter(function.torch)(torch), **dict(function.options))
        return lambda *operands: compute(*operands).float()
    if node.traits.uses_cache or node.traits.keeps_state:
        assert cache is not None or node.traits.keeps_state  # then its rows are one whole sequence
        return partial(REFERENCES[node.op], node, cache)
    if node.traits.kind == "collective":
        return getattr(group, node.op)
    return partial(REFERENCES[node.op], node)


class Routine:
    """Some nodes in order, ready to run many times. A value that nothing later reads is dropped at once."""

    def __init__(
        self,
        nodes: Sequence[Node],
        cache: Cache | None = None,
        keep: Sequence[Node] = (),
        group: Collectives | None = None,
    ) -> None:
        last_reader = {source: node for node in nodes for source in node.inputs if source not in keep}
        self._steps = [
            (node, operation(node, cache, group), {source for source in node.inputs if last_reader.get(source) is node})
            for node in nodes
        ]

    def __call__(self, known: Mapping[Node, Tensor]) -> dict[Node, Tensor]:
        values = dict(known)
        for node, compute, finished in self._steps:
            values[node] = compute(*[values[source] for source in node.inputs])
            for source in finished:
                del values[source]
        return values


def weight_value(node: Node, tensors: Mapping[str, Tensor]) -> Tensor:
    tensor = tensors[node.attrs["name"]]
    return (tensor.mT if node.attrs.get("transposed") else tensor).reshape(node.shape)


def static_value(root: Node, tensors: Mapping[str, Tensor]) -> Tensor:
    """Returns the value of a node that depends only on weights, such as a recipe."""
    return evaluate(Graph({"value": root}), {}, tensors)[root]


def run(
    graph: Graph, inputs: Mapping[str, Tensor], tensors: Mapping[str, Tensor], cache: Cache | None = None
) -> dict[str, Tensor]:
    """Returns the outputs of a graph at any stage of compilation, in float32. An input of width 1 may be a vector."""
    values = evaluate(graph, inputs, tensors, cache)
    return {name: values[node] for name, node in graph.outputs.items()}


def evaluate(
    graph: Graph,
    inputs: Mapping[str, Tensor],
    tensors: Mapping[str, Tensor],
    cache: Cache | None = None,
    keep: Sequence[Node] = (),
) -> dict[Node, Tensor]:
    """Returns the values of the graph's outputs, and of the nodes to `keep`."""
    nodes = graph.nodes()
    known = {node: widened(inputs[node.attrs["name"]]).reshape(-1, node.width) for node in nodes if node.op == "input"}
    known |= {node: widened(weight_value(node, tensors)) for node in nodes if node.op == "weight"}
    return Routine([node for node in nodes if node not in known], cache, [*graph.outputs.values(), *keep])(known)
