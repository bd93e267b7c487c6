"""exact12: bfloat16 in 12 bits, losing nothing. `exact12_codec` has the bits."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from soar.formats.base import Fill, Part, QuantisedFormat, Shape

if TYPE_CHECKING:
    from torch import Tensor

# Each exception costs a kernel far more time than a code does.
MOST_EXCEPTIONS, MOST_IN_A_ROW = 1e-3, 256
USUAL_EXCEPTIONS = 1.2e-4  # their share in SmolLM2-360M, which random weights are given too
CODE_DEVIATION = 0.44 * 2.0**-112  # of random codes


@dataclass(frozen=True)
class Exact12(QuantisedFormat):
    name = "exact12"
    summary = "bfloat16 in 12 bits, lossless"
    roles = ("weight", "weight_scale", "starts", "columns", "values")
    bits = 12
    planes = 3
    word_columns = 4
    column_group = 64
    has_exceptions = True
    is_lossless = True
    dtypes = ("bfloat16",)
    splits_across_ranks = False

    def parts(self, shape: Shape, blocks: "Iterable[Tensor] | None") -> list[Part] | str:
        from soar.formats import exact12_codec

        rows, width = shape
        if width % self.column_group:
            return f"its {width} columns are no multiple of {self.column_group}"
        if blocks is None:
            tensors = exact12_codec.blank_lists(rows, int(rows * width * USUAL_EXCEPTIONS))
        elif not (tensors := exact12_codec.find_lists(blocks, MOST_EXCEPTIONS * rows * width, MOST_IN_A_ROW)):
            return "too many of its weights are far larger or smaller than the rest of their row"
        lists = (Part(str(each.dtype).removeprefix("torch."), tuple(each.shape), each) for each in tensors)
        return [Part("int16", (rows, width // 4 * self.planes)), *lists]

    def encode(self, role: str, rows: "Tensor") -> "Tensor":
        from soar.formats import exact12_codec

        return exact12_codec.to_words(rows.bfloat16().contiguous())

    def decode(self, *parts: "Tensor") -> "Tensor":
        from soar.formats import exact12_codec

        return exact12_codec.unpack(*parts)

    def random_fills(self, shape: Shape, part_shapes: Sequence[Shape], deviation: float) -> list[Fill]:
        """Fills the codes with any bits, and the exceptions with zeros, which cost a kernel as much as any others."""
        rows, width = shape
        exceptions = part_shapes[-1][0] - 1
        scale = 2.0 ** round(math.log2(deviation / CODE_DEVIATION))
        middle = width / 2 - 0.5
        return [Fill(0, 2**15 - 1), Fill(scale), Fill(slope=exceptions / rows), Fill(middle, middle), Fill()]
