"""Tensor parallelism: turns the graph into the one that every rank runs, each on its own share of the weights.

A block, such as attention or an MLP, leaves the residual stream by some matmuls and returns to it by another. That
closing matmul is split by its inputs, and an all-reduce adds up the ranks' results. `Shares` splits the rest of the
block to suit. The head is split by vocabulary, and the embedding by width. Experts are split inside each one, and
every rank routes for itself.
"""

import logging
from dataclasses import replace

import numpy as np

from soar import ops
from soar.passes.analysis.routing import routing
from soar.passes.analysis.shares import Shares, StaysWhole
from soar.passes.matcher import op
from soar.passes.rewrite import Match, Outcome, Report, rewrite, rule
from soar.runtime.errors import SoarError
from soar.runtime.graph import TOKENS, Graph, Node

logger = logging.getLogger("soar")


def split_across_ranks(graph: Graph, report: Report, ranks: int) -> Graph:
    nodes = graph.nodes()
    last_matmuls = {node.width: node for node in nodes if node.op == "linear"}
    heads = {last_matmuls[output.width] for output in graph.outputs.values() if output.width in last_matmuls}
    tokens = {node for node in nodes if node.op == "input" and node.attrs["name"] == "tokens"}
    inner, closing = _find_blocks(nodes, tokens, heads)
    _check_size(ranks, [node for node in nodes if node.op == "attention" or node in closing])
    embeddings = {node for node in nodes if node.op == "lookup" and ops.unreplace(node.inputs[1])[0] in tokens}
    shares = Shares(inner)

    @rule(op("input"))
    def share_tokens(m: Match) -> Outcome:
        """Broadcasts the tokens of rank 0. Only it samples, so the ranks cannot come to disagree on the text."""
        return ops.broadcast(m.root) if m.root in tokens and m.users[m.root][0].op != "broadcast" else None

    @rule(op("lookup", "table", "index"))
    def split_embedding(m: Match) -> Outcome:
        if m.root not in embeddings:
            return None
        if m.root.width % ranks:
            return f"its width, {m.root.width}, is no multiple of {ranks}"
        return ops.all_gather(ops.lookup(ops.shard_inputs(m["table"], ranks), m["index"]), ranks)

    @rule(op("linear"))
    def split_block(m: Match) -> Outcome:
        if m.root not in closing:
            return None
        x, matrix, *indexing = m.root.inputs
        by_pick = np.arange(x.width).reshape(-1, ranks, matrix.shape[1] // ranks)
        try:
            x = shares.of(x, by_pick.swapaxes(0, 1).reshape(ranks, -1))
        except StaysWhole as reason:
            return str(reason)
        return ops.all_reduce(replace(m.root, inputs=[x, ops.shard_inputs(matrix, ranks), *indexing], dtype="float32"))

    @rule(op("linear", "x", "matrix"))
    def split_head(m: Match) -> Outcome:
        """Gives each rank a share of the vocabulary. The last token's row is repeated until the shares are equal."""
        if m.root not in heads:
            return None
        rows, width = m.root.shape
        index = np.arange(width + -width % ranks).clip(max=width - 1).reshape(ranks, -1)
        part = replace(m.root, inputs=[m["x"], ops.shard(m["matrix"], index)], shape=(rows, index.shape[1]))
        return ops.take(ops.all_gather(part, ranks), np.arange(width))

    graph = rewrite(graph, [share_tokens, split_embedding, split_block, split_head], report)
    if whole := [(module, reason) for (_, module), reason in report.declined.items()]:
        logger.warning("Every rank computes the whole of %d blocks. The first ends in %s: %s.", len(whole), *whole[0])
    return graph


def _find_blocks(nodes: list[Node], tokens: set[Node], heads: set[Node]) -> tuple[set[Node], set[Node]]:
    """Returns the nodes inside blocks, and the matmuls that close them. Tokens reach the stream by no matmul."""
    stream, inner, closing = set[Node](), set[Node](), set[Node]()
    outside, projections = heads | routing(nodes), _projections(nodes)
    for node in (node for node in nodes if node.rows == TOKENS and node not in outside):
        if node.op == "linear":
            closes = node.inputs[0] in inner and node not in projections and not _ends_low_rank_pair(node)
            (closing if closes else inner).add(node)
        elif node.traits.keeps_state and not inner.isdisjoint(node.inputs):  # even if its keys follow an all-reduce
            inner.add(node)
        elif node in tokens or any(source in stream or source in closing for source in node.inputs):
            stream.add(node)
        elif any(source in inner for source in node.inputs):
            inner.add(node)
    return inner, closing


def _ends_low_rank_pair(matmul: Node) -> bool:
    """Whether it only widens the result of another matmul, which is then cheap to compute whole on every rank."""
    x = matmul.inputs[0]
    return ops.untake(x)[0].op == "linear" and x.width < matmul.width


def _projections(nodes: list[Node]) -> set[Node]:
    """Returns the matmuls that give attention its operands. One that reads a latent leaves that whole on every rank."""
    found = set[Node]()
    for node in reversed(nodes):
        activations = [source for source in node.inputs if not source.is_static and source.width > 1]  # not a scale
        passes_on = node.traits.kind == "row" and (node.op in ("concat", "rotary") or len(activations) == 1)
        if node.op == "attention" or (node in found and passes_on):
            found.update(activations)
    return {node for node in found if node.op == "linear"}


def _check_size(ranks: int, cores: list[Node]) -> None:
    if obstacle := _obstacle(ranks, cores):
        most = min(core.inputs[0].width // core.attrs.get("head_size", 1) for core in cores)
        sizes = ", ".join(str(size) for size in range(1, most + 1) if not _obstacle(size, cores))
        raise SoarError(f"tensor_parallel_size is {ranks}, and {obstacle}. The sizes that divide this model: {sizes}.")


def _obstacle(ranks: int, cores: list[Node]) -> str | None:
    for core in cores:
        width = core.inputs[1].shape[1] if core.op == "linear" else core.inputs[0].width
        if core.op == "attention":
            heads, kv_heads = width // core.attrs["head_size"], core.attrs["kv_heads"]
            if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
                return f"{core.module} has {heads} heads and {kv_heads} KV heads"
        elif width % ranks:
            return f"{core.module} has {width} inputs"
    return None
