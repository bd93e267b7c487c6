"""Runs a region's graph on torch's tensors: as kernels on a GPU, or through the references on the CPU.

Nothing of an operand's value is kept between calls, so a weight that changes, or is replaced, is read as it then is.
"""

import copy
import ctypes
import tempfile
import threading
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from soar.codegen.source import count_of_rows
from soar.planning.bucket_shapes import guards_up_to
from soar.planning.executable import Executable, build
from soar.runtime.backends.cuda import CudaDevice
from soar.runtime.backends.device import Action, Buffer
from soar.runtime.backends.launcher import Launcher
from soar.runtime.errors import SoarError
from soar.runtime.graph import Node, reference
from soar.targets import Target
from soar.torch_backend.regions import Port, Region

ALIGNMENT = 16  # the bytes to which kernels take every pointer to be aligned
MAX_ROWS = 1 << 20  # of one launch
MAX_ROW_TILE = 256  # a bucket's rows are padded by less than this
MAX_BINDINGS = 512  # that a runner keeps

Planner = Callable[[sympy.Range], Executable]  # plans one bucket


class Runner(ABC):
    """Takes a region's operands, and returns its results in new tensors."""

    def __init__(self, region: Region) -> None:
        self.region = region

    def call(self, *values: Any) -> list[Tensor]:
        region = self.region
        operands = list(map(self._dense, values, region.operands))
        first = operands[0]
        leading = first.shape[: region.leading_rank]
        results = [first.new_empty(leading + each.shape, dtype=each.dtype) for each in region.results]
        if rows := leading.numel():
            self._run(rows, operands + results)
        return results

    def _dense(self, value: Tensor | float, port: Port) -> Tensor:
        """Returns an operand as kernels read it. It copies only one that is strided, misaligned or in another dtype."""
        if port.is_number:
            rounded = ctypes.c_float(float(value)).value  # infinite if too large, which `full` would refuse
            return torch.full([1], rounded, dtype=port.dtype, device=self.region.device)
        assert isinstance(value, Tensor)
        if port.is_transposed:
            value = value.T
        is_plain = value.is_contiguous() and not value.is_neg()  # a negated view keeps its sign outside its memory
        if is_plain and value.dtype is port.dtype and not value.data_ptr() % ALIGNMENT:
            return value
        return value.to(port.dtype, memory_format=torch.contiguous_format, copy=True)

    @abstractmethod
    def _run(self, rows: int, tensors: list[Tensor]) -> None:
        """Fills the results. `tensors` has one for each of the region's ports."""


class ReferenceRunner(Runner):
    """Computes in float32 with torch's own ops."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        nodes = region.graph.nodes()
        self._leaves = [node for node in nodes if node.op in ("input", "weight")]
        computed = [node for node in nodes if node not in self._leaves]
        self._routine = reference.Routine(computed, keep=list(region.graph.outputs.values()))

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def _run(self, rows: int, tensors: list[Tensor]) -> None:
        named = {port.name: tensor for port, tensor in zip(self.region.ports, tensors, strict=True)}
        values = self._routine({node: _as_rows(named[node.attrs["name"]], node).float() for node in self._leaves})
        for name, node in self.region.graph.outputs.items():
            named[name].view(rows, -1).copy_(values[node])


def _as_rows(tensor: Tensor, node: Node) -> Tensor:
    return tensor.T if node.attrs.get("transposed") else tensor.view(-1, node.shape[-1])


class _Bucket(NamedTuple):
    launcher: Launcher  # of its one program
    first_rows: int
    workspace: dict[str, int]  # the bytes of the buffers that each call allocates


class KernelRunner(Runner):
    """Launches a region's kernels on torch's current stream, or in Triton's interpreter for tensors on the CPU.

    A bucket is built when a call first needs it. Memory comes from torch, which tends to give the same addresses again,
    so launches are kept as they were bound.
    """

    def __init__(self, region: Region, target: Target, plan: Planner) -> None:
        super().__init__(region)
        self._target = target
        self._plan = plan
        self._gpu = region.device.index if region.device.type == "cuda" else None
        self._limits = _bucket_limits(target, max(node.width for node in region.graph.nodes() if node.rows))
        self._buckets: list[_Bucket | None] = [None] * len(self._limits)
        self._building = threading.Lock()
        self._bound: dict[tuple[int | None, ...], list[Action]] = {}

    def _run(self, rows: int, tensors: list[Tensor]) -> None:
        if rows > self._limits[-1]:
            self._run_in_parts(rows, tensors)
            return
        number = bisect_left(self._limits, rows)
        bucket = self._buckets[number] or self._build(number)
        for name, nbytes in bucket.workspace.items():  # a call's own, since calls on two streams run at once
            allocate = torch.empty if name == "arena" else torch.zeros
            tensors.append(allocate(nbytes, dtype=torch.uint8, device=self.region.device))
        stream = None if self._gpu is None else torch._C._cuda_getCurrentRawStream(self._gpu)
        key = rows, stream, *map(Tensor.data_ptr, tensors)
        if (launches := self._bound.get(key)) is None:
            if len(self._bound) >= MAX_BINDINGS:
                self._bound.clear()
            launches = self._bound[key] = self._bind(bucket, rows, stream, tensors)
        for launch in launches:
            launch()

    def _run_in_parts(self, rows: int, tensors: list[Tensor]) -> None:
        most = self._limits[-1]
        for first in range(0, rows, most):
            pairs = zip(self.region.ports, tensors, strict=True)
            parts = [each if port.is_weight else each.view(rows, -1)[first : first + most] for port, each in pairs]
            self._run(min(most, rows - first), parts)

    def _bind(self, bucket: _Bucket, rows: int, stream: int | None, tensors: list[Tensor]) -> list[Action]:
        names = [f"weight:{port.name}" if port.is_weight else port.name for port in self.region.ports]
        pairs = zip([*names, *bucket.workspace], tensors, strict=True)
        bindings = {name: Buffer(tensor.data_ptr(), tensor.nbytes) for name, tensor in pairs}
        launcher = copy.copy(bucket.launcher)
        if isinstance(launcher.device, CudaDevice):
            launcher.device = launcher.device.on_stream(stream)
        # Kernels read the number of rows from memory. A table of every number saves an upload in each call.
        count = count_of_rows(next(iter(self.region.graph.outputs.values())))
        entry = launcher.buffers["counts"].address + 4 * (rows - bucket.first_rows)
        bindings[count.name] = Buffer(entry - count.offset, count.offset + 4)
        # An overlapping launch reads its weights early, and torch's last kernel may still be writing them.
        first, *others = launcher.plan.programs[0].launches
        return [launcher.bind(first, bindings, may_overlap=False), *(launcher.bind(each, bindings) for each in others)]

    def _build(self, number: int) -> _Bucket:
        if self._gpu is not None and torch.cuda.is_current_stream_capturing():
            raise SoarError("Kernels cannot be built while a CUDA graph is captured. Call with as many rows before.")
        with self._building:
            bucket = self._buckets[number] = self._buckets[number] or self._load(guards_up_to(self._limits)[number])
        return bucket

    def _load(self, guard: sympy.Range) -> _Bucket:
        executable = self._plan(guard)
        if self._gpu is None:
            from soar.runtime.backends.interpreter import InterpreterDevice  # it imports Triton, which is slow

            device: Any = InterpreterDevice()
        else:
            device, executable = _cuda_device(self._gpu), build(executable, self._target)
        plan = executable.plan
        workspace = {
            name: size for name, size in plan.buffers.items() if size and name not in self.region.graph.outputs
        }
        counts = "int32", list(range(guard.inf, guard.sup + 1))
        with tempfile.TemporaryDirectory(prefix="soar-") as folder:
            executable.write_kernels(Path(folder))
            launcher = Launcher(
                device, replace(plan, buffers={}, tables=plan.tables | {"counts": counts}), Path(folder)
            )
        device.mark()()  # the tables were uploaded on the device's own stream
        return _Bucket(launcher, int(guard.inf), workspace)


def _bucket_limits(target: Target, width: int) -> list[int]:
    """Returns the target's buckets and then powers of two, as far as kernels can index such rows in 32 bits."""
    powers = (1 << bits for bits in range(target.mixed_buckets[-1].bit_length(), MAX_ROWS.bit_length()))
    limits = sorted({*target.decode_buckets, *target.mixed_buckets, *powers})
    return [rows for rows in limits if (rows + MAX_ROW_TILE) * width < 2**31]


@cache
def _cuda_device(index: int) -> CudaDevice:
    """Returns a device that is never closed, since a captured CUDA graph may outlive the function that it ran."""
    return CudaDevice(index)
