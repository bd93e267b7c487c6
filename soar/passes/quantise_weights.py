"""Stores matrices in a weight format: a checkpoint's own, or the one that was asked for.

Rounding a matrix here is the one thing by which a pass changes the results. A lossy format never takes the head or the
embedding: they are a small share of a large model, and errors in them cost the most.
"""

import logging

from soar import ops
from soar.formats.base import QuantisedFormat
from soar.passes.analysis.fusion import Fusion
from soar.passes.pack_weights import PackedGraph
from soar.passes.published_weights import Grids, is_published, published_parts
from soar.passes.recipes import Checkpoint, blocks
from soar.passes.rewrite import Report
from soar.runtime.errors import SoarError
from soar.runtime.graph import TOKENS, Graph, Node
from soar.runtime.progress import progress

logger = logging.getLogger("soar")


def quantise_weights(
    graph: Graph, report: Report, weight_format: QuantisedFormat, checkpoint: Checkpoint, published: Grids
) -> Graph:
    """Replaces each matrix by a `dequantise` of its parts. If some are `published`, it rounds no others."""
    assert isinstance(graph, PackedGraph)
    fusion = Fusion(graph)
    matrices = [node for node in fusion.users if node.op == "weight" and len(node.shape) == 2]
    with progress("Quantising weights", len(matrices)) as advance:
        for matrix in matrices:
            recipe, users = graph.recipes[matrix.attrs["name"]], fusion.users[matrix]
            if is_published(recipe, published):
                _replace(graph, matrix, users, *published_parts(matrix, recipe, users, published))
                report.record(f"to_{weight_format.name}", users[0], None)
            elif not published and (weight_format.is_lossless or _is_in_the_body(users)):
                recipes = part_recipes(recipe, weight_format, checkpoint)
                if not isinstance(recipes, str):
                    _replace(graph, matrix, users, weight_format, recipes)
                report.record(f"to_{weight_format.name}", users[0], recipes if isinstance(recipes, str) else None)
            advance(1)
    _explain_declined(report, weight_format, len(matrices))
    for number, lookup in enumerate(filter(ops.dequantises_rows, fusion.nodes), len(fusion.nodes)):
        lookup.kernel = number  # it has a template of its own
    return graph


def part_recipes(matrix: Node, weight_format: QuantisedFormat, checkpoint: Checkpoint) -> list[Node] | str:
    """Returns a recipe for each part of a matrix, or the reason why it stays as it is."""
    if matrix.dtype not in weight_format.dtypes:
        return f"it is in {matrix.dtype}"
    parts = weight_format.parts(matrix.shape, blocks(matrix, checkpoint) if checkpoint else None)
    if isinstance(parts, str):
        return parts
    return [
        ops.quantise(matrix, weight_format, role, part) if part.value is None else ops.literal(part.value)
        for role, part in zip(weight_format.roles, parts, strict=True)
    ]


def _is_in_the_body(users: list[Node]) -> bool:
    return all(user.op == "linear" for user in users) and users[0].rows == TOKENS


def _replace(
    graph: PackedGraph, matrix: Node, users: list[Node], weight_format: QuantisedFormat, recipes: list[Node]
) -> None:
    named = dict(zip(weight_format.tensor_names(matrix.attrs["name"]), recipes, strict=True))
    graph.recipes |= named
    parts = [ops.weight(name, recipe.shape, recipe.dtype) for name, recipe in named.items()]
    dequantised = ops.dequantise(parts, weight_format, matrix.shape, matrix.dtype)
    for user in users:
        user.inputs = [dequantised if source is matrix else source for source in user.inputs]


def _explain_declined(report: Report, weight_format: QuantisedFormat, matrices: int) -> None:
    kept = [f"{module}: {reason}" for (_, module), reason in report.declined.items()]
    if kept and not report.fired:
        raise SoarError(
            f"No matrix of this model suits {weight_format.name}, so leave that out. The first is in {kept[0]}."
        )
    if kept:
        logger.warning("%d of %d matrices stay as they are. The first is in %s.", len(kept), matrices, kept[0])
