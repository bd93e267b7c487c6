"""Runs the whole plan on forced tokens, through prefill, mixed and decode steps, and compares its logits."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from soar.runtime.artifact.reader import Artifact
from soar.runtime.backends import engine_reference
from soar.runtime.backends.interface import StepInput
from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.cache.state_spec import state_buffer
from soar.runtime.engine.scheduler import Chunk
from soar.runtime.engine.synthetic import SyntheticSteps
from soar.runtime.progress import progress
from soar.tools.verify.findings import Findings
from soar.tools.verify.graph_run import run_graph
from soar.tools.verify.oracle import Oracle, scored_positions
from soar.tools.verify.rig import upload_state, want_every_row
from soar.tools.verify.routes import Routes, compare_routes

SavedSlots = dict[int, np.ndarray]  # the bytes of each state's buffer, by its address


def check_end_to_end(runner: ModelRunner, artifact: Artifact, oracle: Oracle, findings: Findings) -> None:
    logits, routes = _run(runner, oracle.texts)
    findings.note("SOAR", oracle.compare(logits))
    findings.note("transformers", oracle.compare(oracle.own))
    if any(routes):
        # The graph, which agrees with the standard, shows what the other picks do to the logits. That is taken out.
        graph, tensors = artifact.graph(), {name: each.to_torch() for name, each in artifact.tensors().items()}
        ours, theirs = (run_graph(graph, tensors, oracle.texts, each) for each in (routes, oracle.routes))
        findings.record("the end-to-end", "choice of experts", *compare_routes(routes, ours.routes, oracle.limit.mean))
        logits = logits - (ours.logits - theirs.logits)
    errors = oracle.errors(logits)
    findings.record("the end-to-end", "logit error", errors.within(oracle.limit), errors.describe(oracle.limit))


def _run(runner: ModelRunner, texts: list[list[int]]) -> tuple[Tensor, Routes]:
    """Returns the scored rows of logits, and the experts that the kernels picked."""
    synthetic, found = SyntheticSteps(runner), dict[tuple[int, int], np.ndarray]()
    picked: dict[tuple[int, int], list[np.ndarray]] = {}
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
            earlier = _saved_slots(runner)
            step = synthetic.run(chunks)
            if samples := step.samples:
                places = [(sequence.state_index, position - 1) for sequence, position in samples]
                found |= zip(places, runner.logits(len(samples)), strict=True)
            picked |= _picks(runner, step.input, earlier)
            advance(1)
    rows = [found[row, position] for row, text in enumerate(texts) for position in scored_positions(text)]
    by_token = ([picked[row, position] for position in range(len(text))] for row, text in enumerate(texts))
    routes = [[torch.from_numpy(np.stack(layer)) for layer in zip(*each, strict=True)] for each in by_token]
    return torch.from_numpy(np.stack(rows)), routes


def _saved_slots(runner: ModelRunner) -> SavedSlots:
    """Returns a copy of the state slots, if the model has experts, for which a step is replayed."""
    has_routes = any(program.routes for program in runner.plan.programs)
    buffers = [runner.buffers[state_buffer(number)] for number in range(len(runner.model.states)) if has_routes]
    return {buffer.address: runner.device.download(buffer) for buffer in buffers}


def _restore_slots(runner: ModelRunner, saved: SavedSlots) -> None:
    for address, data in saved.items():
        runner.device.upload(address, data)
    runner.synchronise()


def _picks(runner: ModelRunner, step: StepInput, earlier: SavedSlots) -> dict[tuple[int, int], list[np.ndarray]]:
    """Replays the last step, and returns each layer's ids for each of its tokens, by its sequence and position.

    A prefill run replaces the state that it starts from, so the replay gets the slots as they were `earlier`.
    """
    state = {
        name: runner.device.download(runner.buffers[name]).view(np.int32).reshape(runner.layout.shapes[name])
        for name in ("step", "decode_spans", "prefill_spans")
    }
    want_every_row(state)
    upload_state(runner, state)
    later = _saved_slots(runner)
    _restore_slots(runner, earlier)
    layers = [ids for _, ids in runner.launcher.replay_routes(runner.body(step).program, step.tokens)]
    _restore_slots(runner, later)
    return {
        (sequence, start + row): [ids[offset + row] for ids in layers]
        for sequence, start, count, offset in engine_reference.spans(state)
        for row in range(count)
    }


def _scored(text: list[int], start: int, stop: int) -> range:
    """Returns the positions that the tokens [start, stop) predict, from the first that the oracle scores."""
    return range(max(start, scored_positions(text)[0]) + 1, stop + 1)


def _steps(first: int, second: int, most: int) -> Iterator[tuple[int, int]]:
    """Yields how many tokens each text advances in each step."""
    yield from ((min(most, left), 0) for left in range(first - 3, 0, -most))
    yield from ((int(left <= most), min(most, left)) for left in range(second - 1, 0, -most))
    yield 1, 1
    yield 1, 0
