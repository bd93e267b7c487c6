"""MXFP4 as gpt-oss is published: its experts alone, stacked, each as the transpose of transformers' parameter."""

import math
import re
from dataclasses import dataclass, replace

from soar.formats.base import Shape
from soar.formats.fp4 import Mxfp4
from soar.models.quantised import fp4
from soar.models.quantised.layout import CODES, SCALES, Layout, Members, QuantisedTensor
from soar.models.quantised.nibbles import along_rows
from soar.models.quantised.plain import PlainMatrix
from soar.models.quantised.scheme import Rule, Scheme, Settings, rules
from soar.runtime.artifact.tensor_file import StoredTensor


@dataclass(frozen=True)
class Blocks(Layout):
    """The codes are [experts, outputs, groups, bytes of a group]."""

    def key_of(self, key: str, tensor: StoredTensor) -> str | None:
        return key.removesuffix("_blocks") if key.endswith("_blocks") and len(tensor.shape) == 4 else None

    def member_keys(self, key: str) -> dict[str, str]:
        return {f"{key}_scales": SCALES}

    def shape(self, members: Members) -> Shape:
        experts, outputs, *row = members[CODES].shape
        return experts, 2 * math.prod(row), outputs

    def stated_format(self, dtype: str) -> Mxfp4:
        return Mxfp4()

    def read(self, matrix: QuantisedTensor, transposed: bool) -> PlainMatrix | None:
        experts, inputs, outputs = matrix.shape
        blocks = matrix.member(CODES, ["uint8"], (experts, outputs, inputs // Mxfp4.group, Mxfp4.group // 2))
        codes = along_rows(replace(blocks, shape=(experts, outputs, inputs // 2)))
        return fp4.mxfp4(matrix, codes) if transposed else None


def read_scheme(settings: Settings) -> Scheme:
    experts = Rule(re.compile(r".*\.experts$"), Blocks())
    return Scheme([*rules(settings.get("modules_to_not_convert"), None), experts])
