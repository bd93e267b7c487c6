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
    for q, k, v, log_decay, beta in zip(*operands, strict=True):
        state = state * torch.exp(log_decay if rates is None else log_decay * rates.view(state.shape))
        update = beta * (v - k.mT @ state if node.attrs["delta"] else v)
        state = torch.addcmul(state, k, update)
        results.append((q.mT @ state).flatten())
    return torch.stack(results), state


def convolve(node: Node, past: Tensor, x: Tensor, taps: Tensor) -> Tensor:
    """Returns the convolution at the rows x. `past` has the rows before them, as far as it reaches or the text goes."""
    dilation, by_tap = node.attrs["dilation"], taps.view(-1, node.width)
    reach = (len(by_tap) - 1) * dilation
    padded = torch.cat([x.new_zeros(reach - len(past), node.width), past, x])
    return torch.stack([padded[number * dilation :][: len(x)] * tap for number, tap in enumerate(by_tap)]).sum(0)
