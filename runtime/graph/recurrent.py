"""What the two ops that carry a state compute on neighbouring tokens of one sequence, in torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from soar.runtime.graph import Node


class Operands(NamedTuple):
    """A recurrence's operands. Each is [tokens, heads, keys or 1, values or 1], to broadcast over the state."""

    queries: Tensor  # normalised and scaled
    keys: Tensor  # normalised
    values: Tensor
    log_decay: Tensor
    beta: Tensor

    def rows(self, rows: slice) -> "Operands":
        return Operands(*(each[rows] for each in self))

    def row(self, row: int) -> "Operands":
        return Operands(*(each[row] for each in self))


class Entry(NamedTuple):
    """What one token does to a state."""

    key: Tensor
    update: Tensor
    log_decay: Tensor

    def clone(self) -> "Entry":
        return Entry(*(each.clone() for each in self))


def operands_of(node: Node, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None) -> Operands:
    """Shapes the rows of a recurrence's inputs by head."""
    heads, eps = node.width // node.attrs["value_size"], node.attrs["eps"]

    def by_head(x: Tensor) -> Tensor:
        x = x.unflatten(1, (-1, node.attrs["key_size"], 1))
        if eps is not None:
            x = x * torch.rsqrt(x.square().sum(2, keepdim=True) + eps)
        return x.repeat_interleave(heads // x.shape[1], 1)

    decay_shape = (heads, -1, 1) if node.attrs["decay_per"] == "key" else (heads, 1, -1)
    beta = v.new_ones(len(v), heads) if beta is None else beta
    return Operands(
        by_head(q) * node.attrs["scale"],
        by_head(k),
        v.unflatten(1, (heads, 1, -1)),
        log_decay.unflatten(1, decay_shape),
        beta[..., None, None],
    )


def recur(node: Node, state: Tensor | None, operands: Operands, rates: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the results of some tokens, and the state [heads, keys, values] after them. None is the empty state."""
    _, heads, key_size, _ = operands.keys.shape
    if state is None:
        state = operands.keys.new_zeros(heads, key_size, node.attrs["value_size"])
    results = []
    for row in range(len(operands.keys)):
        result, state, _ = step(node, state, operands.row(row), rates)
        results.append(result)
    return torch.stack(results), state


def step(node: Node, state: Tensor, token: Operands, rates: Tensor | None) -> tuple[Tensor, Tensor, Entry]:
    """Returns one token's result, the state after it, and the entry from which `replay` makes that state again."""
    q, k, v, log_decay, beta = token
    state = _decayed(state, log_decay, rates)
    update = beta * (v - k.mT @ state if node.attrs["delta"] else v)
    state = torch.addcmul(state, k, update)
    return (q.mT @ state).flatten(), state, Entry(k, update, log_decay)


def replay(state: Tensor, entry: Entry, rates: Tensor | None) -> Tensor:
    return torch.addcmul(_decayed(state, entry.log_decay, rates), entry.key, entry.update)


def _decayed(state: Tensor, log_decay: Tensor, rates: Tensor | None) -> Tensor:
    return state * torch.exp(log_decay if rates is None else log_decay * rates.view(state.shape))


def convolve(node: Node, past: Tensor, x: Tensor, taps: Tensor) -> Tensor:
    """Returns the convolution at the rows x. `past` has the rows before them, as far as it reaches or the text goes."""
    dilation, by_tap = node.attrs["dilation"], taps.view(-1, node.width)
    reach = (len(by_tap) - 1) * dilation
    padded = torch.cat([x.new_zeros(reach - len(past), node.width), past, x])
    return torch.stack([padded[number * dilation :][: len(x)] * tap for number, tap in enumerate(by_tap)]).sum(0)
