"""Works out a stored weight from its recipe and the checkpoint, a block of rows at a time."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from soar.runtime.artifact.tensor_file import StoredTensor
from soar.runtime.graph import Node, in_order, reference

BLOCK_VALUES = 8 << 20
Checkpoint = Mapping[str, StoredTensor | Tensor]


def blocks(recipe: Node, checkpoint: Checkpoint) -> Iterator[Tensor]:
    """Yields the rows that a recipe makes, in order."""
    if recipe.op == "literal":
        yield recipe.attrs["tensor"]
        return
    if recipe.op == "quantise":
        yield from (reference.operation(recipe)(block.float()) for block in blocks(recipe.inputs[0], checkpoint))
        return
    if len(recipe.shape) == 1:
        steps = in_order([recipe])
        known = {step: _stored(step, checkpoint).float() for step in steps if step.op == "weight"}
        yield reference.Routine([step for step in steps if step not in known])(known)[recipe]
        return
    height = max(1, BLOCK_VALUES // recipe.shape[1])
    for first in range(0, recipe.width, height):
        yield _rows(recipe, np.arange(first, min(first + height, recipe.width)), checkpoint)


def _rows(matrix: Node, index: np.ndarray, checkpoint: Checkpoint) -> Tensor:
    if matrix.op == "weight":
        return _stored(matrix, checkpoint)[torch.from_numpy(index)]
    if matrix.op == "take":
        return _rows(matrix.inputs[0], matrix.attrs["columns"].index[index], checkpoint)
    if matrix.op == "shard_inputs":
        return _rows(matrix.inputs[0], index, checkpoint).narrow(1, matrix.attrs["first"], matrix.shape[1])
    assert matrix.op == "concat"
    block, first = torch.empty(len(index), matrix.shape[1], dtype=torch.float32), 0
    for part in matrix.inputs:
        own = (index >= first) & (index < first + part.width)
        block[torch.from_numpy(own)] = _rows(part, index[own] - first, checkpoint).float()
        first += part.width
    return block


def _stored(weight: Node, checkpoint: Checkpoint) -> Tensor:
    """Returns a weight's tensor, mapped afresh each time so that what has been read does not stay resident."""
    name = weight.attrs["name"]
    tensor = checkpoint[name]
    value = tensor.detach().cpu() if isinstance(tensor, Tensor) else tensor.to_torch()
    return reference.weight_value(weight, {name: value})
