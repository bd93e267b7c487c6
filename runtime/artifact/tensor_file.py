"""Reads and writes safetensors files as raw bytes.

The safetensors package cannot hand bfloat16 to numpy, nor write a file one block at a time.
"""

import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from soar.runtime.errors import SoarError
from soar.runtime.graph.dtypes import ITEM_BYTES, STORED_DTYPES

if TYPE_CHECKING:
    from torch import Tensor

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class StoredTensor:
    """Where one tensor lies in a file. `dtype` is torch's name for it, or else the file's own code."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    def map(self) -> np.ndarray:
        """Returns the tensor's bytes. They are resident while the array lives, and writes never reach the file."""
        return np.memmap(self.path, np.uint8, "c", self.offset, (self.nbytes,))

    def to_torch(self) -> "Tensor":
        """Returns the tensor in its own dtype, mapped rather than read. A GPU's runtime never calls this."""
        import torch

        return torch.frombuffer(self.map().data, dtype=getattr(torch, self.dtype)).view(self.shape)


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Lists a file's tensors, having checked that the file holds all their bytes."""
    names = {dtype.safetensors_name: name for name, dtype in STORED_DTYPES.items()}
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            if length > min(size - 8, MAX_HEADER_BYTES):
                raise ValueError("its header is longer than the file")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            dtype, shape = names.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
            if begin < 0 or (dtype in ITEM_BYTES and end - begin != math.prod(shape) * ITEM_BYTES[dtype]):
                raise ValueError(f"the size of {name} does not match its shape")
            if 8 + length + end > size:
                raise ValueError(f"it is cut off: {name} ends at byte {8 + length + end:,} of {size:,}")
            tensors[name] = StoredTensor(path, dtype, shape, 8 + length + begin, end - begin)
    except (struct.error, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SoarError(f"{path} is not a whole safetensors file ({error}). Download or copy it again.") from None
    return tensors


def encode_header(tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> bytes:
    """Returns the start of a file whose tensors, given as (dtype, shape), follow in this order."""
    header, offset = {}, 0
    for name, (dtype, shape) in tensors.items():
        end = offset + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": STORED_DTYPES[dtype].safetensors_name, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return struct.pack("<Q", len(text)) + text
