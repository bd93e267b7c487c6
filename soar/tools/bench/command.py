"""Runs the benchmark or the profile on an `LLM`, and prints and writes the results."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from soar.runtime.artifact.reader import is_artifact, ranks_of
from soar.runtime.artifact.summary import headline
from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.checks import choice
from soar.runtime.engine.synthetic import StepShape
from soar.runtime.errors import SoarError
from soar.runtime.llm import LLM
from soar.runtime.processes import start_module
from soar.runtime.sampling.params import SamplingParams
from soar.tools.bench import profile as profiler
from soar.tools.bench import report
from soar.tools.bench.experts import touched_in_decode
from soar.tools.bench.meter import GpuMeter
from soar.tools.bench.turn import turn
from soar.tools.bench.workloads import DECODE_PROMPT, MANY_TOKENS, Measurement, Workloads, through

WORKLOADS = ("start", "decode", "latency", "sampling", "throughput", "long", "turn")
QUICK_WORKLOADS = ("decode", "latency")
PROFILED_STEPS = ("1x1+208", "32x1+208", "1x512+0")


def benchmark(
    model: str,
    engine: dict[str, Any],
    wanted: list[str] | None,
    quick: bool,
    json_file: Path | None,
    chart: Path | None,
) -> None:
    """Runs the `wanted` workloads on `LLM(model, **engine)`, and prints each result as it comes."""
    names = [choice("workload", name, WORKLOADS) for name in wanted or (QUICK_WORKLOADS if quick else WORKLOADS)]
    report.check_writable(json_file, chart)
    results = list(_start(model, engine)) if "start" in names else []  # while the GPU's memory is still free
    # The turn has an engine of its own, since the other workloads are measured with prefix caching off.
    plain = [name for name in names if name not in ("start", "turn")]
    engines = [(plain, engine), (["turn"] * ("turn" in names), engine | {"enable_prefix_caching": True})]
    for number, (some, options) in enumerate([each for each in engines if each[0]] or engines[:1]):
        with closing(LLM(model, **options)) as llm:
            meter = GpuMeter.of(llm.engine.backend, llm.artifact.model)
            if number == 0:
                place = f"{meter.name}, which reads {meter.bandwidth / 1e12:.2f} TB/s" if meter else "no GPU"
                opening = headline(llm.artifact), f"on {place}", "", report.HEADER, *map(report.row, results)
                print(*opening, sep="\n", flush=True)
            results += _measure(llm, meter, some, quick)
    setting = {"model": model, "tools": llm.artifact.manifest["tools"], "engine": engine}
    if meter:
        setting |= {"gpu": meter.name, "driver": meter.driver, "bytes_per_second": meter.bandwidth}
    if json_file:
        report.write_json(json_file, setting, results)
    if chart:
        chart.write_text(report.chart(f"{Path(model).name} on {meter.name if meter else 'the CPU'}", results), "utf-8")


def _measure(llm: LLM, meter: GpuMeter | None, names: list[str], quick: bool) -> list[Measurement]:
    """Runs some workloads on one engine, and prints each result."""
    workloads = Workloads(through(llm, SamplingParams), llm.engine.vocab_size, llm.engine.max_length)
    if quick:  # on a GPU, one stall can move a single run by a tenth
        workloads.batches, workloads.repeats = ((1, 32), 3) if meter else ((1,), 1)
    results: list[Measurement] = []
    for name in names:
        before = len(results)
        for result in _watched(_results(workloads, name, llm), meter) if meter else _results(workloads, name, llm):
            if result.context:
                result.notes |= _reads(result, workloads, llm, meter)
            print(report.row(result), flush=True)
            results.append(result)
        if len(results) == before:
            print(f"{name}: skipped, since the context holds only {workloads.max_length} tokens", file=sys.stderr)
    return results


def _results(workloads: Workloads, name: str, llm: LLM) -> Iterator[Measurement]:
    yield from turn(llm, workloads) if name == "turn" else getattr(workloads, name)()
    if name == "throughput" and llm.engine.tokenizer:
        yield from workloads.throughput("throughput, with text", detokenize=True)


def _watched(results: Iterator[Measurement], meter: GpuMeter) -> Iterator[Measurement]:
    """Adds what the GPU did while each result was measured."""
    while True:
        with meter.watching() as notes:
            result = next(results, None)
        if result is None:
            return
        result.notes |= notes
        yield result


def _reads(step: Measurement, workloads: Workloads, llm: LLM, meter: GpuMeter | None) -> dict[str, float]:
    """Returns the experts that a decode step touched, and how near it came to the time that its bytes take."""
    params = replace(SamplingParams(max_tokens=MANY_TOKENS, ignore_eos=True, temperature=0), **step.sampling)
    touched = touched_in_decode(llm.engine, workloads.prompts([DECODE_PROMPT] * step.batch), params)
    if touched is None or meter is None:
        return touched.notes() if touched else {}
    limit_ms = 1e3 * meter.step_bytes(step.batch, step.context, touched) / meter.bandwidth
    return touched.notes() | {"share_of_limit": limit_ms / step.percentile(50)}


def _start(model: str, engine: dict[str, Any]) -> Iterator[Measurement]:
    """Times a process from its start to its first token. A model's first run may compile, and does not count."""
    runs = []
    for _ in range(2 if is_artifact(model) else 3):
        began = time.perf_counter()
        with start_module("soar.tools.bench.first_token") as process:
            assert process.stdin and process.stdout
            print(json.dumps({"model": model, **engine}), file=process.stdin, flush=True)
            if not process.stdout.readline():
                return
            runs.append(time.perf_counter() - began)
    yield Measurement("start", "s", runs[-2:])


def profile(model: str, engine: dict[str, Any], steps: list[str] | None, trace: Path | None) -> None:
    """Prints the time of each kernel in some steps, and writes a trace of them."""
    shapes = [StepShape.parse(step) for step in steps or PROFILED_STEPS]
    report.check_writable(trace)
    if ranks_of(model, engine.get("tensor_parallel_size")) > 1:
        raise SoarError("--profile does not combine with a tensor_parallel_size above 1. Profile the whole model.")
    llm = LLM(model, **engine)
    runner = llm.engine.backend
    meter = GpuMeter.of(runner, llm.artifact.model)
    if meter is None or not isinstance(runner, ModelRunner):
        raise SoarError("--profile times GPU kernels, so it needs the cuda backend.")
    if too_large := [str(shape) for shape in shapes if not shape.fits(runner)]:
        raise SoarError(f"The step {too_large[0]} exceeds the engine's limits. Raise them, or give a smaller --step.")
    timed = {}
    for shape in shapes:
        timed[shape], touched = profiler.profile_step(runner, meter, shape)
        print(*profiler.table(shape, timed[shape], touched), "", sep="\n", flush=True)
    trace = trace or new_trace_file()
    trace.write_text(json.dumps(profiler.trace(timed)))
    print(f"Wrote {trace}, which ui.perfetto.dev opens.")
    llm.close()


def new_trace_file() -> Path:
    """Makes an empty file under the first default name that is free."""
    path, numbers = Path("soar-trace.json"), count(2)
    while True:
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path
        path = Path(f"soar-trace-{next(numbers)}.json")
