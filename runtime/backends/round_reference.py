"""The kernels of a round in numpy. The CPU backend runs these, and the Triton ones are tested against them."""

import numpy as np

from soar.runtime.artifact.state import NO_GUESS, REJECTED, Result, Round, Setting, Step
from soar.runtime.backends.engine_reference import State
from soar.runtime.cache.allocation import common_length


def _sequences(state: State, count: Round) -> list[tuple[int, int]]:
    """Returns the state index of each of a round's first sequences, and the position of its newest token."""
    indices = state["round_sequences"][: state["round"][count]]
    return list(zip(indices.tolist(), state["computed"][indices].tolist(), strict=True))


def _guesses(state: State, entry: int) -> np.ndarray:
    first, drafts, length = state["round"][[Round.FIRST_RESULT, Round.DRAFTS, Round.LENGTH]]
    return state["guesses"][first + entry : first + drafts * length : drafts, Result.TOKEN]


def look_up(state: State) -> None:
    shortest, longest, length = state["round"][[Round.MIN_MATCH, Round.MAX_MATCH, Round.LENGTH]]
    for entry, (index, newest) in enumerate(_sequences(state, Round.DRAFTS)):
        history, ends, found = state["history"][index], np.arange(newest), None
        for back in range(min(longest, newest)):
            ends = ends[ends >= back]
            ends = ends[history[ends - back] == history[newest - back]]
            if len(ends) and back + 1 >= shortest:
                found = ends[-1] + 1
        draft = np.resize(history[found or newest : newest + 1], length)
        history[newest + 1 :][:length] = draft
        _guesses(state, entry)[:] = draft if found else NO_GUESS


def open_draft(state: State, is_mtp_head: bool, has_states: bool) -> None:
    first, drafts, drafted = state["round"][[Round.FIRST_RESULT, Round.DRAFTS, Round.DRAFTED]].tolist()
    count = 1 if is_mtp_head or drafted else 2
    runs, samples = [], []
    for entry, (index, newest) in enumerate(_sequences(state, Round.DRAFTS)):
        position = newest + drafted + 1  # of the guess
        runs.append((index, position - is_mtp_head - count, count, entry * count))
        samples.append((index, position))
        if has_states:
            state["first_guesses"][index] = newest + 1
    _describe(state, runs, has_states)
    _sample_rows(state, [offset + count - 1 for *_, offset in runs], samples, first + drafted * drafts)
    state["round"][Round.DRAFTED] += 1


def open_verify(state: State, has_states: bool) -> None:
    first, drafts, length = state["round"][[Round.FIRST_RESULT, Round.DRAFTS, Round.LENGTH]].tolist()
    runs = [
        (index, newest, 1 + length * (entry < drafts), entry + length * min(entry, drafts))
        for entry, (index, newest) in enumerate(_sequences(state, Round.SEQUENCES))
    ]
    samples = [(index, start + token + 1) for index, start, count, _ in runs for token in range(count)]
    _describe(state, runs, has_states)
    _sample_rows(state, list(range(len(samples))), samples, first)


def _describe(state: State, runs: list[tuple[int, int, int, int]], has_states: bool) -> None:
    """Makes some decode runs the current step."""
    spans = [(index, start + at, 1, offset + at) for index, start, count, offset in runs for at in range(count)]
    state["step"][[Step.TOKENS, Step.DECODES, Step.PREFILLS]] = len(spans), len(spans), 0
    state["decode_spans"][: len(spans)] = spans
    if has_states:
        state["decode_runs"][: len(runs)], state["decode_runs_count"][0] = runs, len(runs)


def _sample_rows(state: State, rows: list[int], samples: list[tuple[int, int]], first_result: int) -> None:
    state["step"][[Step.LOGIT_ROWS, Step.FIRST_RESULT]] = len(rows), first_result
    state["logit_rows"][: len(rows)], state["samples"][: len(rows)] = rows, samples


def accept(state: State) -> None:
    first, length = state["round"][[Round.FIRST_RESULT, Round.LENGTH]]
    for entry, (index, newest) in enumerate(_sequences(state, Round.DRAFTS)):
        guesses = _guesses(state, entry)
        accepted = common_length(guesses, state["history"][index, newest + 1 :])
        tokens = state["results"][first + entry * (1 + length) + 1 :][:length, Result.TOKEN]
        tokens[accepted:] = np.where(guesses < 0, NO_GUESS, REJECTED)[accepted:]
        state["computed"][index] += 1 + accepted


def keep_hidden(state: State, hidden: np.ndarray) -> None:
    rows, kept = state["step"][Step.LOGIT_ROWS], state["kept"]
    for row, (index, position) in zip(state["logit_rows"][:rows], state["samples"][:rows], strict=True):
        if position >= state["settings"][index, Setting.PROMPT_TOKENS]:
            kept[index, position % kept.shape[1]] = hidden[row]


def recall_hidden(state: State) -> np.ndarray:
    kept = state["kept"]
    return np.stack([kept[index, newest % kept.shape[1]] for index, newest in _sequences(state, Round.DRAFTS)])
