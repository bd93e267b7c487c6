"""Counts the experts that a step touches, from the ids that its own kernels store."""

from statistics import mean
from typing import NamedTuple

import numpy as np

from soar.runtime.artifact.plan import Program, Route
from soar.runtime.artifact.state import Step
from soar.runtime.backends.launcher import Launcher
from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.engine.core import Engine
from soar.runtime.sampling.params import SamplingParams


class Touched(NamedTuple):
    """How many of each layer's experts a step read."""

    counts: list[tuple[Route, int]]

    @classmethod
    def by(cls, launcher: Launcher, program: Program, rows: int) -> "Touched":
        """Replays a program on the step that the device last ran, which has so many rows."""
        return cls([(route, len(np.unique(ids))) for route, ids in launcher.replay_routes(program, rows)])

    def shares(self) -> dict[str, float]:
        """Returns the share of each stack of experts that was read, by the name of its buffer."""
        return {name: count / route.experts for route, count in self.counts for name in route.weights}

    def notes(self) -> dict[str, float]:
        """Returns the means over the layers."""
        if not self.counts:
            return {}
        touched, experts = zip(*((count, route.experts) for route, count in self.counts), strict=True)
        return {"experts_touched": mean(touched), "experts": mean(experts)}


def touched_in_decode(engine: Engine, prompts: list[list[int]], params: SamplingParams) -> Touched | None:
    """Generates until halfway, and counts that step's experts. Returns None if the engine cannot replay a step."""
    runner = engine.backend
    if runner.launcher is None:
        return None
    if not any(program.routes for program in runner.launcher.plan.programs):
        return Touched([])
    if not isinstance(runner, ModelRunner) or engine.options.resident:
        return None
    assert params.max_tokens
    sequences = [sequence for prompt in prompts for sequence in engine.make_sequences(prompt, params)]
    for sequence in sequences:
        engine.add(sequence)
    while len(sequences[0].tokens) - len(prompts[0]) < params.max_tokens // 2 and not sequences[0].finish_reason:
        engine.step()
    rows = int(runner.device.download(runner.buffers["step"]).view(np.int32)[Step.TOKENS])
    touched = Touched.by(runner.launcher, runner.launcher.fitting("mixed", rows).program, rows)
    engine.reset()
    return touched
