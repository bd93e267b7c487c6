"""Weight formats: how a matrix is stored, encoded, decoded and loaded by kernels.

This package imports nothing else of SOAR's, and no torch until a tensor is touched, so every layer can ask it.
"""

from collections.abc import Mapping
from typing import Any

from soar.formats.base import QuantisedFormat
from soar.formats.exact12 import Exact12
from soar.formats.fp4 import Mxfp4, Nvfp4
from soar.formats.fp8 import Fp8
from soar.formats.int4 import Int4

FORMATS: dict[str, type[QuantisedFormat]] = {each.name: each for each in (Exact12, Fp8, Int4, Mxfp4, Nvfp4)}


def format_of(attrs: Mapping[str, Any]) -> QuantisedFormat:
    """Returns the format that the attributes of a `quantise` or `dequantise` node name."""
    return FORMATS[attrs["format"]].from_attrs(attrs)
