"""Times each kernel inside its step.

A kernel's time is what it adds to the graph of the launches before it. So caches and overlap are the real ones, and the
times add up to the step's.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from soar.runtime.artifact.plan import Launch
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.tools.bench.card import Card
from soar.tools.bench.steps import StepShape, run_step


class Timed(NamedTuple):
    kernel: str
    seconds: float
    nbytes: int  # of weights and KV that it must read


def profile_step(card: Card, shape: StepShape) -> list[Timed]:
    runner, device = card.runner, card.device
    work = run_step(runner, shape, runner.model.vocab_size)
    head = [runner.launcher.fitting(stage, min(shape.sequences, runner.head_rows)) for stage in ("head", "draw")]
    launches = [launch for ready in (runner.body(work), *head) for launch in ready.program.launches]
    bound, ends = [runner.launcher.bind(launch) for launch in launches], [0.0]
    for count in range(1, len(bound) + 1):
        with device.brief_graphs():
            ends.append(min(device.time(device.record(bound[:count]), 2)))
    return [
        Timed(launch.kernel, float(seconds), runner.weight_bytes(launch) + _kv_bytes(card, launch, shape))
        for launch, seconds in zip(launches, np.diff(ends), strict=True)
    ]


def _kv_bytes(card: Card, launch: Launch, shape: StepShape) -> int:
    names = [argument.name for argument in launch.arguments]
    if ("singles" if shape.tokens == 1 else "chunks") not in names:
        return 0
    layers = [int(name.removeprefix("kv:")) for name in names if name.startswith("kv:")]
    tokens = shape.sequences * (shape.context + shape.tokens)
    return sum(tokens * card.runner.model.page_bytes()[layer] // PAGE_TOKENS for layer in layers)


def table(shape: StepShape, timed: list[Timed]) -> Iterator[str]:
    total, kernels = sum(each.seconds for each in timed), defaultdict(list)
    for each in timed:
        kernels[each.kernel].append(each)
    yield f"step {shape}: {total * 1e3:.3f} ms in {len(timed)} launches"
    yield f"  {'kernel':40}{'launches':>9}{'us each':>10}{'share':>7}{'TB/s':>7}"
    for kernel, runs in kernels.items():
        seconds, nbytes = sum(each.seconds for each in runs), sum(each.nbytes for each in runs)
        rate = f"{nbytes / seconds / 1e12:7.2f}" if nbytes and seconds > 0 else ""
        yield f"  {kernel:40}{len(runs):9}{seconds / len(runs) * 1e6:10.1f}{seconds / total:7.1%}{rate}"


def trace(steps: dict[StepShape, list[Timed]]) -> dict[str, Any]:
    """In Chrome's trace event format, with a track for each step."""
    events: list[dict[str, Any]] = []
    for track, (shape, timed) in enumerate(steps.items(), 1):
        events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": f"step {shape}"}})
        start = 0.0
        for kernel, seconds, nbytes in timed:
            duration = max(seconds, 0.0) * 1e6  # noise can make a tiny kernel's share negative
            events.append(
                {
                    "ph": "X",
                    "name": kernel,
                    "pid": 1,
                    "tid": track,
                    "ts": start,
                    "dur": duration,
                    "args": {"bytes": nbytes},
                }
            )
            start += duration
    return {"traceEvents": events}
