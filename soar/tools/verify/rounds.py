"""Checks the kernels of a round against their numpy twins, on random states."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from soar.runtime.artifact.state import NO_GUESS, RESULT_WORDS, Result, Round
from soar.runtime.backends import round_reference
from soar.runtime.backends.engine_reference import State
from soar.runtime.backends.model_runner import ModelRunner
from soar.tools.verify.rig import Check


def checks(runner: ModelRunner, seeds: Iterable[int] = range(3)) -> list[Check]:
    has_states = runner.layout.has_states
    twins: dict[str, Callable[[State], None]] = {
        "look_up": round_reference.look_up,
        "open_draft": partial(round_reference.open_draft, is_mtp_head=False, has_states=has_states),
        "open_verify": partial(round_reference.open_verify, has_states=has_states),
        "accept": round_reference.accept,
    }
    return [
        Check(
            tuple(launch.kernel for launch in runner.launcher.fitting(stage, 1).program.launches),
            partial(_check, runner, stage, twin, seeds),
        )
        for stage, twin in twins.items()
    ]


def _check(runner: ModelRunner, stage: str, twin: Callable[[State], None], seeds: Iterable[int]) -> tuple[bool, str]:
    whole = runner.buffers["step"]._replace(nbytes=4 * runner.layout.words)  # the state begins with that array
    for seed in seeds:
        words, rng = np.zeros(runner.layout.words, np.int32), np.random.default_rng(seed)
        wanted = runner.layout.arrays(words)
        _fill_with_a_round(wanted, runner, rng)
        runner.device.upload(whole.address, words)
        runner.synchronise()
        for name, shared in runner.host_arrays.items():
            shared[..., Result.TOKEN] = rng.choice([0, 0, 0, 1, 1, NO_GUESS], shared.shape[:-1])
            wanted[name] = shared.reshape(-1, RESULT_WORDS).copy()
        runner.launcher.fitting(stage, 1).run()
        twin(wanted)
        got = runner.layout.arrays(runner.device.download(whole).view(np.int32)) | runner.host_arrays
        if wrong := [name for name, each in got.items() if (each.ravel() != wanted[name].ravel()).any()]:
            return False, f"It leaves other words in {wrong[0]} than the reference"
    return True, "exact"


def _fill_with_a_round(state: State, runner: ModelRunner, rng: np.random.Generator) -> None:
    """Most histories have only two or three different tokens, so that lookups and guesses often match."""
    layout = runner.layout
    rows = min(runner.head_rows, layout.max_tokens)
    length = int(rng.integers(1, min(layout.max_draft, rows - 1, layout.max_length - 3), endpoint=True))
    drafts = int(rng.integers(1, min(rows // (1 + length), layout.max_seqs), endpoint=True))
    shortest = rng.integers(1, 5)
    fields = {
        Round.SEQUENCES: rng.integers(drafts, min(rows - drafts * length, layout.max_seqs), endpoint=True),
        Round.DRAFTS: drafts,
        Round.LENGTH: length,
        Round.DRAFTED: rng.integers(length),
        Round.FIRST_RESULT: layout.max_tokens * rng.integers(2),
        Round.MIN_MATCH: shortest,
        Round.MAX_MATCH: shortest + rng.integers(9),
    }
    state["round"][:] = [fields[field] for field in Round]
    state["round_sequences"][:] = rng.permutation(layout.max_seqs)
    last = layout.max_length - length - 2
    state["computed"][:] = rng.choice([1, 2, 9, 70, last], layout.max_seqs).clip(max=last)
    state["history"][:] = rng.integers(rng.choice([2, 3, 100], (layout.max_seqs, 1)), size=state["history"].shape)
