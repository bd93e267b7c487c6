"""The two ways to run a plan's collectives on a device's memory."""

import os
import threading
from collections.abc import Sequence
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, distributed

from soar.runtime.backends.cuda import CudaDevice
from soar.runtime.backends.device import Action, Buffer, Device
from soar.runtime.errors import SoarError
from soar.runtime.graph import COLLECTIVES
from soar.runtime.ranks.group import RankGroup

WARM_UP_BYTES = (4, 1 << 14, 1 << 18, 1 << 22, 1 << 26)  # NCCL connects for an algorithm when a size first picks it
ABORT_SECONDS = 5
SETTINGS = {
    "NCCL_GRAPH_REGISTER": "0",  # or recording a graph may wait for the other ranks
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # or a thread polls the store, which goes before NCCL does
}
ON_ONE_MACHINE = {"NCCL_SOCKET_IFNAME": "lo"}


class ThroughHost:
    """Runs collectives over gloo, for the interpreter and for ranks that share a GPU. No CUDA graph can hold them."""

    def __init__(self, group: RankGroup, device: Device) -> None:
        self._group, self._device = group, device

    def bind(self, collective: str, nbytes: int, addresses: Sequence[int]) -> Action:
        def run() -> None:
            share = torch.from_numpy(self._device.download(Buffer(addresses[0], nbytes)))
            result = getattr(self._group, collective)(_typed(collective, share)[None])
            self._device.upload(addresses[-1], result.numpy())

        return run


class Nccl:
    """Queues collectives on the device's own stream, and so into any graph that is being recorded there."""

    def __init__(self, group: RankGroup, device: CudaDevice) -> None:
        if not (distributed.is_nccl_available() and torch.cuda.is_available()):
            raise SoarError(
                f"Ranks on GPUs need NCCL, and torch {torch.__version__} cannot use it here. "
                "Install a CUDA build of torch that suits the driver."
            )
        for name, value in (SETTINGS | (ON_ONE_MACHINE if group.on_this_machine == group.size else {})).items():
            os.environ.setdefault(name, value)
        self._group, self._place = group, torch.device("cuda", device.index)
        nccl: Any = distributed.ProcessGroupNCCL
        with device.context:  # or torch would take GPU 0 for this thread's, and return to it after each collective
            self._stream = torch.cuda.ExternalStream(int(device.stream), self._place)
            self._nccl = nccl(distributed.PrefixStore("nccl", group.store), group.rank, group.size, nccl.Options())
        self._aborting = threading.Event()
        self._aborter = threading.Thread(target=self._abort_on_request, daemon=True)
        self._aborter.start()  # now, since no thread can start while Python exits

    def connect(self) -> None:
        """Runs each collective, so that recording needs no word with the other ranks, which may have failed to load."""
        try:
            torch.cuda.set_device(self._place)  # or a new thread would open GPU 0 too
            with torch.cuda.stream(self._stream):
                room = torch.zeros(1 + self._group.size, max(WARM_UP_BYTES), dtype=torch.uint8, device=self._place)
            for nbytes, collective in product(WARM_UP_BYTES, COLLECTIVES):
                self.bind(collective, nbytes, [room[0].data_ptr(), room[1].data_ptr()])()
            self._stream.synchronize()
        except RuntimeError as error:
            raise SoarError(f"NCCL cannot connect the GPUs. NCCL_DEBUG=WARN may say more than this: {error}") from None
        del room
        torch.cuda.empty_cache()

    def bind(self, collective: str, nbytes: int, addresses: Sequence[int]) -> Action:
        share = _typed(collective, self._tensor(addresses[0], nbytes))
        if collective == "all_gather":
            shares = self._tensor(addresses[1], self._group.size * nbytes)
            return partial(self._run, "_allgather_base", _c10d("AllgatherOptions"), shares, share)
        if collective == "all_reduce":
            return partial(self._run, "allreduce", _c10d("AllreduceOptions"), [share])
        return partial(self._run, "broadcast", _c10d("BroadcastOptions"), [share])

    def abort(self) -> None:
        """Makes kernels that wait for another rank give up, which leaves wrong results."""
        self._aborting.set()

    def wait_until_aborted(self) -> None:
        """Waits for the abort, which takes until the graphs that hold collectives are destroyed."""
        self._aborter.join(ABORT_SECONDS)

    def _abort_on_request(self) -> None:
        self._aborting.wait()
        self._nccl.abort()

    def _run(self, method: str, options: Any, *tensors: Any) -> None:
        with torch.cuda.stream(self._stream):
            getattr(self._nccl, method)(*tensors, options)

    def _tensor(self, address: int, nbytes: int) -> Tensor:
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._place)


def _typed(collective: str, share: Tensor) -> Tensor:
    """Views bytes as float32 for a sum, the only collective that needs to know what they are."""
    return share.view(torch.float32) if collective == "all_reduce" else share


def _c10d(kind: str) -> Any:
    """Returns options that keep a collective on the current stream."""
    options = getattr(distributed.distributed_c10d, kind)()
    options.asyncOp = False
    return options
