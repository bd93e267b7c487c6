"""What the formats of 4 bits a weight share: how codes lie in words, and how the numbers of each group lie in rows.

32 neighbouring columns are 8 words of 16 bits. Word `i` holds the columns `i`, `8 + i`, `16 + i` and `24 + i`, its four
quarters. That is what one thread gives the tensor cores, so no kernel moves a weight between threads.
"""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from soar.formats.base import Fill, Part, QuantisedFormat, Shape

if TYPE_CHECKING:
    from torch import Tensor

GROUPS_TOGETHER = 4  # a row of scales or zero points is padded to a multiple of this, so that kernels can copy it ahead
ANY_WORD = Fill(0, 2**15 - 1)


@dataclass(frozen=True)
class NibbleFormat(QuantisedFormat):
    bits = 4
    word_columns = 4
    column_group = 32
    macros = "nibbles.j2"
    code_macros: ClassVar[str]  # the file that says what its codes and scales mean

    @abstractmethod
    def numbers_for(self, rows: "Tensor") -> "list[Tensor]":
        """Returns the plain parts after the codes, such as scales, that suit some rows."""

    @abstractmethod
    def nearest_codes(self, rows: "Tensor", *numbers: "Tensor") -> "Tensor":
        """Returns the codes whose values, with those parts, come nearest to the rows."""

    @abstractmethod
    def values(self, codes: "Tensor", *numbers: "Tensor") -> "Tensor":
        """Returns the matrix in float32, from its plain parts."""

    @abstractmethod
    def to_words(self, quarters: "list[Tensor]") -> "Tensor":
        """Returns the words that hold four tensors of codes. All are int16."""

    @abstractmethod
    def to_quarters(self, words: "Tensor") -> "list[Tensor]":
        """Undoes `to_words`."""

    @property
    def span(self) -> int:
        """The columns that share a scale."""
        return self.plain_parts["weight_scale"].span or 0

    @property
    def stored_span(self) -> int:
        """The columns that share an entry of the stored scales. Those of smaller groups lie side by side in one."""
        return max(self.span, self.column_group)

    @property
    def stored_dtypes(self) -> dict[str, str]:
        return {role: part.dtype for role, part in self.plain_parts.items()} | {"weight": "int16"}

    def stored_width(self, role: str, columns: int) -> int:
        """Returns the entries in a row of one part, of a matrix with so many columns."""
        if role == "weight":
            return columns // self.word_columns
        groups = columns // self.stored_span
        return groups + -groups % GROUPS_TOGETHER if self.plain_parts[role].span else 1

    def parts(self, shape: Shape, blocks: "Iterable[Tensor] | None") -> list[Part] | str:
        rows, columns = shape
        if columns % self.stored_span:
            return f"its {columns} columns are no multiple of {self.stored_span}"
        return [Part(dtype, (rows, self.stored_width(role, columns))) for role, dtype in self.stored_dtypes.items()]

    def encode(self, role: str, rows: "Tensor") -> "Tensor":
        numbers = self.numbers_for(rows)
        plain = self.nearest_codes(rows, *numbers) if role == "weight" else numbers[self.roles[1:].index(role)]
        return self.pack(role, plain)

    def pack(self, role: str, rows: "Tensor") -> "Tensor":
        import torch

        if role == "weight":
            eights = rows.byte().contiguous().view(torch.int64)  # moving 8 codes at a time is twice as fast
            return self.to_words([eights[:, quarter::4].contiguous().view(torch.uint8).short() for quarter in range(4)])
        has_groups = self.plain_parts[role].span is not None
        return torch.nn.functional.pad(rows, (0, -rows.shape[1] % GROUPS_TOGETHER)) if has_groups else rows

    def decode(self, *parts: "Tensor") -> "Tensor":
        import torch

        words, *numbers = parts
        codes = torch.stack(self.to_quarters(words.short().unflatten(1, (-1, 8))), 2).flatten(1)
        groups = codes.shape[1] // self.span
        return self.values(codes, *(padded[:, :groups] for padded in numbers))


def in_groups(rows: "Tensor", group: int) -> "Tensor":
    return rows.unflatten(1, (-1, group))


def divisors(scales: "Tensor") -> "Tensor":
    """A group of zeros has a scale of zero."""
    return scales.where(scales > 0, 1)
