"""Checks that the resident loop can serve, and builds it from a plan's programs."""

import platform
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

from soar.runtime.artifact.plan import SAMPLING_STAGES
from soar.runtime.artifact.reader import Artifact
from soar.runtime.backends import choose_backend
from soar.runtime.backends.cuda_driver import cuda_version
from soar.runtime.backends.device import Action, Buffer
from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.engine.core import Engine
from soar.runtime.engine.resident.engine import ResidentEngine
from soar.runtime.engine.resident.layout import CONTROL
from soar.runtime.engine.resident.rings import Bucket, Rings
from soar.runtime.errors import SoarError
from soar.runtime.options import EngineOptions

# A stage leaves at once those rows that do not ask for it. Masks come from the host, so the loop has none.
FULL_SAMPLING = tuple(stage for stage in SAMPLING_STAGES if stage != "mask")
SWITCH_CUDA = 12, 8  # the first release whose graphs have SWITCH nodes


def resident_engine(
    backend: str, artifact: Artifact, options: EngineOptions, speculates: bool
) -> Callable[..., Engine]:
    """Refuses what it can before the weights load, and returns what takes the place of `Engine`."""
    conflicts = {
        "speculative_config, whose drafts need the host at every step": speculates,
        "enforce_eager, since the loop is a CUDA graph": options.enforce_eager,
        "a tensor_parallel_size above 1, whose ranks follow the host": artifact.model.ranks > 1,
    }
    for conflict, applies in conflicts.items():
        if applies:
            raise SoarError(f"resident does not combine with {conflict}. Leave one of them out.")
    name, _ = choose_backend(backend, artifact.targets)
    if name == "cpu":
        raise SoarError("resident needs the cuda or interpreter backend, and this is the cpu backend. Leave it out.")
    if name == "cuda" and platform.machine() != "x86_64":
        raise SoarError(f"resident relies on how x86-64 orders memory, and this is {platform.machine()}. Leave it out.")
    if name == "cuda" and cuda_version() < SWITCH_CUDA:
        raise SoarError("resident needs an NVIDIA driver for CUDA 12.8 or later. Upgrade it, or leave it out.")
    return partial(_start, artifact)


def _start(artifact: Artifact, runner: ModelRunner, *arguments: Any) -> Engine:
    if CONTROL not in runner.plan.helpers:
        command = artifact.rebuild_command("--target", runner.plan.target)
        raise SoarError(f"{artifact.path} has no kernel for resident. Rebuild it: {command}")
    control = runner.launcher.load(runner.plan.helpers[CONTROL])
    buckets = partial(_bind_buckets, runner)
    rings = Rings(runner.device, control, runner.buffers, runner.layout, buckets, runner.plan.overlaps)
    return ResidentEngine(rings, runner, *arguments)


def _bind_buckets(runner: ModelRunner, results: Buffer) -> list[Bucket]:
    @cache
    def bound(stage: str, rows: int) -> list[Action]:
        return runner.launcher.bind_program(runner.launcher.fitting(stage, rows).program, {"results": results})

    largest = runner.launcher.fitting("decode", min(runner.layout.max_seqs, runner.head_rows)).program.rows
    buckets = []
    for rows in [each.rows for each in runner.plan.programs if each.stage == "decode" and each.rows <= largest]:
        for body, is_full in product(("split", "decode"), (False, True)):
            stages = body, "head", *(FULL_SAMPLING if is_full else ["draw"])
            launches = [launch for stage in stages for launch in bound(stage, rows)]
            buckets.append(Bucket(rows, runner.launcher.fitting(body, rows).program.min_context, is_full, launches))
    return buckets
