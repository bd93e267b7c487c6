"""Runs the whole plan on forced tokens, through prefill, mixed and decode steps, and compares its logits."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.engine.scheduler import Chunk
from soar.runtime.engine.synthetic import SyntheticSteps
from soar.runtime.progress import progress
from soar.tools.verify.findings import Findings
from soar.tools.verify.oracle import Oracle, scored_positions


def check_end_to_end(runner: ModelRunner, oracle: Oracle, findings: Findings) -> None:
    logits = _logits(runner, oracle.texts)
    errors = oracle.errors(logits)
    findings.note("SOAR", oracle.compare(logits))
    findings.note("transformers", oracle.compare(oracle.own))
    findings.record("the end-to-end", "logit error", errors.within(oracle.limit), errors.describe(oracle.limit))


def _logits(runner: ModelRunner, texts: list[list[int]]) -> Tensor:
    synthetic, found = SyntheticSteps(runner), dict[tuple[int, int], np.ndarray]()
    sequences = [synthetic.sequence([*text, 0]) for text in texts]  # only a prompt's tokens can be scored
    for sequence in sequences:
        sequence.stages = frozenset()
    starts = [0] * len(texts)
    steps = list(_steps(len(texts[0]), len(texts[1]), min(runner.head_rows, runner.layout.max_tokens) - 1))
    with progress("Running the model", len(steps)) as advance:
        for counts in steps:
            chunks = [
                Chunk(sequence, start, start + count, False, _scored(text, start, start + count))
                for sequence, text, start, count in zip(sequences, texts, starts, counts, strict=True)
                if count
            ]
            starts = [start + count for start, count in zip(starts, counts, strict=True)]
            if samples := synthetic.run(chunks).samples:
                places = [(sequence.state_index, position - 1) for sequence, position in samples]
                found |= zip(places, runner.logits(len(samples)), strict=True)
            advance(1)
    rows = [found[row, position] for row, text in enumerate(texts) for position in scored_positions(text)]
    return torch.from_numpy(np.stack(rows))


def _scored(text: list[int], start: int, stop: int) -> range:
    """Returns the positions that the tokens [start, stop) predict, from the first that the oracle scores."""
    return range(max(start, scored_positions(text)[0]) + 1, stop + 1)


def _steps(first: int, second: int, most: int) -> Iterator[tuple[int, int]]:
    """Yields how many tokens each text advances in each step."""
    yield from ((min(most, left), 0) for left in range(first - 3, 0, -most))
    yield from ((int(left <= most), min(most, left)) for left in range(second - 1, 0, -most))
    yield 1, 1
    yield 1, 0
