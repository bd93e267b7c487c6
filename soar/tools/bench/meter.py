"""Measures the GPU itself: how fast it can read, and how busy and how full it is."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from statistics import mean

import pynvml

from soar.runtime.artifact.plan import PROBE_BLOCK, Launch
from soar.runtime.artifact.reader import ModelInfo
from soar.runtime.backends.cuda import CudaDevice
from soar.runtime.backends.device import Buffer
from soar.runtime.backends.interface import Backend
from soar.runtime.backends.launcher import Launcher
from soar.runtime.cache.spec import cache_buffer, page_bytes
from soar.runtime.cache.state_spec import state_buffer
from soar.runtime.errors import SoarError
from soar.tools.bench.experts import Touched

PROBE_BYTES = 4 << 30
SAMPLE_SECONDS = 0.1


class GpuMeter:
    """Measures the GPU of a backend: rank 0's, if the model is split."""

    def __init__(self, launcher: Launcher, device: CudaDevice, model: ModelInfo, pages: int) -> None:
        self.launcher, self.device, self.model = launcher, device, model
        try:
            pynvml.nvmlInit()
            self.driver = pynvml.nvmlSystemGetDriverVersion()
        except pynvml.NVMLError as error:
            raise SoarError(
                f"A benchmark reads the GPU through the driver's NVML, which reports: {error}. "
                "In a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES."
            ) from error
        self.name = device.name
        self.bandwidth = self._measure_bandwidth(pages)

    @classmethod
    def of(cls, backend: Backend, model: ModelInfo) -> "GpuMeter | None":
        """Returns None if the backend has no GPU."""
        launcher = backend.launcher
        if launcher and isinstance(launcher.device, CudaDevice):
            return cls(launcher, launcher.device, model, backend.pages)
        return None

    def _measure_bandwidth(self, pages: int) -> float:
        """Returns the bytes a second at which a kernel reads the KV pool or the state slots, whichever is larger."""
        address, nbytes = max(self._cache_memory(pages), key=lambda buffer: buffer.nbytes)
        launcher, programs = self.launcher, max(min(nbytes, PROBE_BYTES) // (4 * PROBE_BLOCK), 1)
        values = address, launcher.buffers["arena"].address
        probe = self.device.bind(launcher.load(launcher.plan.helpers["probe"]), programs, values)
        return programs * 4 * PROBE_BLOCK / min(self.device.time(probe, 5))

    def _cache_memory(self, pages: int) -> Iterator[Buffer]:
        """Yields the KV pool and the state slots. In each, the layers lie one after another."""
        buffers, model = self.launcher.buffers, self.model
        if model.caches:
            yield Buffer(buffers[cache_buffer(0)].address, pages * page_bytes(model.caches))
        if states := [buffers[state_buffer(number)] for number in range(len(model.states))]:
            yield Buffer(states[0].address, sum(each.nbytes for each in states))

    def step_bytes(self, sequences: int, context: int, touched: Touched) -> int:
        """Returns what a decode step must move: each matmul's weights, and the KV and the state of its sequences."""
        programs, shares = (self.launcher.fitting(stage, 1).program for stage in ("decode", "head")), touched.shares()
        launches = (launch for program in programs for launch in program.launches)
        return sum(self.weight_bytes(each, shares) + sequences * self.cache_bytes(each, context) for each in launches)

    def cache_bytes(self, launch: Launch, length: int, queries: int = 1) -> int:
        """Returns the bytes of KV and of state that a launch moves for the last `queries` tokens of a sequence.

        A state counts only in decode, and as on average. Prefill passes over it once, however many its tokens.
        """
        names = {argument.name for argument in launch.arguments}
        if queries == 1 and "decode_runs" in names:
            return sum(spec.step_bytes for n, spec in enumerate(self.model.states) if state_buffer(n) in names)
        if names.isdisjoint(["decode_spans"] if queries == 1 else ["prefill_spans", "logit_spans"]):
            return 0
        caches = (spec for layer, spec in enumerate(self.model.caches) if cache_buffer(layer) in names)
        return sum(spec.bytes_read(length, queries) for spec in caches)

    def weight_bytes(self, launch: Launch, shares: Mapping[str, float]) -> int:
        """Returns the bytes of the weights that a launch reads: all of each, or else its share in `shares`.

        A row kernel reads only gains, and next to nothing of the tables that it looks rows up in.
        """
        if launch.kernel.startswith(("rows_", "dequantise_rows_")):
            return 0
        names = {argument.name for argument in launch.arguments}
        weights = (name for name in names if name.startswith("weight:"))
        return round(sum(self.launcher.buffers[name].nbytes * shares.get(name, 1) for name in weights))

    @contextmanager
    def watching(self) -> Iterator[dict[str, float]]:
        """Yields a dict that holds, after the block, the mean utilisation and the memory in use.

        Each is left out if NVML withholds it, as it does under MIG.
        """
        notes: dict[str, float] = {}
        samples, done = [], threading.Event()

        def sample() -> None:
            with suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByPciBusId(self.device.bus_id)
                while not done.wait(SAMPLE_SECONDS):
                    samples.append(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)

        watcher = threading.Thread(target=sample, daemon=True)
        watcher.start()
        try:
            yield notes
        finally:
            done.set()
            watcher.join()
        with suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByPciBusId(self.device.bus_id)
            notes["gpu_memory_gb"] = pynvml.nvmlDeviceGetMemoryInfo(handle).used / 1e9
        if samples:
            notes["gpu_utilisation"] = mean(samples) / 100
