"""Tracks where each element of a traced tensor lives in the graph, and proves that tokens stay apart.

A traced tensor is a node plus a small integer tensor that labels each element with its token and its column.
Ops that only move data run on the labels. If afterwards every element still sits in its own token's place, the whole
chain of them is one `take`; if not, the op mixed tokens.

The token axis is *folded* if each token has several neighbouring places along it, as after `x.reshape(-1, head_size)`.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from soar import ops
from soar.runtime.graph import Node

SAMPLE_TOKENS = 3  # stands for any number of rows
TOKEN_LABEL = 1 << 40  # an element's label is token * TOKEN_LABEL + column


class Unsupported(Exception):
    """The traced op has no faithful lowering. The message completes "it ..."."""


@dataclass(frozen=True)
class View:
    """A traced tensor, as a node and a label for each element."""

    node: Node
    labels: Tensor
    token_axis: int | None  # None for a static value

    @classmethod
    def of(cls, node: Node, shape: Sequence[int], token_axis: int | None) -> "View":
        """Lays the node's columns in order over one token's elements. A single column is repeated."""
        others = [size // SAMPLE_TOKENS if axis == token_axis else size for axis, size in enumerate(shape)]
        columns = torch.arange(node.width).expand(math.prod(others)).reshape(others)
        return cls(node, _for_each_token(node, columns, token_axis), token_axis)

    @classmethod
    def checked(cls, node: Node, labels: Tensor, token_axis: int | None) -> "View":
        """Returns the view, if every token has the same columns, and has them from its own row."""
        view = cls(node, labels, token_axis)
        if token_axis is None and not node.is_static and labels.numel():
            raise Unsupported("mixes tokens")
        if not labels.equal(_for_each_token(node, view.columns(), token_axis)):
            raise Unsupported("gives each token its own part of a constant" if node.is_static else "mixes tokens")
        return view

    @property
    def is_folded(self) -> bool:
        return self.token_axis is not None and self.labels.shape[self.token_axis] > SAMPLE_TOKENS

    def columns(self) -> Tensor:
        """Returns the labels of one token."""
        if self.token_axis is None:
            return self.labels
        return self.labels.tensor_split(SAMPLE_TOKENS, self.token_axis)[0] % TOKEN_LABEL

    def materialise(self) -> Node:
        """Returns a node whose columns are this view's elements in order."""
        if not self.labels.numel():
            raise Unsupported("computes with an empty tensor")
        return ops.take(self.node, self.columns().numpy())

    def expanded(self, shape: Sequence[int], token_axis: int | None) -> "View":
        return View.checked(self.node, self.labels.expand(shape), token_axis)

    def broadcast(self, shape: Sequence[int], token_axis: int | None) -> Node:
        """Returns the view as an operand of a pointwise op whose result has this shape."""
        view = self.expanded(shape, token_axis)
        return self.node if self.node.width == 1 else view.materialise()

    def grouped(self, axes: Sequence[int]) -> tuple[Node, int]:
        """Returns a node in which the elements along `axes` are neighbours, and their number."""
        axes = sorted(axis % self.labels.ndim for axis in axes)
        if self.token_axis in axes or not axes:
            raise Unsupported("mixes tokens")
        if not self.labels.numel():
            raise Unsupported("computes with an empty tensor")
        if self.node.is_static:
            raise Unsupported("reduces or multiplies weights alone")
        order = [axis for axis in range(self.labels.ndim) if axis not in axes] + axes
        group = math.prod(self.labels.shape[axis] for axis in axes)
        return ops.take(self.node, self.columns().permute(order).numpy()), group

    def along_last(self, axes: Sequence[int]) -> tuple[Node, int]:
        """Returns the same, for an op that SOAR knows only along the last axis."""
        node, group = self.grouped(axes)
        if [axis % self.labels.ndim for axis in axes] != [self.labels.ndim - 1]:
            raise Unsupported("works along an axis other than the last")
        return node, group


def _for_each_token(node: Node, columns: Tensor, token_axis: int | None) -> Tensor:
    if token_axis is None:
        return columns
    step = 0 if node.is_static else TOKEN_LABEL
    return torch.cat([columns + token * step for token in range(SAMPLE_TOKENS)], token_axis)


def layout(example: Tensor) -> tuple[list[int], int | None]:
    """Returns a traced tensor's shape with the sample number of tokens, and its token axis."""
    symbolic = [axis for axis, size in enumerate(example.shape) if not str(size).isdigit()]
    if len(symbolic) > 1:
        raise Unsupported("mixes tokens outside transformers' attention interface or soar.attention")
    shape = [_sample_size(size) if axis in symbolic else int(size) for axis, size in enumerate(example.shape)]
    return shape, symbolic[0] if symbolic else None


def _sample_size(size: object) -> int:
    """Returns a symbolic size for the sample, if it is a multiple of the number of tokens."""
    if not (multiple := re.fullmatch(r"(?:(\d+)\*)?[a-zA-Z_]\w*", str(size))):
        raise Unsupported("mixes tokens")
    return int(multiple[1] or 1) * SAMPLE_TOKENS


def share_source(views: Sequence[View]) -> tuple[Node, list[Tensor]]:
    """Returns one node that holds all the views, and their labels in it."""
    offsets: dict[Node, int] = {}
    for view in [view for view in views if view.labels.numel()] or views:
        offsets.setdefault(view.node, sum(node.width for node in offsets))
    if len({node.rows for node in offsets}) > 1:
        raise Unsupported("joins activations with constants")
    return ops.concat(list(offsets)), [view.labels + offsets.get(view.node, 0) for view in views]
