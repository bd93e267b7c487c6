"""Stores bfloat16 matrices in 12 bits a weight, as `soar.formats.exact12` describes. It changes no value."""

import logging
import math
from functools import partial

import torch
from torch import Tensor

from soar import ops
from soar.export.weights import Checkpoint, blocks
from soar.formats import exact12
from soar.passes.analysis.fusion import Fusion
from soar.passes.pack_weights import PackedGraph
from soar.passes.rewrite import Report
from soar.runtime.artifact.tensor_file import PART_ENDINGS
from soar.runtime.errors import SoarError
from soar.runtime.graph import Graph, Node
from soar.runtime.progress import progress

# Each exception costs a kernel far more time than a code does.
MOST_EXCEPTIONS, MOST_IN_A_ROW = 1e-3, 256
USUAL_EXCEPTIONS = 1.2e-4  # their share in SmolLM2-360M, which random weights are given too

logger = logging.getLogger("soar")


def compress_weights(graph: Graph, report: Report, checkpoint: Checkpoint) -> Graph:
    assert isinstance(graph, PackedGraph)
    fusion = Fusion(graph)
    matrices = [node for node in fusion.users if node.op == "weight" and len(node.shape) == 2]
    with progress("Finding exceptions", len(matrices)) as advance:
        for matrix in matrices:
            name, users = matrix.attrs["name"], fusion.users[matrix]
            recipes = recipes_of(graph.recipes[name], checkpoint)
            report.record("to_exact12", users[0], recipes if isinstance(recipes, str) else None)
            if not isinstance(recipes, str):
                named = {name + ending: recipe for ending, recipe in zip(("", *PART_ENDINGS), recipes, strict=True)}
                graph.recipes |= named
                unpacked = ops.unpack(*(ops.weight(key, each.shape, each.dtype) for key, each in named.items()))
                for user in users:
                    user.inputs = [unpacked if source is matrix else source for source in user.inputs]
            advance(1)
    if kept := [f"{module}: {reason}" for (_, module), reason in report.declined.items()]:
        if not report.fired:
            raise SoarError(f"No matrix of this model suits exact12, so leave that out. The first is in {kept[0]}.")
        logger.warning("%d of %d matrices stay as they are. The first is in %s.", len(kept), len(matrices), kept[0])
    for number, lookup in enumerate(filter(ops.unpacks_rows, fusion.nodes), len(fusion.nodes)):
        lookup.kernel = number  # it has a template of its own
    return graph


def recipes_of(matrix: Node, checkpoint: Checkpoint) -> list[Node] | str:
    """For a matrix's words, scales and exceptions. Or the reason why it stays as it is."""
    rows, width = matrix.shape
    if matrix.dtype != "bfloat16":
        return f"it is in {matrix.dtype}"
    if width % exact12.GROUP:
        return f"its {width} columns are no multiple of {exact12.GROUP}"
    parts = _read_parts(matrix, checkpoint) if checkpoint else _blank_parts(rows, int(rows * width * USUAL_EXCEPTIONS))
    if not parts:
        return "too many of its weights are far larger or smaller than the rest of their row"
    return [ops.to_words(matrix), *map(ops.literal, parts)]


def _read_parts(matrix: Node, checkpoint: Checkpoint) -> list[Tensor]:
    """The lists end in a zero that no row has, so that they are never empty."""
    scales, counts, columns, values = [], [torch.zeros(1, dtype=torch.int64)], [], []
    for block in (each.bfloat16().contiguous() for each in blocks(matrix, checkpoint)):
        scales.append(exact12.choose_scales(block))
        row, column = exact12.encode(block, scales[-1])[1].nonzero(as_tuple=True)
        counts.append(row.bincount(minlength=len(block)))
        columns.append(column.int())
        values.append(block[row, column])
        if sum(map(len, values)) > MOST_EXCEPTIONS * math.prod(matrix.shape) or counts[-1].max() > MOST_IN_A_ROW:
            return []
    lists = (torch.cat([*each, each[0].new_zeros(1)]) for each in (columns, values))
    return [torch.cat(scales), torch.cat(counts).cumsum(0).int(), *lists]


def _blank_parts(rows: int, exceptions: int) -> list[Tensor]:
    """Random weights need only their shapes."""
    values, indices = (partial(torch.empty, dtype=dtype, device="meta") for dtype in (torch.bfloat16, torch.int32))
    return [values(rows, 1), indices(rows + 1), indices(exceptions + 1), values(exceptions + 1)]
