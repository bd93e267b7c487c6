"""bfloat16 in 12 bits, losing nothing. docs/exact12.md gives the layout.

A code is a bfloat16 whose four highest exponent bits are zero. Times its row's scale, a power of two, it is the weight.
A weight that has no code is an exception: its code is zero, and a list holds its value.
"""

from typing import NamedTuple

import torch
from torch import Tensor

CODE_BITS, SPARE_BITS = ~0x7800, 0x7800
GROUP = 64  # columns, whose four quarters share 16 words of each plane
BINADES = 15  # that codes cover in full


class Exceptions(NamedTuple):
    """Row r has the entries from starts[r] to starts[r + 1]. One whose value is zero changes nothing."""

    starts: Tensor
    columns: Tensor
    values: Tensor


def choose_scales(matrix: Tensor) -> Tensor:
    """For each row, the scale under which most of its weights have a code."""
    exponents = matrix.view(torch.int16) >> 7 & 0xFF
    bins = 256 * torch.arange(len(matrix), dtype=torch.int32)[:, None] + exponents
    up_to = bins.flatten().bincount(minlength=256 * len(matrix)).view(-1, 256).cumsum(1)
    shifts = (up_to[:, BINADES : BINADES + 128] - up_to[:, :128]).argmax(1, keepdim=True)
    return ((shifts + 127) << 7).short().view(torch.bfloat16)


def encode(matrix: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and which weights are exceptions."""
    codes = (matrix / scales).view(torch.int16) & CODE_BITS
    missed = _decode(codes, scales).view(torch.int16) != matrix.view(torch.int16)
    return codes.masked_fill_(missed, 0), missed


def to_words(matrix: Tensor) -> Tensor:
    """Three planes side by side. Each has one quarter's codes, and in its spare bits a third of the last's."""
    codes, _ = encode(matrix, choose_scales(matrix))
    first, second, third, last = codes.unflatten(1, (-1, 4, GROUP // 4)).unbind(2)
    spares = last << 11, last << 7, (last & 0x700) << 3 | (last >> 1 & 0x4000)
    planes = [own | (spare & SPARE_BITS) for own, spare in zip((first, second, third), spares, strict=True)]
    return torch.stack(planes, 1).flatten(1)


def quarters(first: Tensor, second: Tensor, third: Tensor, scales: Tensor) -> list[Tensor]:
    """The four weights that each three words hold."""
    last = (first >> 11 & 0xF) | (second >> 7 & 0xF0) | (third >> 3 & 0x700) | (third << 1 & -0x8000)
    return [_decode(codes & CODE_BITS, scales) for codes in (first, second, third, last)]


def unpack(words: Tensor, scales: Tensor, exceptions: Exceptions) -> Tensor:
    """In float32."""
    first, second, third = words.unflatten(1, (3, -1, GROUP // 4)).unbind(1)
    matrix = torch.stack(quarters(first, second, third, scales[:, :, None]), 2).flatten(1).float()
    rows = torch.repeat_interleave(exceptions.starts.diff().long())
    columns, values = exceptions.columns[: len(rows)].long(), exceptions.values[: len(rows)].float()
    matrix[rows[values != 0], columns[values != 0]] = values[values != 0]
    return matrix


def _decode(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.view(torch.bfloat16) * scales
