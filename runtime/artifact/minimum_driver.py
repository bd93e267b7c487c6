"""The oldest NVIDIA driver that loads a target's cubins.

By NVIDIA's minor version compatibility, a cubin loads on any driver of its ptxas's major release of CUDA, or a later.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

MANIFEST_KEY = "minimum_drivers"
FIRST_DRIVERS = {12: 525, 13: 580}  # of each major release of CUDA
ELF_ABI_VERSION, ELF_VERSION = 8, 20  # offsets in the header


class MinimumDriver(NamedTuple):
    """A release of CUDA, and the first driver that has it."""

    cuda: int  # the major release
    driver: int | None  # as nvidia-smi shows it. None for a CUDA that is newer than this table.

    def __str__(self) -> str:
        return f"{self.driver} or later, for CUDA {self.cuda}" if self.driver else f"one for CUDA {self.cuda} or later"


def of_cubins(cubins: Iterable[bytes]) -> MinimumDriver | None:
    """Returns None if there is no cubin, or none names its ptxas."""
    cuda = max(filter(None, map(_cuda_of_ptxas, cubins)), default=None)
    return MinimumDriver(cuda, FIRST_DRIVERS.get(cuda)) if cuda else None


def _cuda_of_ptxas(cubin: bytes) -> int | None:
    """Reads the release from the header (128 for ptxas 12.8), or from a note since version 8 of CUDA's ELF ABI."""
    if cubin[ELF_ABI_VERSION] <= 7:
        return cubin[ELF_VERSION] // 10
    note = re.search(rb"Cuda compilation tools, release (\d+)\.", cubin)
    return int(note[1]) if note else None
