"""Writes buckets and launch plans as text, with the launches that repeat for each layer written once."""

import re
from collections.abc import Iterator

from soar.dump.layers import with_layer
from soar.planning.bucket_shapes import Bucket
from soar.runtime.artifact.plan import Argument, Plan

LONGEST_PERIOD = 128  # launches; kinds of layer may take turns


def bucket_lines(buckets: list[Bucket]) -> Iterator[str]:
    """Yields each bucket's range of rows, and the kernels selected for it with their grids."""
    for bucket in buckets:
        context = f", context >= {bucket.min_context}" if bucket.min_context else ""
        yield f"{bucket.stage}: {bucket.guard.inf} <= rows <= {bucket.guard.sup}{context}"
        grids = {programs: str(programs) for programs in {call.programs for call in bucket.calls}}  # sympy is slow
        yield from fold_repeats([f"    {call.source.key}[{grids[call.programs]}]" for call in bucket.calls])


def plan_lines(plan: Plan) -> Iterator[str]:
    """Yields the size of each buffer, and then each program's launches with their arguments."""
    yield from (f"buffer {name}: {nbytes:,} bytes" for name, nbytes in plan.buffers.items())
    for program in plan.programs:
        yield f"{program.stage}: {program.rows} rows"
        yield from fold_repeats(
            [f"    {key}[{grid}]({', '.join(map(_argument, arguments))})" for key, grid, arguments in program.launches]
        )


def _argument(argument: Argument) -> str:
    name = re.sub(r"^(kv|state):\d+", r"\1:L", with_layer(argument.name, "L"))
    name = re.sub(r"^(block_tables|slots):\d+", r"\1:T", name)  # layers of one kind repeat, whatever their tables
    return name + (f"+{argument.offset}" if argument.offset else "")


def fold_repeats(lines: list[str]) -> Iterator[str]:
    """Yields the lines, with each run that repeats written once under its count."""
    start = 0
    while start < len(lines):
        periods = range(1, min(LONGEST_PERIOD, len(lines) - start) + 1)
        runs = ((period, _repeats(lines, start, period)) for period in periods)
        period, times = max(runs, key=lambda run: run[0] * (run[1] - 1))
        if times > 1:
            yield f"    {times} times:"
        indent = "    " if times > 1 else ""
        yield from (indent + line for line in lines[start : start + period])
        start += period * times


def _repeats(lines: list[str], start: int, period: int) -> int:
    times = 1
    while lines[start + times * period : start + (times + 1) * period] == lines[start : start + period]:
        times += 1
    return times
