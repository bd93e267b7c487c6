"""Times each kernel inside its step.

A kernel's time is what it adds to the graph of the launches before it. So caches and overlap are the real ones, and the
times add up to the step's.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.engine.synthetic import StepShape
from soar.tools.bench.experts import Touched
from soar.tools.bench.meter import GpuMeter
from soar.tools.bench.report import experts_text
from soar.tuning.steps import run_usual_step


class Timed(NamedTuple):
    """The time that one launch adds to its step."""

    kernel: str
    seconds: float
    nbytes: int  # of weights, KV and state that it must move


def profile_step(runner: ModelRunner, meter: GpuMeter, shape: StepShape) -> tuple[list[Timed], Touched]:
    step = run_usual_step(runner, shape)
    touched = Touched.by(runner.launcher, runner.body(step).program, step.tokens)
    head = [runner.launcher.fitting(stage, min(shape.sequences, runner.head_rows)) for stage in ("head", "sample")]
    launches = [launch for each in (runner.body(step), *head) for launch in each.program.launches]
    bound, ends = [runner.launcher.bind(launch) for launch in launches], [0.0]
    for count in range(1, len(bound) + 1):
        with meter.device.brief_graphs():
            ends.append(min(meter.device.time(meter.device.record(bound[:count]), 2)))
    shares, length = touched.shares(), shape.context + shape.tokens
    sizes = (
        meter.weight_bytes(launch, shares) + shape.sequences * meter.cache_bytes(launch, length, shape.tokens)
        for launch in launches
    )
    timings = zip(launches, np.diff(ends), sizes, strict=True)
    return [Timed(launch.kernel, float(seconds), nbytes) for launch, seconds, nbytes in timings], touched


def table(shape: StepShape, timed: list[Timed], touched: Touched) -> Iterator[str]:
    total, kernels = sum(each.seconds for each in timed), defaultdict(list)
    for each in timed:
        kernels[each.kernel].append(each)
    yield f"step {shape}: {total * 1e3:.3f} ms in {len(timed)} launches{experts_text(touched.notes(), ', touching ')}"
    yield f"  {'kernel':40}{'launches':>9}{'us each':>10}{'share':>7}{'TB/s':>7}"
    for kernel, runs in kernels.items():
        seconds, nbytes = sum(each.seconds for each in runs), sum(each.nbytes for each in runs)
        rate = f"{nbytes / seconds / 1e12:7.2f}" if nbytes and seconds > 0 else ""
        yield f"  {kernel:40}{len(runs):9}{seconds / len(runs) * 1e6:10.1f}{seconds / total:7.1%}{rate}"


def trace(steps: dict[StepShape, list[Timed]]) -> dict[str, Any]:
    """Returns the timings in Chrome's trace event format, with a track for each step."""
    events: list[dict[str, Any]] = []
    for track, (shape, timed) in enumerate(steps.items(), 1):
        thread = {"pid": 1, "tid": track}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": f"step {shape}"}} | thread)
        start = 0.0
        for kernel, seconds, nbytes in timed:
            duration = max(seconds, 0.0) * 1e6  # noise can make a tiny kernel's share negative
            span = {"ph": "X", "name": kernel, "ts": start, "dur": duration, "args": {"bytes": nbytes}}
            events.append(span | thread)
            start += duration
    return {"traceEvents": events}
