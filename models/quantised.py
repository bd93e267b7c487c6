"""Published FP8 checkpoints: those of compressed-tensors, and the block-scaled kind of transformers' own `fp8`.

In both, a matrix is e4m3 codes times a grid of scales. SOAR keeps activations in 16 bits, and ignores their scales.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from soar.formats.fp8 import MIN_BLOCK
from soar.models.lazy import LazyTensor, lazy, swapped
from soar.runtime.artifact.tensor_file import StoredTensor
from soar.runtime.errors import SoarError
from soar.runtime.graph.dtypes import FP8

SCALE_KEYS = ("_scale", "_scale_inv")  # after the matrix's key. Both multiply it.
ACTIVATION_SCALE = r"[._](input_scale|activation_scale|k_scale|v_scale|kv_scale)$"

Scheme = Mapping[str, Any]  # a quantization_config
Block = tuple[int, int]  # the rows and the columns that share a scale


@dataclass(frozen=True)
class Fp8Tensor:
    """A matrix in FP8, or a stack of them, and its scales. They are checked only when used, as a tower's never are."""

    key: str
    codes: StoredTensor
    stored_scales: StoredTensor | None
    stated_block: Block | None

    def block(self, transposed: bool = False) -> Block:
        """Returns the block of one scale. Only one that the config states may be cut short at the edge."""
        shape, counts = self.codes.shape[-2:], self._grid()[-2:]
        if self.stated_block and counts == tuple(map(math.ceil, np.divide(shape, self.stated_block))):
            rows, columns = self.stated_block
        elif all(map(_tiles, shape, counts, (1, MIN_BLOCK))):
            rows, columns = (size // count for size, count in zip(shape, counts, strict=True))
        else:
            raise self._unreadable()
        return (columns, rows) if transposed else (rows, columns)

    def grid(self) -> torch.Tensor:
        """Returns the scales, with an axis for each of the codes'."""
        assert self.stored_scales is not None
        return self.stored_scales.to_torch().view(self._grid()).float()

    def scales(self, columns: int, transposed: bool) -> LazyTensor:
        """Returns a scale for each row and each run of so many columns. No run may straddle two blocks."""
        *stack, height, width = swapped(self.codes.shape) if transposed else self.codes.shape
        block = self.block(transposed)

        def rows(index: np.ndarray) -> torch.Tensor:
            grid = self.grid().mT if transposed else self.grid()
            by_row = grid.reshape(-1, *grid.shape[-2:])[index // height, index % height // block[0]]
            return by_row[:, np.arange(0, width, columns) // block[1]]

        return LazyTensor((*stack, height, width // columns), rows)

    def values(self, transposed: bool) -> LazyTensor:
        """Returns the matrix in float32."""
        codes, scales = lazy(self.codes, transposed), self.scales(1, transposed)
        return LazyTensor(codes.shape, lambda index: codes.rows(index).float() * scales.rows(index))

    def _grid(self) -> tuple[int, ...]:
        scales, shape = self.stored_scales, self.codes.shape
        if scales is None:
            raise SoarError(f"{self.key} is in FP8, and the checkpoint has no scales for it. Download it again.")
        grid = (*scales.shape, 1, 1, 1)[: len(shape)]
        is_shaped = len(shape) in (2, 3) and len(scales.shape) <= len(shape) and grid[:-2] == shape[:-2]
        if not is_shaped or scales.dtype not in ("float32", "float16", "bfloat16"):
            raise self._unreadable()
        return grid

    def _unreadable(self) -> SoarError:
        assert self.stored_scales is not None
        facts = f"{self.stored_scales.dtype} {self.stored_scales.shape}, for a matrix of {self.codes.shape}"
        return SoarError(f"SOAR cannot read the scales of {self.key}, which are {facts}. Use the unquantised model.")


Fp8Tensors = dict[StoredTensor, Fp8Tensor]  # by their codes


def _tiles(size: int, count: int, least: int) -> bool:
    """Returns whether so many scales cut a side of a matrix into equal powers of two."""
    return count == 1 or (
        count > 1 and size % count == 0 and size >= least * count and (size // count).bit_count() == 1
    )


def is_fp8(scheme: Any) -> bool:
    """Returns whether a `quantization_config` asks for nothing but FP8."""
    match scheme:
        case {"quant_method": "fp8"}:
            return True
        case {"quant_method": "compressed-tensors", "format": "float-quantized" | "naive-quantized"}:
            is_plain = not scheme.get("transform_config") and not scheme.get("sparsity_config")
            return is_plain and all((kind.get("type"), kind.get("num_bits")) == ("float", 8) for kind in _kinds(scheme))
    return False


def _kinds(scheme: Scheme) -> list[Scheme]:
    """Returns what compressed-tensors says of the weights of each group of modules."""
    return [group.get("weights") or {} for group in scheme.get("config_groups", {}).values()]


def stated_block(scheme: Scheme) -> Block | None:
    """Returns the block that a scheme names, if its scales are by block."""
    for block in (scheme.get("weight_block_size"), *(kind.get("block_structure") for kind in _kinds(scheme))):
        match block:
            case None:
                continue
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise SoarError(f"config.json gives FP8 blocks of {block}. Write their rows and columns, such as [128, 128].")
    return None


def split_scales(tensors: Mapping[str, StoredTensor], scheme: Scheme) -> tuple[dict[str, StoredTensor], Fp8Tensors]:
    """Returns the model's own tensors, and those of them that are in FP8 with their scales."""
    matrices = {key: each for key, each in tensors.items() if each.dtype == FP8}
    if not matrices:
        return dict(tensors), {}
    rest = {key: each for key, each in tensors.items() if not re.search(ACTIVATION_SCALE, key)}
    block, found = stated_block(scheme), {}
    for key, codes in matrices.items():
        scales = next((rest.pop(key + suffix) for suffix in SCALE_KEYS if key + suffix in rest), None)
        found[codes] = Fp8Tensor(key, codes, scales, block)
    return rest, found


def converted_matrices(lm: PreTrainedModel, scheme: Scheme) -> list[str]:
    """Returns the parameters that a checkpoint of this scheme would have in FP8, judged by the config alone."""
    left_out = scheme.get("modules_to_not_convert") or scheme.get("ignored_layers") or scheme.get("ignore") or ()
    try:
        patterns = [re.compile(each[3:] if each.startswith("re:") else _inside(each)) for each in left_out]
    except (re.error, AttributeError, TypeError) as error:
        raise SoarError(f"config.json has a bad list of modules to leave unquantised ({error}). Mend it.") from None
    return [
        name
        for path, module in lm.named_modules()
        if module is not lm.get_output_embeddings() and not any(each.match(path) for each in patterns)
        if not isinstance(module, torch.nn.Conv1d)
        for name, parameter in module.named_parameters(path, recurse=False)
        if parameter.ndim == (2 if isinstance(module, torch.nn.Linear) else 3)
    ]


def _inside(module: str) -> str:
    """Returns a pattern for the paths that have this one as a whole part."""
    return rf"(.*\.)?{re.escape(module)}(\.|$)"
