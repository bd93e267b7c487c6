"""Runs one kernel at a time on the reference's inputs, so that no kernel is blamed for the fault of another."""

import math
from collections.abc import Collection, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from soar.runtime.backends.device import Buffer
from soar.runtime.backends.interpreter import InterpreterDevice, StrayAccess
from soar.runtime.graph import TOKENS, Node
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.runtime.progress import progress
from soar.tools.verify import engine, rounds, runs
from soar.tools.verify.findings import Findings, cause
from soar.tools.verify.reference_run import is_activation
from soar.tools.verify.rig import Check, Rig, Rows
from soar.tools.verify.slots import slots_of
from soar.tools.verify.trials import Trial

MARGIN_BYTES = 4096  # after an output, which must not change
MARGIN_FILL = 0xA5
INTERPRETER_ROWS = 600  # the most that are live: several of the tallest tiles


class _Fault(Exception):
    """A kernel has done something wrong, which the message describes."""


def check_kernels(
    rig: Rig, trials: list[Trial], wanted: Collection[str], replaced: Collection[str], findings: Findings
) -> None:
    """Checks the kernels that are `wanted`, the user's own first."""
    interprets = isinstance(rig.runner.device, InterpreterDevice)
    checks = [
        Check(trial.keys, partial(_check, rig, trial, INTERPRETER_ROWS if interprets else trial.program.rows))
        for trial in trials
    ]
    checks += engine.checks(rig) + rounds.checks(rig.runner)
    for keys, check in sorted(checks, key=lambda each: not set(each.keys) & set(replaced)):
        if not set(keys) & set(wanted):
            continue
        name = " with ".join(f"{key} (yours)" if key in replaced else key for key in keys)
        try:
            with progress(f"Running {name}"):
                agrees, detail = check()
        except Exception as error:
            if interprets and not isinstance(error, StrayAccess):  # Triton could build it, so a GPU may run it
                findings.skip(name, f"The interpreter cannot run it ({cause(error)})")
                continue
            agrees, detail = False, cause(error)
        findings.record("the kernel", name, agrees, detail)
    for key in sorted(set(replaced) - {key for keys, _ in checks for key in keys}):
        findings.skip(f"{key} (yours)", "It has no reference")


def _check(rig: Rig, trial: Trial, most_rows: int) -> tuple[bool, str]:
    stage, size = trial.program.stage, trial.program.rows
    live = min(size - (size > 2), most_rows)  # a row of padding shows a missing mask
    where = f"({stage}, {live} of {size} rows)"
    try:
        if any(node.traits.keeps_state for node in trial.fused.nodes):
            return True, f"{max(_try_with_states(rig, trial, live)):.2f} {where}"
        return True, f"{_try(rig, trial, rig.arrange(stage, live)):.2f} {where}"
    except _Fault as fault:
        return False, f"{fault} {where}"


def _try(rig: Rig, trial: Trial, rows: Rows) -> float:
    """Runs the launches in the step that is arranged, and returns the largest error as a share of its limit."""
    margins: list[Buffer] = []
    inputs = {node: values for node, values in rig.reference.inputs(trial.fused).items() if is_activation(node)}
    _load_pool(rig, trial, inputs)
    for launch in trial.launches:
        # Until a launch names a value, another may have its place.
        named = [node for node, first in trial.first_users.items() if first is launch and node.op != "write_kv"]
        for node in (node for node in named if node in trial.fused.stored):
            margins += _spoil(rig, trial, node, len(_own(node, rows)))
        for node in (node for node in named if node in inputs):
            rig.write(trial.places[node], node, inputs[node][_own(node, rows)])
        rig.runner.launcher.bind(launch, may_overlap=False)()  # one that runs beside another launch does not wait
    results, has_strayed = _results(rig, trial, rows)
    if has_strayed:
        raise _Fault("It writes to other slots of the KV pool than its rows'")
    if any((rig.runner.device.download(margin) != MARGIN_FILL).any() for margin in margins):
        raise _Fault("It writes past the end of its last live row")
    chosen = {node: (_own(node, rows), got.int()) for node, got in results.items() if node.op == "topk"}
    if wrong := next((node for node, ids in chosen.items() if not rig.reference.is_top(trial.fused, node, *ids)), None):
        raise _Fault(f"The topk of {wrong.module} picks scores that are not the largest")
    expected = rig.reference.outcome(trial.fused, chosen, trial.is_chunked).stored
    return max(
        _allowed(expected[node].excess(got, _own(node, rows)), f"The {node.op} of {node.module}")
        for node, got in results.items()
    )


def _try_with_states(rig: Rig, trial: Trial, rows: int) -> Iterator[float]:
    """Tries each kind of run from real states. Yields the shares of the results, and of the states that are left."""
    given = rig.reference.outcome(trial.fused, {}, trial.is_chunked).operands
    layers = [slots_of(rig.runner, node, operands) for node, operands in given.items()]
    for step in runs.steps(trial.program.stage, rows, len(rig.reference.texts[0])):
        for slots in layers:
            slots.load(step)
        yield _try(rig, trial, rig.arrange_runs(step))
        for slots in layers:
            has_strayed, shares = slots.judge(step)
            if has_strayed:
                raise _Fault("It writes to other state slots than its runs'")
            for run, share in shares.items():
                yield _allowed(share, f"After {run}, the state of the {slots.node.op} of {slots.node.module}")


def _allowed(share: float, subject: str) -> float:
    """Returns an error's share of its limit, if it is within that."""
    if share <= 1:
        return share
    size_of_error = f"is off by {share:.3g} times the limit" if math.isfinite(share) else "is missing or NaN"
    raise _Fault(f"{subject} {size_of_error}")


def _load_pool(rig: Rig, trial: Trial, inputs: dict[Node, Tensor]) -> None:
    for node in (node for node in trial.fused.stored if node.op == "write_kv"):
        rig.clear_pool(node)
    if cached := {node: values for node, values in inputs.items() if node.op == "write_kv"}:
        rig.write_pool(cached)


def _spoil(rig: Rig, trial: Trial, output: Node, rows: int) -> list[Buffer]:
    """Fills an output with NaN. Fills and returns the memory after it, as far as that belongs to no other argument."""
    name, offset, _ = place = trial.places[output]
    rig.write(place, output, torch.full((rows, output.width), torch.nan))
    whole, end = rig.runner.buffers[name], offset + rows * output.width * ITEM_BYTES[output.dtype]
    arguments = (argument for launch in trial.launches for argument in launch.arguments)
    others = [each.offset for each in arguments if each.name == name and each.offset >= end]
    if not (nbytes := min(end + MARGIN_BYTES, whole.nbytes, *others) - end):
        return []
    rig.runner.device.upload(whole.address + end, np.full(nbytes, MARGIN_FILL, np.uint8))
    return [Buffer(whole.address + end, nbytes)]


def _results(rig: Rig, trial: Trial, rows: Rows) -> tuple[dict[Node, Tensor], bool]:
    """Returns what the launches stored, and whether they stored anything else in the pool."""
    results, pools = {}, dict[int, Tensor]()
    for node in trial.fused.stored:
        if node.op == "write_kv":
            pool, index = pools.setdefault(node.attrs["layer"], rig.read_pool(node)), rig.pool_index(node, rows.body)
            results[node] = pool[index]
            pool[index] = torch.nan
        else:
            results[node] = rig.read(trial.places[node], node, len(_own(node, rows)))
    return results, not all(pool.isnan().all() for pool in pools.values())


def _own(node: Node, rows: Rows) -> np.ndarray:
    return rows.body if node.rows == TOKENS else rows.head
