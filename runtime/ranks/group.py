"""The ranks' connection, on torch.distributed: the graph's collectives, and control messages in JSON."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, distributed

from soar.runtime.errors import LostRankError, SoarError
from soar.runtime.ranks.commands import PATIENCE


class RankGroup:
    """The ranks of one model. It is not torch's default group, so a program may have several, and one of its own."""

    def __init__(self, store: distributed.Store, rank: int, size: int, local_rank: int, on_this_machine: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.local_rank, self.on_this_machine = local_rank, on_this_machine
        with self._reaching_others():
            self._gloo = _connect(store, rank, size, on_loopback=on_this_machine == size)

    @classmethod
    def through_folder(cls, folder: str, rank: int, size: int) -> Self:
        store = distributed.FileStore(f"{folder}/store", size)
        store.set_timeout(PATIENCE)
        return cls(store, rank, size, rank, size)

    @classmethod
    def through_torchrun(cls) -> Self:
        store, rank, size = next(distributed.rendezvous("env://", timeout=PATIENCE))
        run = f"soar/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"  # the store outlasts a restart
        while store.add(f"{run}/abandoned/{rank}", 0):
            run += "/again"
        if store.add(f"{run}/joined/{rank}", 1) > 1:
            raise SoarError(
                "Under torchrun, a program and its children can open one split model, once. "
                "For soar bench, name workloads other than start."
            )
        local = (int(os.environ[name]) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        return cls(distributed.PrefixStore(run, store), rank, size, *local)

    def allow_another(self) -> None:
        """Lets this rank join a new group under the same torchrun. Every rank calls it, or none."""
        self.store.add(f"abandoned/{self.rank}", 1)

    @contextmanager
    def sharing_cores(self) -> Iterator[None]:
        """Limits torch to this rank's part of the cores, or its idle threads would spin on those that another needs."""
        before, cores = torch.get_num_threads(), len(os.sched_getaffinity(0)) // self.on_this_machine
        torch.set_num_threads(max(1, min(cores, before)))
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def broadcast(self, x: Tensor) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        self._run("broadcast", [x])
        return x

    def all_reduce(self, x: Tensor) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        self._run("allreduce", [x])
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        parts = [x.new_empty(x.shape) for _ in range(self.size)]
        self._run("allgather", [parts], [x.contiguous()])
        return torch.cat(parts, 1)

    def tell(self, message: Any = None) -> Any:
        """Returns, on every rank, the message that rank 0 gives."""
        data = json.dumps(message).encode()
        length = int(self.broadcast(torch.tensor([len(data)])))
        return _decode(self.broadcast(_padded(data, length)))

    def exchange(self, message: Any = None) -> list[Any]:
        """Returns, on every rank, the messages of all."""
        data = json.dumps(message).encode()
        length = int(self.all_gather(torch.tensor([[len(data)]])).max())
        return [_decode(each) for each in self.all_gather(_padded(data, length)[None]).view(self.size, length)]

    def close(self) -> None:
        """Closes the connections, which the other ranks notice."""
        del self._gloo

    def _run(self, collective: str, *tensors: Any) -> None:
        with self._reaching_others():
            getattr(self._gloo, collective)(*tensors).wait()

    @contextmanager
    def _reaching_others(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise LostRankError(f"Rank {self.rank} cannot reach another rank: {error}") from None


def _connect(store: distributed.Store, rank: int, size: int, on_loopback: bool) -> Any:
    """Returns a gloo group. Only private options keep it from listening at the host's name or GLOO_SOCKET_IFNAME."""
    gloo: Any = distributed.ProcessGroupGloo
    if not on_loopback:
        return gloo(store, rank, size, PATIENCE)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], PATIENCE
    return gloo(store, rank, size, options)


def _padded(data: bytes, length: int) -> Tensor:
    return torch.frombuffer(bytearray(data.ljust(length)[:length]), dtype=torch.uint8)


def _decode(data: Tensor) -> Any:
    return json.loads(data.numpy().tobytes())
