"""Runs the kernels of any optimised graph on given rows, in Triton's interpreter or on the GPU."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from soar import pipeline
from soar.planning.bucket_shapes import Harness, Stage, guards_up_to
from soar.planning.executable import build
from soar.runtime.artifact.state import Step
from soar.runtime.backends.cuda import CudaDevice
from soar.runtime.backends.interpreter import InterpreterDevice
from soar.runtime.backends.launcher import Launcher
from soar.runtime.graph import TOKENS


class Kernels:
    """A graph's buckets. `stored` has its packed weights, by name. The arena starts each run as NaN."""

    def __init__(self, graph, stored, target, buckets, sizes=None, numbers=None, stage="forward"):
        """`sizes` has the bytes of any other buffers that the kernels name, and `numbers` their numbers."""
        self._stage, harness = stage, Harness([Stage(stage, guards_up_to(buckets), TOKENS)])
        self.graph, executable = graph, build(pipeline.plan(graph, target, lambda *_: harness), target)
        self.device = InterpreterDevice(guarded=True) if target.is_interpreted else CudaDevice()
        self._folder = tempfile.TemporaryDirectory()
        executable.write_kernels(Path(self._folder.name))
        self.launcher = Launcher(self.device, executable.plan, Path(self._folder.name))
        buffers = self.launcher.buffers
        buffers["step"] = self.device.allocate(4 * len(Step))
        buffers |= {name: self.device.allocate(nbytes) for name, nbytes in (sizes or {}).items()}
        self.launcher.numbers |= numbers or {}
        for name, node in graph.inputs().items():
            buffers[name] = self.device.allocate(buckets[-1] * node.width * getattr(torch, node.dtype).itemsize)
        for name, tensor in stored.items():
            buffers[f"weight:{name}"] = self.device.allocate(tensor.nbytes)
            self.upload(f"weight:{name}", tensor)
        self.launcher.record(buckets[-1])

    def __call__(self, **inputs):
        (rows,) = {len(each) for each in inputs.values()}
        for name, node in self.graph.inputs().items():
            self.upload(name, inputs[name].to(getattr(torch, node.dtype)))
        self.upload("step", torch.full([len(Step)], rows, dtype=torch.int32))
        for name in self.launcher.buffers.keys() & {"arena", *self.graph.outputs}:
            self.upload(name, torch.full([self.launcher.buffers[name].nbytes], 0xFF, dtype=torch.uint8))
        self.launcher.fitting(self._stage, rows).run()
        return {name: self._download(name, node)[:rows] for name, node in self.graph.outputs.items()}

    def functions(self, rows):
        plan = self.launcher.plan
        return [
            plan.kernels[each.kernel].function for each in self.launcher.fitting(self._stage, rows).program.launches
        ]

    def close(self):
        with closing(self.device):
            self._folder.cleanup()

    def upload(self, name, tensor):
        data = np.ascontiguousarray(tensor.contiguous().cpu().view(torch.uint8).numpy())
        self.device.upload(self.launcher.buffers[name].address, data)

    def _download(self, name, node):
        data = torch.from_numpy(self.device.download(self.launcher.buffers[name]))
        return data.view(getattr(torch, node.dtype)).view(-1, node.width)
