"""Published FP8 checkpoints: those of compressed-tensors, and the block-scaled kind of transformers' own `fp8`.

In both, a matrix is e4m3 values times a grid of scales. SOAR keeps activations in 16 bits, and ignores their scales.
"""

import re
from collections.abc import Mapping
from typing import Any

from soar.runtime.artifact.tensor_file import StoredTensor
from soar.runtime.errors import SoarError
from soar.runtime.graph.dtypes import FP8

SCALE_KEYS = ("_scale", "_scale_inv")  # after the matrix's key. Both multiply it.
ACTIVATION_SCALE = r"\.(input_scale|activation_scale|k_scale|v_scale|kv_scale)$"
MIN_BLOCK = 32  # columns that share a scale

Scales = dict[StoredTensor, StoredTensor]  # by the matrix that they belong to


def is_fp8(scheme: Any) -> bool:
    """Returns whether a `quantization_config` asks for nothing but FP8."""
    match scheme:
        case {"quant_method": "fp8"}:
            return True
        case {"quant_method": "compressed-tensors", "format": "float-quantized" | "naive-quantized"}:
            kinds = [group.get("weights") or {} for group in scheme.get("config_groups", {}).values()]
            is_plain = not scheme.get("transform_config") and not scheme.get("sparsity_config")
            return is_plain and all((kind.get("type"), kind.get("num_bits")) == ("float", 8) for kind in kinds)
    return False


def split_scales(tensors: Mapping[str, StoredTensor]) -> tuple[dict[str, StoredTensor], Scales]:
    """Returns the model's own tensors, and the scales of those that are in FP8."""
    matrices = {key: each for key, each in tensors.items() if each.dtype == FP8}
    if not matrices:
        return dict(tensors), {}
    rest = {key: each for key, each in tensors.items() if not re.search(ACTIVATION_SCALE, key)}
    scales = {}
    for key, matrix in matrices.items():
        found = next((key + suffix for suffix in SCALE_KEYS if key + suffix in rest), None)
        if found is None:
            raise SoarError(f"{key} is in FP8, and the checkpoint has no scales for it. Download it again.")
        own = scales[matrix] = rest.pop(found)
        if not _fits(matrix.shape, own):
            facts = f"{own.dtype} {own.shape}, for a matrix of {matrix.shape}"
            raise SoarError(f"SOAR cannot read the scales {found}, which are {facts}. Use the unquantised model.")
    return rest, scales


def grid(scales: StoredTensor) -> tuple[int, int]:
    """Returns the rows and columns of a matrix's scales."""
    rows, columns = (*scales.shape, 1, 1)[:2]
    return rows, columns


def _fits(shape: tuple[int, ...], scales: StoredTensor) -> bool:
    """Returns whether the scales tile the matrix in powers of two. Any other block may be cut short at the edge."""
    if scales.dtype not in ("float32", "float16", "bfloat16") or len(shape) != 2 or len(scales.shape) > 2:
        return False
    return all(
        count == 1 or (count > 1 and size % count == 0 and size // count >= least and (size // count).bit_count() == 1)
        for size, count, least in zip(shape, grid(scales), (1, MIN_BLOCK), strict=True)
    )
