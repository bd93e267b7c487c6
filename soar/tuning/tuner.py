"""`--tune`: times candidate tile sizes on this machine's GPU, checks each one's result, and remembers the best."""

import json
import logging
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import torch

from soar.codegen.build.cubins import build_cubins
from soar.codegen.schedules import Problem, Tiles
from soar.export.weights import random_weights
from soar.export.writer import Compiled, write_artifact
from soar.planning.bucket_shapes import Bucket, bucket_shapes
from soar.planning.executable import Executable, build
from soar.planning.language_model import engine_harness
from soar.planning.plan_memory import lasting_values, plan_memory, sources_of
from soar.planning.select_kernels import select_kernels
from soar.planning.tile_tables import entry, remember, with_known_tiles
from soar.runtime.artifact.plan import Program
from soar.runtime.artifact.reader import Artifact, ModelInfo, RandomWeight
from soar.runtime.backends import cuda
from soar.runtime.backends.cuda import CudaDevice
from soar.runtime.backends.device import Action, Buffer
from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.backends.weights import fill
from soar.runtime.cache.spec import PAGE_TOKENS, cache_buffer, cache_specs
from soar.runtime.cache.state_spec import state_buffer, state_specs
from soar.runtime.engine.synthetic import StepShape
from soar.runtime.errors import SoarError
from soar.runtime.graph import LOGITS, Graph
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases
from soar.runtime.progress import progress
from soar.targets import TARGETS, Target
from soar.tuning.steps import run_usual_step
from soar.tuning.trials import LONG_CONTEXT, Contest, contests, first_layers

CONTESTS_AT_A_TIME = 64  # their kernels are built together, and the time is checked between such rounds
TOLERANCE = 0.05  # a wrong kernel is off by about 1, and another order of rounding by about 0.005
FP8_TOLERANCE = 0.3  # with FP8 activations, a last bit soon makes every later rounding fall otherwise
TIED_ROWS = 1 / 4  # the share that a near tie may send to another expert
TIED_ERROR = 0.7  # that changes a row by about a third
CHECKED_BYTES = 1 << 17  # at each end of the result
FINALISTS, FINAL_ROUNDS = 3, 6
TIMED_SECONDS = 0.002  # a short program is repeated for about this long

logger = logging.getLogger("soar")


def local_target(targets: list[Target]) -> Target:
    """Returns the target of this machine's GPU, which must be among those given."""
    gpu = cuda.find_gpu()
    if isinstance(gpu, str):
        raise SoarError("--tune times kernels on a GPU, and this machine has none. Compile without it.")
    for target in targets:
        if target.name == gpu.target:
            return target
    if gpu.target not in TARGETS:
        raise SoarError(f"--tune times kernels on the GPU, and SOAR has none for the {gpu.name}. Compile without it.")
    raise SoarError(f"--tune can only tune for this machine's GPU. Add --target {gpu.target}.")


def tune(model: ModelInfo, graph: Graph, target: Target, seconds: float) -> None:
    began, tuned = time.monotonic(), 0
    deadline = began + seconds
    with progress("Tuning", seconds) as advance:
        for winners in find_winners(model, graph, target, deadline):
            remember(target, winners)
            tuned += len(winners)
            advance(time.monotonic() - began)
            began = time.monotonic()
    is_late = time.monotonic() >= deadline
    advice = " The time ran out; raise --tune-seconds to tune the larger ones." if is_late else ""
    logger.info("Tuned %d shapes.%s", tuned, advice)


def find_winners(model: ModelInfo, graph: Graph, target: Target, deadline: float) -> Iterator[dict[str, Tiles]]:
    """Yields the best tiles of some problems at a time, by their keys."""
    graph, target = first_layers(graph), with_known_tiles(target)
    max_length = min(model.max_length, 2 * LONG_CONTEXT + 2)
    model = replace(model, caches=cache_specs(graph), states=state_specs(graph), max_length=max_length)
    buckets = select_kernels(bucket_shapes(graph, engine_harness(graph, target)), target)
    pending = contests(buckets, target, model.max_length)
    while time.monotonic() < deadline and (some := list(islice(pending, CONTESTS_AT_A_TIME))):
        yield _hold(some, model, graph, buckets, target, deadline)


def _hold(
    some: list[Contest], model: ModelInfo, graph: Graph, buckets: list[Bucket], target: Target, deadline: float
) -> dict[str, Tiles]:
    """Builds an artifact that holds the model's own programs and the contests' entries, and times those."""
    entries = _buildable(some, target)
    weights, caches = random_weights(graph), {spec.dtype for spec in [*model.caches, *model.states]}
    harness = engine_harness(graph, target, random_dtypes=caches | {weight.dtype for weight in weights.values()})
    everything = buckets + list(entries.values())
    plan = plan_memory(everything, harness, target, reuse=True)
    programs = dict(zip(entries, plan.programs[len(buckets) :], strict=True))
    plan = replace(plan, programs=plan.programs[: len(buckets)])
    executable = build(Executable(plan, sources_of(everything, harness.helpers), {}), target)
    steps = [step for contest in some for step in contest.steps]
    pool, slots = max(step.pages for step in steps) * PAGE_TOKENS, max(step.sequences for step in steps)
    with tempfile.TemporaryDirectory(prefix="soar-") as folder, closing(CudaDevice()) as device:
        write_artifact(Path(folder), Compiled(model, graph, [executable], weights), {})
        options = EngineOptions(
            kv_cache_tokens=pool,
            num_state_slots=slots,
            enforce_eager=True,
            max_num_batched_tokens=target.mixed_buckets[-1],
        )
        runner = ModelRunner(device, Artifact(folder), executable.plan, options, Phases())
        judge = _Judge(runner, device, graph, target.deterministic)
        return {
            contest.problem.key: judge.winner(
                contest,
                {tiles: programs[key] for tiles in contest.entries if (key := (contest.problem, tiles)) in programs},
            )
            for contest in some
            if time.monotonic() < deadline
        }


def _buildable(some: list[Contest], target: Target) -> dict[tuple[Problem, Tiles], Bucket]:
    entries = {(contest.problem, tiles): bucket for contest in some for tiles, bucket in contest.entries.items()}
    cubins = build_cubins(sources_of(list(entries.values()), {}), target)
    usable = {key for key, cubin in cubins.items() if "error" not in cubin.facts}
    return {key: bucket for key, bucket in entries.items() if all(call.source.key in usable for call in bucket.calls)}


def agree(
    rows: np.ndarray, expected: np.ndarray, is_deterministic: bool, routes: bool, limit: float = TOLERANCE
) -> bool:
    """Returns whether a candidate's rows are the present kernel's, but for rounding."""
    errors = np.linalg.norm(rows - expected, axis=1)
    if is_deterministic:
        return not errors.any()
    may_be_tied = np.flatnonzero(errors <= TIED_ERROR * np.linalg.norm(expected, axis=1))
    worst_first = may_be_tied[np.argsort(-errors[may_be_tied])]
    errors[worst_first[: int(routes * TIED_ROWS * len(errors))]] = 0
    return bool(np.linalg.norm(errors) <= limit * np.linalg.norm(expected))


class _Judge:
    def __init__(self, runner: ModelRunner, device: CudaDevice, graph: Graph, deterministic: bool) -> None:
        self.runner, self.device, self._deterministic = runner, device, deterministic
        self._outputs = {name: node for node, name in lasting_values(graph).items()}
        self._routes = any(node.op == "topk" for node in graph.nodes())
        # Layers may share memory. FP8 goes last, since it is finite when read in 16 bits, and not the other way round.
        for layer, spec in sorted(enumerate(runner.model.caches), key=lambda each: -ITEM_BYTES[each[1].dtype]):
            self._fill(cache_buffer(layer), spec.dtype, reach=1.7)

    def _fill(self, name: str, dtype: str, reach: float) -> None:
        address, nbytes = self.runner.buffers[name]
        values = RandomWeight(dtype, (nbytes // ITEM_BYTES[dtype],), 0, reach)
        fill(self.device, self.runner.helpers, address, name, values)

    def _clear_slots(self) -> None:
        for number, spec in enumerate(self.runner.model.states):
            self._fill(state_buffer(number), spec.dtype, reach=0)

    def winner(self, contest: Contest, programs: dict[Tiles, Program]) -> Tiles:
        """Returns the entry with the least time over the contest's steps, each relative to the present choice's."""
        scores = dict.fromkeys(programs, 0.0)
        with self.device.brief_graphs():
            graphs = {
                tiles: self.device.record(list(map(self.runner.launcher.bind, each.launches)))
                for tiles, each in programs.items()
            }
            present = next(iter(graphs))
            for step in contest.steps:
                self._clear_slots()  # of what a wrong kernel may have left
                run_usual_step(self.runner, step)
                seconds = self._times(graphs, programs[present], step, contest)
                scores = {tiles: score + seconds[tiles] / seconds[present] for tiles, score in scores.items()}
                timings = [(entry(tiles), each) for tiles, each in seconds.items()]
                logger.debug("%s", json.dumps([contest.problem.key, str(step), timings]))
        return min(scores, key=scores.__getitem__)

    def _times(
        self, graphs: dict[Tiles, Action], present: Program, step: StepShape, contest: Contest
    ) -> dict[Tiles, float]:
        """Returns each entry's seconds in the step that last ran. A wrong result counts as infinitely slow."""
        results = {tiles: self._result(graph, present, step) for tiles, graph in graphs.items()}
        expected, seconds = next(iter(results.values())), {}
        limit = (
            FP8_TOLERANCE if any(each.rounding for each in next(iter(contest.entries.values())).kernels) else TOLERANCE
        )
        repeats = max(2, int(TIMED_SECONDS / min(self.device.time(next(iter(graphs.values())), 2))))
        for tiles, graph in graphs.items():
            if agree(results[tiles], expected, self._deterministic, self._routes, limit):
                seconds[tiles] = median(self.device.time(graph, repeats))
            else:
                logger.warning("%s gives a wrong result for %s, and is passed over.", tiles, contest.problem.key)
                seconds[tiles] = math.inf
        fastest = sorted(seconds, key=seconds.__getitem__)[:FINALISTS]
        finalists = {tiles: list[float]() for tiles in (next(iter(graphs)), *fastest) if seconds[tiles] < math.inf}
        for _ in range(FINAL_ROUNDS):  # in turns, since the clock drifts with the load
            for tiles, runs in finalists.items():
                runs += self.device.time(graphs[tiles], repeats)
        return seconds | {tiles: median(runs) for tiles, runs in finalists.items()}

    def _result(self, graph: Action, program: Program, step: StepShape) -> np.ndarray:
        """Returns the first and the last rows that a program computes."""
        name = LOGITS if program.stage == "head" else next(iter(self._outputs))  # which the body leaves for the head
        dtype = self._outputs[name].dtype
        width, address = self._outputs[name].width, self.runner.buffers[name].address
        row_bytes = width * ITEM_BYTES[dtype]
        nbytes = step.sequences * step.tokens * row_bytes
        size = min(nbytes, max(CHECKED_BYTES // row_bytes, 1) * row_bytes)
        ends = Buffer(address, size), Buffer(address + nbytes - size, size)
        for end in ends:
            self.device.upload(end.address, np.zeros(size, np.uint8))
        if step.tokens > 1 and step.context:  # a prefill run replaces the state that it starts from
            self._clear_slots()
        graph()
        data = np.concatenate([self.device.download(end) for end in ends])
        return torch.from_numpy(data).view(getattr(torch, dtype)).float().view(-1, width).numpy()
