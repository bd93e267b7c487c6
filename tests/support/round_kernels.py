"""Runs the kernels of a round on random states, beside their numpy twins."""

import numpy as np

from soar.runtime.artifact.state import NO_GUESS, Result, Round
from soar.runtime.backends import round_reference


def _on_host(runner):
    """Returns views of a copy of the device's state, which lies in one piece."""
    first = runner.buffers["step"]._replace(nbytes=4 * runner.layout.words)
    return runner.layout.arrays(runner.device.download(first).view(np.int32))


def _random_round(runner, rng):
    layout, words = runner.layout, np.zeros(runner.layout.words, np.int32)
    state, rows = layout.arrays(words), min(runner.head_rows, layout.max_tokens)
    length = rng.integers(1, min(layout.max_draft, rows - 1) + 1)
    drafts = rng.integers(1, min(rows // (1 + length), layout.max_seqs) + 1)
    sequences = rng.integers(drafts, min(rows - drafts * length, layout.max_seqs) + 1)
    shortest = rng.integers(1, 5)
    first_result = layout.max_tokens * rng.integers(2)
    state["round"][:] = (
        sequences,
        drafts,
        length,
        rng.integers(length),
        first_result,
        shortest,
        shortest + rng.integers(9),
    )
    state["round_sequences"][:] = rng.permutation(layout.max_seqs)
    ends = [1, 2, 9, 70, layout.max_length - length - 2]
    state["computed"][:] = rng.choice(ends, layout.max_seqs)
    state["history"][:] = rng.integers(rng.choice([2, 3, 100], (layout.max_seqs, 1)), size=state["history"].shape)
    for name in "results", "guesses":
        shared = getattr(runner, f"_{name}").reshape(-1, runner._results.shape[-1])
        shared[:, Result.TOKEN] = rng.choice([0, 0, 0, 1, 1, NO_GUESS], len(shared))
        state[name] = shared.copy()
    runner.device.upload(runner.buffers["step"].address, words)
    return state


def assert_rounds_match_their_twins(runner, seeds):
    has_states = runner.layout.has_states
    twins = {
        "look_up": round_reference.look_up,
        "open_draft": lambda state: round_reference.open_draft(state, False, has_states),
        "open_verify": lambda state: round_reference.open_verify(state, has_states),
        "accept": round_reference.accept,
    }
    for seed in seeds:
        for stage, twin in twins.items():
            expected = _random_round(runner, np.random.default_rng(seed))
            runner.launcher.fitting(stage, expected["round"][Round.DRAFTS]).run()
            twin(expected)
            for name, words in (_on_host(runner) | {"results": runner._results, "guesses": runner._guesses}).items():
                assert np.array_equal(words.ravel(), expected[name].ravel()), (seed, stage, name)
