"""After the last write to a cache, a step computes little more than the rows whose logits are wanted."""

from dataclasses import replace

import numpy as np

import soar
from soar import LLM
from soar.runtime.engine.scheduler import Chunk
from soar.runtime.engine.synthetic import SyntheticSteps
from tests.support.variants import LIMITS, SMALL


def run(llm, width):
    """Returns the logits of some steps, and for each how many rows of the last layer it wrote."""
    runner, steps = llm.engine.backend, SyntheticSteps(llm.engine.backend)
    first, second = (steps.sequence(np.random.default_rng(seed).integers(100, size=200).tolist()) for seed in (0, 1))
    hidden, logits, written = runner.buffers["hidden:0"], [], []
    for chunks in (
        [Chunk(first, 0, 100, False)],
        [Chunk(first, 100, 101, True), Chunk(second, 0, 70, False)],
        [Chunk(second, 70, 170, True, range(100, 104)), Chunk(first, 101, 140, False)],
    ):
        runner.device.upload(hidden.address, np.full(hidden.nbytes, 0xA5, np.uint8))
        samples = steps.run(chunks).samples
        logits += list(runner.logits(len(samples))) if samples else []
        rows = runner.device.download(hidden).reshape(-1, 4 * width)
        written.append(int((rows != 0xA5).any(1).sum()))
    return np.stack(logits), written


def test_the_last_layer_skips_rows_and_the_logits_stay(tiny, tmp_path):
    model, results = tiny("qwen3"), []
    for disabled in [], ["skip_unread_rows"]:
        target = replace(SMALL, capability=None, mixed_buckets=(150,), decode_buckets=(8,))
        artifact = soar.compile(model.folder, tmp_path / "artifact", target=target, disable_pass=disabled)
        results.append(run(LLM(artifact, backend="interpreter", **LIMITS), model.model.config.hidden_size))
    (logits, written), (expected, all_written) = results
    assert len(logits) == 6 and np.array_equal(logits, expected)
    assert (written, all_written) == ([1, 1, 100], [100, 71, 139])
