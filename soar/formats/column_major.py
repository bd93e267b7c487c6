"""Dense weights that are stored as [inputs, outputs], as in torch's `x @ w`, and cannot be repacked."""

from dataclasses import dataclass
from typing import ClassVar

from soar.formats.base import WeightFormat


@dataclass(frozen=True)
class ColumnMajor(WeightFormat):
    name: ClassVar[str] = "column_major"
    is_column_major: ClassVar[bool] = True
