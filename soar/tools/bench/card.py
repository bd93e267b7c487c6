"""Measures the GPU itself: how fast it can read, and how busy and how full it is."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import mean

import pynvml

from soar.runtime.artifact.plan import PROBE_BLOCK
from soar.runtime.backends import Backend
from soar.runtime.backends.cuda import CudaDevice
from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.errors import SoarError
from soar.runtime.ranks.leader import on_this_rank

PROBE_BYTES = 4 << 30
SAMPLE_SECONDS = 0.1


class Card:
    def __init__(self, runner: ModelRunner, device: CudaDevice) -> None:
        self.runner, self.device = runner, device
        try:
            pynvml.nvmlInit()
            self.driver = pynvml.nvmlSystemGetDriverVersion()
        except pynvml.NVMLError as error:
            raise SoarError(
                f"A benchmark reads the GPU through the driver's NVML, which reports: {error}. "
                "In a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES."
            ) from error
        self.name, self.bandwidth = device.name, self._measure_bandwidth()

    @classmethod
    def of(cls, backend: Backend) -> "Card | None":
        backend = on_this_rank(backend)
        on_gpu = isinstance(backend, ModelRunner) and isinstance(backend.device, CudaDevice)
        return cls(backend, backend.device) if on_gpu else None  # type: ignore[arg-type, attr-defined]

    def _measure_bandwidth(self) -> float:
        """Bytes a second, reading the KV pool, whose layers lie one after another."""
        pool = min(self.runner.pages * sum(self.runner.model.page_bytes()), PROBE_BYTES)
        programs = max(pool // (4 * PROBE_BLOCK), 1)
        values = self.runner.buffers["kv:0"].address, self.runner.buffers["arena"].address
        probe = self.device.bind(self.runner.helpers["probe"], programs, values)
        return programs * 4 * PROBE_BLOCK / min(self.device.time(probe, 5))

    def step_bytes(self, context_tokens: int) -> int:
        """What a decode step must read: each matmul's weights, and the KV of its sequences."""
        launches = (
            launch for stage in ("decode", "head") for launch in self.runner.launcher.fitting(stage, 1).program.launches
        )
        return (
            sum(map(self.runner.weight_bytes, launches))
            + context_tokens * sum(self.runner.model.page_bytes()) // PAGE_TOKENS
        )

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
