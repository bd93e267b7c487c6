"""Tensors that are read some rows at a time, so that a stack of experts is never whole in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from soar.runtime.artifact.tensor_file import StoredTensor
from soar.runtime.graph.columns import Strided


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose `rows` are computed when they are asked for. A row runs along the last axis.

    At least one must be asked for.
    """

    shape: tuple[int, ...]
    rows: Callable[[np.ndarray], Tensor]

    def to_torch(self) -> Tensor:
        return self.rows(np.arange(math.prod(self.shape[:-1]))).view(self.shape)


AnyTensor = LazyTensor | StoredTensor | Tensor


@dataclass(frozen=True)
class Assembly:
    """How a model's parameter is made of the rows of stored tensors, as a stack is made of its experts."""

    shape: tuple[int, ...]
    parts: tuple[StoredTensor, ...]
    order: Strided  # for each row, its place among the parts' rows, with one part under another
    is_transposed: bool = False  # whether each part's last two axes are swapped first

    @classmethod
    def of(cls, stored: StoredTensor, is_transposed: bool = False) -> "Assembly":
        """Returns the parameter that is one whole tensor."""
        shape = swapped(stored.shape) if is_transposed else stored.shape
        return cls(shape, (stored,), Strided(0, ((math.prod(shape[:-1] or shape), 1),)), is_transposed)

    def tensor(self, read: Callable[[StoredTensor, bool], LazyTensor]) -> LazyTensor:
        """Returns the rows in their order. `read` gives a part's, which may be its values or a plain part."""
        if len(self.parts[0].shape) < 2:  # the rows of vectors are their single values
            values = torch.cat([read(part, False).to_torch().flatten() for part in self.parts])
            return lazy(values[self.order.expand()].view(self.shape))
        parts = [read(part, self.is_transposed) for part in self.parts]
        starts = np.cumsum([0, *(math.prod(part.shape[:-1]) for part in parts)])

        def rows(index: np.ndarray) -> Tensor:
            return joined_rows(lambda part, own: parts[part].rows(own), starts, self.order.expand()[index])

        return LazyTensor((*self.shape[:-1], parts[0].shape[-1]), rows)


def whole(tensor: AnyTensor) -> Tensor:
    """Returns the values. A stored tensor is mapped afresh, so that what has been read does not stay resident."""
    return tensor.detach().cpu() if isinstance(tensor, Tensor) else tensor.to_torch()


def lazy(tensor: AnyTensor, transposed: bool = False) -> LazyTensor:
    """Returns a tensor by its rows, or by the rows of each of its matrices' transposes."""
    if isinstance(tensor, LazyTensor):
        return _transpose(tensor) if transposed else tensor
    shape = swapped(tuple(tensor.shape)) if transposed else tuple(tensor.shape)
    height, width = (1, 1, *shape)[-2:]

    def rows(index: np.ndarray) -> Tensor:
        if transposed:  # reshaping it to [rows, width] would copy the whole stack
            return whole(tensor).mT.reshape(-1, height, width)[index // height, index % height]
        return whole(tensor).reshape(-1, width).index_select(0, torch.from_numpy(index))

    return LazyTensor(shape, rows)


def joined_rows(read: Callable[[int, np.ndarray], Tensor], starts: np.ndarray, index: np.ndarray) -> Tensor:
    """Returns rows of some parts that lie one under another, each from its start. `read` gives a part's own rows."""
    owners = np.searchsorted(starts, index, side="right") - 1
    return _in_order([read(owner, index[owners == owner] - starts[owner]) for owner in np.unique(owners)], owners)


def swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def _transpose(tensor: LazyTensor) -> LazyTensor:
    """Transposes each matrix, and reads one of them at a time."""
    height, width = tensor.shape[-2:]

    def rows(index: np.ndarray) -> Tensor:
        owners, places = np.divmod(index, width)
        matrices = ((each, tensor.rows(each * height + np.arange(height))) for each in np.unique(owners))
        return _in_order([matrix.T[places[owners == each]] for each, matrix in matrices], owners)

    return LazyTensor(swapped(tensor.shape), rows)


def _in_order(pieces: list[Tensor], owners: np.ndarray) -> Tensor:
    """Joins rows that were read owner by owner, the lowest first, into the order in which they were asked for."""
    if len(pieces) == 1:
        return pieces[0]
    dtype = reduce(torch.promote_types, {piece.dtype for piece in pieces})
    joined = torch.cat([piece.to(dtype) for piece in pieces])
    if (np.diff(owners) >= 0).all():
        return joined
    return joined.index_select(0, torch.from_numpy(owners.argsort(kind="stable").argsort()))
