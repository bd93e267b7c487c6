"""Checks that the resident loop can serve, and builds it from a plan's programs."""

import platform
from functools import cache, partial
from itertools import product

from soar.runtime.artifact.migration import require_kernels
from soar.runtime.artifact.plan import SAMPLING_STAGES
from soar.runtime.artifact.reader import Artifact
from soar.runtime.backends.device import Action, Buffer
from soar.runtime.backends.interface import Backend
from soar.runtime.backends.launcher import Launcher
from soar.runtime.engine.resident.layout import CONTROL
from soar.runtime.engine.resident.rings import LoopCase, Rings
from soar.runtime.engine.resident.stepper import ResidentStepper
from soar.runtime.errors import SoarError
from soar.runtime.options import EngineOptions

# A stage leaves at once those rows that do not ask for it. Masks come from the host, so the loop has none.
FULL_SAMPLING = tuple(stage for stage in SAMPLING_STAGES if stage != "mask")
SWITCH_CUDA = 12, 8  # the first release whose graphs have SWITCH nodes


def check_resident(artifact: Artifact, name: str, options: EngineOptions, speculates: bool) -> None:
    """Refuses the options, backends and machines that the loop cannot work with. `name` is the chosen backend's."""
    conflicts = {
        "speculative_config, whose rounds the host paces": speculates,
        "enforce_eager, since the loop is a CUDA graph": options.enforce_eager,
        "a tensor_parallel_size above 1, whose ranks follow the host": artifact.model.ranks > 1,
    }
    for conflict, applies in conflicts.items():
        if applies:
            raise SoarError(f"resident does not combine with {conflict}. Leave one of them out.")
    from soar.runtime.backends.cuda_driver import cuda_version

    if name == "cpu":
        raise SoarError("resident needs the cuda or interpreter backend, and this is the cpu backend. Leave it out.")
    if name == "cuda" and platform.machine() != "x86_64":
        raise SoarError(f"resident relies on how x86-64 orders memory, and this is {platform.machine()}. Leave it out.")
    if name == "cuda" and cuda_version() < SWITCH_CUDA:
        raise SoarError("resident needs an NVIDIA driver for CUDA 12.8 or later. Upgrade it, or leave it out.")


def start_resident(artifact: Artifact, backend: Backend) -> ResidentStepper:
    launcher = backend.launcher
    assert launcher
    plan = launcher.plan
    require_kernels(plan, CONTROL, "resident", str(artifact.path), artifact.rebuild_command("--target", plan.target))
    control = launcher.load(plan.helpers[CONTROL])
    cases = partial(_bind_cases, launcher, backend)
    return ResidentStepper(Rings(launcher.device, control, launcher.buffers, backend.layout, cases, plan.overlaps))


def _bind_cases(launcher: Launcher, backend: Backend, results: Buffer) -> list[LoopCase]:
    bindings = {"results": results}
    if backend.layout.has_states:  # each span of the loop is a run, and the step's first word counts both
        bindings |= {"decode_runs": launcher.buffers["decode_spans"], "decode_runs_count": launcher.buffers["step"]}

    @cache
    def bound(stage: str, rows: int) -> list[Action]:
        return launcher.bind_program(launcher.fitting(stage, rows).program, bindings)

    largest = launcher.fitting("decode", min(backend.layout.max_seqs, backend.head_rows)).program.rows
    cases = []
    for rows in [each.rows for each in launcher.plan.programs if each.stage == "decode" and each.rows <= largest]:
        for body, is_full in product(("split", "decode"), (False, True)):
            stages = body, "head", *(FULL_SAMPLING if is_full else ["sample"])
            launches = [launch for stage in stages for launch in bound(stage, rows)]
            cases.append(LoopCase(rows, launcher.fitting(body, rows).program.min_context, is_full, launches))
    return cases
