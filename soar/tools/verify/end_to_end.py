"""Runs the whole plan on forced tokens, through prefill, mixed and decode steps, and compares its logits."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.engine.scheduler import Chunk
from soar.runtime.progress import progress
from soar.tools.bench.steps import Stepper
from soar.tools.verify.findings import Findings
from soar.tools.verify.oracle import Oracle, scored_positions


def check_end_to_end(runner: ModelRunner, oracle: Oracle, findings: Findings) -> None:
    logits = _logits(runner, oracle.texts)
    errors = oracle.errors(logits)
    findings.note("SOAR", oracle.compare(logits))
    findings.note("transformers", oracle.compare(oracle.own))
    findings.record("the end-to-end", "logit error", errors.within(oracle.limit), errors.describe(oracle.limit))


def _logits(runner: ModelRunner, texts: list[list[int]]) -> Tensor:
    stepper, found = Stepper(runner), dict[tuple[int, int], np.ndarray]()
    sequences = [stepper.sequence([*text, 0]) for text in texts]  # only a prompt's tokens can be scored
    for sequence, text in zip(sequences, texts, strict=True):
        sequence.next_scored, sequence.stages = scored_positions(text)[0] + 1, frozenset()
    steps = list(_steps(len(texts[0]), len(texts[1]), min(runner.head_rows, runner.layout.max_tokens) - 1))
    with progress("Running the model", len(steps)) as advance:
        for counts in steps:
            batch = []
            for sequence, count in zip(sequences, counts, strict=True):
                batch += [Chunk(sequence, sequence.computed, sequence.computed + count, False)] if count else []
                sequence.computed += count
            if draws := stepper.run(batch).draws:
                places = [(sequence.row, position - 1) for sequence, position in draws]
                found |= zip(places, runner.logits(len(draws)), strict=True)
            advance(1)
    rows = [found[row, position] for row, text in enumerate(texts) for position in scored_positions(text)]
    return torch.from_numpy(np.stack(rows))


def _steps(first: int, second: int, most: int) -> Iterator[tuple[int, int]]:
    """How many tokens each text advances in each step."""
    yield from ((min(most, left), 0) for left in range(first - 3, 0, -most))
    yield from ((int(left <= most), min(most, left)) for left in range(second - 1, 0, -most))
    yield 1, 1
    yield 1, 0
