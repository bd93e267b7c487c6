"""`soar`, on a stand-in for the NVIDIA driver that reports an H100, accepts every call and runs no kernel.

Nothing writes results, so every token is the one that host memory was filled with.

python -P tests/idle_driver.py serve ARTIFACT
"""

import re

import numpy as np
from cuda.bindings import driver as cu

from soar import cli

TOKEN = 97
MEMORY_BYTES = 1 << 30
OK = cu.CUresult.CUDA_SUCCESS


class IdleDriver:
    """The calls whose answers matter. Any other returns a handle."""

    def __init__(self):
        self._host_memory = []

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, 9 if attribute.name.endswith("CAPABILITY_MAJOR") else 0

    def cuDeviceGetName(self, length, device):
        return OK, b"H100"

    def cuDeviceGetPCIBusId(self, length, device):
        return OK, b"0000:00:00.0"

    def cuMemGetInfo(self):
        return OK, MEMORY_BYTES, MEMORY_BYTES

    def cuMemHostAlloc(self, nbytes, flags):
        self._host_memory.append(words := np.full(-(-nbytes // 4), TOKEN, np.int32))
        return OK, words.ctypes.data

    def cuModuleLoadData(self, cubin):
        return OK if cubin.startswith(b"\x7fELF") else cu.CUresult.CUDA_ERROR_INVALID_IMAGE, cubin

    def cuModuleGetFunction(self, cubin, name):
        return OK if name in cubin else cu.CUresult.CUDA_ERROR_NOT_FOUND, 1

    def cuTensorMapEncodeTiled(self, *arguments):
        return OK, cu.CUtensorMap()


if __name__ == "__main__":
    driver = IdleDriver()
    for name in filter(re.compile("cu[A-Z]").match, dir(cu)):
        setattr(cu, name, getattr(driver, name, lambda *arguments: (OK, 1)))
    cli.main()
