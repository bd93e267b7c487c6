"""The bits of exact12, in torch.

A code is a bfloat16 whose four highest exponent bits are zero. Times its row's scale, a power of two, it is the weight.
A weight that has no code is an exception: its code is zero, and a list holds its value. Row r has the list's entries
from starts[r] to starts[r + 1]. An entry whose value is zero changes nothing.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

CODE_BITS, SPARE_BITS = ~0x7800, 0x7800
GROUP = 64  # columns, whose four quarters share 16 words of each plane
BINADES = 15  # that codes cover in full


def choose_scales(matrix: Tensor) -> Tensor:
    """Returns the scale of each row under which most of its weights have a code."""
    exponents = matrix.view(torch.int16) >> 7 & 0xFF
    bins = 256 * torch.arange(len(matrix), dtype=torch.int32)[:, None] + exponents
    up_to = bins.flatten().bincount(minlength=256 * len(matrix)).view(-1, 256).cumsum(1)
    shifts = (up_to[:, BINADES : BINADES + 128] - up_to[:, :128]).argmax(1, keepdim=True)
    return ((shifts + 127) << 7).short().view(torch.bfloat16)


def encode(matrix: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes, and which weights are exceptions."""
    codes = (matrix / scales).view(torch.int16) & CODE_BITS
    missed = _decode(codes, scales).view(torch.int16) != matrix.view(torch.int16)
    return codes.masked_fill_(missed, 0), missed


def find_lists(blocks: Iterable[Tensor], most: float, most_in_a_row: int) -> list[Tensor]:
    """Returns a matrix's scales, starts, columns and values; or nothing, if it has too many exceptions.

    The last two end in a zero that no row has, so that they are never empty.
    """
    scales, counts, columns, values = [], [torch.zeros(1, dtype=torch.int64)], [], []
    for block in (each.bfloat16().contiguous() for each in blocks):
        scales.append(choose_scales(block))
        row, column = encode(block, scales[-1])[1].nonzero(as_tuple=True)
        counts.append(row.bincount(minlength=len(block)))
        columns.append(column.int())
        values.append(block[row, column])
        if sum(map(len, values)) > most or counts[-1].max() > most_in_a_row:
            return []
    lists = (torch.cat([*each, each[0].new_zeros(1)]) for each in (columns, values))
    return [torch.cat(scales), torch.cat(counts).cumsum(0).int(), *lists]


def blank_lists(rows: int, exceptions: int) -> list[Tensor]:
    """Returns the same four with no values, since random weights need only their shapes."""
    values, indices = (partial(torch.empty, dtype=dtype, device="meta") for dtype in (torch.bfloat16, torch.int32))
    return [values(rows, 1), indices(rows + 1), indices(exceptions + 1), values(exceptions + 1)]


def to_words(matrix: Tensor) -> Tensor:
    """Returns three planes side by side. Each has one quarter's codes, and in its spare bits a third of the last's."""
    codes, _ = encode(matrix, choose_scales(matrix))
    first, second, third, last = codes.unflatten(1, (-1, 4, GROUP // 4)).unbind(2)
    spares = last << 11, last << 7, (last & 0x700) << 3 | (last >> 1 & 0x4000)
    planes = [own | (spare & SPARE_BITS) for own, spare in zip((first, second, third), spares, strict=True)]
    return torch.stack(planes, 1).flatten(1)


def quarters(first: Tensor, second: Tensor, third: Tensor, scales: Tensor) -> list[Tensor]:
    """Returns the four weights that each three words hold."""
    last = (first >> 11 & 0xF) | (second >> 7 & 0xF0) | (third >> 3 & 0x700) | (third << 1 & -0x8000)
    return [_decode(codes & CODE_BITS, scales) for codes in (first, second, third, last)]


def unpack(words: Tensor, scales: Tensor, starts: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """Returns the matrix in float32."""
    first, second, third = words.unflatten(1, (3, -1, GROUP // 4)).unbind(1)
    matrix = torch.stack(quarters(first, second, third, scales.bfloat16()[:, :, None]), 2).flatten(1).float()
    rows = torch.repeat_interleave(starts.diff().long())
    columns, values = columns[: len(rows)].long(), values[: len(rows)].float()
    matrix[rows[values != 0], columns[values != 0]] = values[values != 0]
    return matrix


def _decode(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.view(torch.bfloat16) * scales
