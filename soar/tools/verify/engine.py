"""Checks the engine's own kernels against their numpy twins."""

from functools import partial
from typing import Any

import numpy as np

from soar.runtime.artifact.plan import Launch
from soar.runtime.artifact.state import Result
from soar.runtime.backends import engine_reference
from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.engine.scheduler import Batch, Chunk
from soar.runtime.engine.sequence import Sequence
from soar.runtime.engine.step_builder import StepBuilder
from soar.runtime.sampling.params import SamplingParams
from soar.runtime.sampling.structured_outputs import StructuredOutputsParams
from soar.tools.verify.rig import Check, Rig, upload_state

TOP_LOGPROBS = 3
MASKED = {"structured_outputs": StructuredOutputsParams(json_object=True)}  # the masks are made up
SETTINGS: dict[str, list[dict[str, Any]]] = {  # for each stage, requests that need it and as few others as may be
    "sample": [{"temperature": temperature} for temperature in (0, 0.2, 0.3, 0.5, 0.7, 1, 3, 9)],
    "logprobs": [{"temperature": 0, "logprobs": TOP_LOGPROBS}] * 2,
    "adjust": [
        {"temperature": 0, "repetition_penalty": 9.0},
        {"temperature": 0, "presence_penalty": 2.0},
        {"temperature": 0, "frequency_penalty": 2.0},
        {"temperature": 0, "logit_bias": {0: 50.0}},
    ],
    "mask": [{"temperature": 0} | MASKED, {"temperature": 0}, MASKED] * 2,
    "filter": [{"temperature": 9.0, "top_k": 2}, {"temperature": 2.0, "top_p": 0.1}, {"min_p": 0.5}] * 2,
}
SEQUENCES = max(map(len, SETTINGS.values()))


def checks(rig: Rig) -> list[Check]:
    runner = rig.runner
    prepare = runner.launcher.fitting("mixed", 1).program
    found = [Check((prepare.launches[0].kernel,), partial(_check_prepare, rig, prepare.launches[0], prepare.rows))]
    for stage in SETTINGS:
        keys = tuple(launch.kernel for launch in runner.launcher.fitting(stage, 1).program.launches)
        found.append(Check(keys, partial(_check_sampling, runner, stage)))
    return found


def _check_prepare(rig: Rig, launch: Launch, rows: int) -> tuple[bool, str]:
    runner, names = rig.runner, ("tokens", "positions", *rig.slot_arrays)
    rig.arrange("mixed", rows)
    upload_state(runner, {name: np.full_like(rig.state[name], -1) for name in names})
    runner.launcher.bind(launch)()
    for name in names:
        got = runner.device.download(runner.buffers[name]).view(np.int32)
        if not np.array_equal(got[:rows], rig.state[name][:rows]):
            return False, f"The step's {name} are wrong"
    return True, "exact"


def _check_sampling(runner: ModelRunner, stage: str) -> tuple[bool, str]:
    settings, rng = SETTINGS[stage][: runner.head_rows], np.random.default_rng(0)
    logits = rng.standard_normal((len(settings), runner.model.vocab_size), np.float32) + np.float32(5)
    sequences = [_sequence(row, each, int(logits[row].argmax())) for row, each in enumerate(settings)]
    step = StepBuilder(runner).build(Batch([Chunk(each, 1, 2, True) for each in sequences], sequences)).input
    words = np.zeros(runner.layout.words, np.int32)
    words[step.message[:, 0]] = step.message[:, 1]
    upload_state(runner, state := runner.layout.arrays(words))
    runner.device.upload(runner.buffers["logits"].address, logits)
    runner.synchronise()
    runner.results(step).fill(-2)
    runner.masks[: len(settings)] = 1 << rng.integers(31, size=runner.masks[: len(settings)].shape)
    for each in step.heads[0].stages:
        runner.launcher.fitting(each, len(settings)).run()
    runner.synchronise()
    got = runner.results(step)
    wanted = engine_reference.sample(state, logits, runner.masks if "mask" in step.heads[0].stages else None)
    history = runner.device.download(runner.buffers["history"]).view(np.int32)
    if (got[:, Result.TOKEN] != wanted[:, Result.TOKEN]).any() or (history != state["history"].ravel()).any():
        return False, "Other tokens are sampled than in the reference"
    if stage == "logprobs" and not _same_logprobs(got, wanted):
        return False, "The logprobs are not the reference's"
    return True, "the same tokens"


def _sequence(row: int, settings: dict[str, Any], likeliest: int) -> Sequence:
    """Returns a sequence that has sampled its likeliest token once, so that a penalty changes the next."""
    sequence = Sequence([likeliest], SamplingParams(**settings), 4, seed=row, state_index=row)
    sequence.tokens.append(likeliest)
    return sequence


def _same_logprobs(got: np.ndarray, wanted: np.ndarray) -> bool:
    integers = [Result.RANK, *range(Result.TOP_TOKENS, Result.TOP_TOKENS + TOP_LOGPROBS)]
    floats = [Result.LOGPROB, *range(Result.TOP_LOGPROBS, Result.TOP_LOGPROBS + TOP_LOGPROBS)]
    is_close = np.allclose(got.view(np.float32)[:, floats], wanted.view(np.float32)[:, floats], rtol=0, atol=1e-3)
    return is_close and np.array_equal(got[:, integers], wanted[:, integers])
