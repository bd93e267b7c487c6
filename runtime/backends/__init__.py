"""Backends run the engine's steps. `cuda` and `interpreter` are one plan runner on two devices."""

import logging
from typing import Protocol

import numpy as np

from soar.runtime.artifact import minimum_driver
from soar.runtime.artifact.plan import FP8_TARGETS, GPU_TARGETS
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.state import StateLayout
from soar.runtime.backends.device import Device
from soar.runtime.engine.messages import Wait, Work
from soar.runtime.errors import SoarError, explain_missing_packages
from soar.runtime.graph.dtypes import FP8
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases

WITHOUT_THE_GPU = (
    'To run on the CPU instead, give --backend cpu, or backend="cpu" in Python. '
    "To compile here, name the target: --target cpu, or that of the GPU which will serve."
)
logger = logging.getLogger("soar")


class Backend(Protocol):
    layout: StateLayout
    pages: int  # in the KV pool
    span_tokens: int
    head_rows: int  # the most rows of logits at a time
    masks: np.ndarray | None  # a row for each of `work.masked`; None if the artifact has no kernel for them

    def forward(self, work: Work) -> None:
        """Queues the body of a step. Its `sample` comes before the next."""

    def sample(self, work: Work) -> Wait:
        """Queues the rest of the step, which reads `masks`. The results have a row for each of `work.draws`."""

    def logits(self, rows: int) -> np.ndarray:
        """The first rows of the latest head's raw logits, for checking against a reference."""

    def synchronise(self) -> None: ...

    def close(self) -> None: ...


def choose_backend(name: str, targets: list[str] | None = None) -> tuple[str, str]:
    """The backend and the target that a name means on this machine, for an artifact's targets if they are given."""
    if name in ("cpu", "interpreter"):
        return name, "cpu" if not targets or "cpu" in targets else targets[0]
    from soar.runtime.backends.cuda import find_gpu

    try:
        gpu = find_gpu()
    except SoarError as error:
        raise SoarError(f"{error} {WITHOUT_THE_GPU}") from None
    if isinstance(gpu, str) and name == "cuda":
        raise SoarError(f"The cuda backend needs an NVIDIA GPU, and found none: {gpu}. Use the cpu backend.")
    if isinstance(gpu, str):
        return "cpu", "cpu"
    has_target = gpu.target in (*GPU_TARGETS, *(targets or ()))
    if name == "auto" and targets in ([], ["cpu"]):
        advice = f"Compile with --target {gpu.target}." if has_target else f"SOAR has none for the {gpu.name}."
        logger.warning("The artifact has no GPU kernels, so it runs on the CPU. %s", advice)
        return "cpu", "cpu"
    if not has_target:
        raise SoarError(
            f"SOAR has no kernels for the {gpu.name}, which is {gpu.target}, only for {', '.join(GPU_TARGETS)}. "
            f"If the machine has such a card too, choose it with CUDA_VISIBLE_DEVICES. {WITHOUT_THE_GPU}"
        )
    return "cuda", gpu.target


def device_name(backend: Backend) -> str:
    """What a backend computes on. For a split model, that is rank 0's."""
    from soar.runtime.ranks.leader import on_this_rank

    device = getattr(on_this_rank(backend), "device", None)
    return getattr(device, "name", "CPU")


@explain_missing_packages("Running without a GPU")
def open_backend(name: str, artifact: Artifact, options: EngineOptions, phases: Phases) -> Backend:
    name, _ = choose_backend(name, artifact.targets)
    if artifact.model.ranks > 1:
        with explain_missing_packages("Tensor parallelism"):
            from soar.runtime.ranks.start import start_ranks

        return start_ranks(name, artifact, options, phases)
    if name == "cpu":
        from soar.runtime.backends.cpu import CpuBackend

        phases.end("torch")
        backend = CpuBackend(artifact, options)
        phases.end("weights")
        return backend
    from soar.runtime.backends.plan_runner import PlanRunner

    device, target = open_device(name, artifact)
    phases.end("device")
    try:
        return PlanRunner(device, artifact, artifact.plan(target), options, phases)
    except BaseException:
        device.close()
        raise


def open_device(name: str, artifact: Artifact, gpu: int = 0) -> tuple[Device, str]:
    """Also returns the target whose plan it runs."""
    _, target = choose_backend(name, artifact.targets)
    if target not in artifact.targets:
        raise SoarError(
            f"{artifact.path} was compiled for {', '.join(artifact.targets)}, and this GPU is {target}. "
            f"{_how_to_retarget(artifact, target)}"
        )
    if name != "cuda":
        from soar.runtime.backends.interpreter import InterpreterDevice

        return InterpreterDevice(deterministic=artifact.deterministic), target
    from soar.runtime.backends.cuda import CudaDevice
    from soar.runtime.backends.cuda_driver import check_driver

    rebuild = artifact.rebuild_command(*(f"--target {each}" for each in artifact.targets))
    check_driver(minimum_driver.of_artifact(artifact, target), f"rebuild: {rebuild}")
    return CudaDevice(gpu), target


def _how_to_retarget(artifact: Artifact, target: str) -> str:
    stored = {each.dtype for each in (artifact.tensors() or artifact.random_weights).values()}
    if FP8 in (*stored, *artifact.model.cache_dtypes) and target not in (*FP8_TARGETS, "cpu"):
        return f"It cannot read FP8, so compile a model in 16 bits: soar compile MODEL -o DIR --target {target}"
    return f"Rebuild it: {artifact.rebuild_command('--target', target)}"
