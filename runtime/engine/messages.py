"""Turns a scheduled batch into the changes that the device's state needs, as (index, word) pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from soar.runtime.artifact.plan import SAMPLING_STAGES
from soar.runtime.artifact.state import MAX_BANS, Setting, Span, StateLayout, Step
from soar.runtime.engine.scheduler import Chunk
from soar.runtime.engine.sequence import Sequence

STEPS_IN_FLIGHT = 2  # the host queues one step while the one before runs

Place = tuple[Sequence, int]  # a sequence, and a position in it
Wait = Callable[[], np.ndarray]  # for the results of a step
RunWait = Callable[[Callable[[], Any]], Any]  # lets a thread say that it is idle while it waits


@dataclass(frozen=True)
class Head:
    """One run of the head and the sampler."""

    rows: int
    stages: tuple[str, ...]
    message: np.ndarray | None  # None for the first, whose changes come with the body's


@dataclass(frozen=True)
class Work:
    turn: int  # which of the STEPS_IN_FLIGHT sets of host buffers it uses
    message: np.ndarray
    tokens: int
    has_chunks: bool
    longest: int  # context
    heads: list[Head]
    draws: list[Place]  # for each row of the results, whose it is and at what position
    masked: list[Place]  # those draws that a constraint limits, in the order of their masks


class Encoder:
    def __init__(self, layout: StateLayout, span_tokens: int, head_rows: int) -> None:
        self._layout, self._span_tokens, self._head_rows = layout, span_tokens, head_rows
        self._turn = 0
        self._words: list[int] = []  # of the next message
        self._counts: list[int] = []  # of the words in each write
        self._shifts: list[int] = []  # for each write, its words' indices less their places in the message

    def encode(self, batch: list[Chunk]) -> Work:
        self._turn = (self._turn + 1) % STEPS_IN_FLIGHT
        singles: list[tuple[int, int, int, int]] = []
        chunks: list[int] = []
        logit_rows: list[int] = []
        draws: list[Place] = []
        offset = 0
        for sequence, start, stop, is_last in batch:
            if sequence.sent_pages < len(sequence.pages):
                self._update(sequence)
            if stop - start == 1:
                singles.append((sequence.row, start, 1, offset))
            else:
                for first in range(start, stop, self._span_tokens):
                    chunks += sequence.row, first, min(stop - first, self._span_tokens), offset + first - start
            if sequence.next_scored:
                scored = _take_scored(sequence, stop)
                logit_rows += [offset + position - 1 - start for position in scored]
                draws += [(sequence, position) for position in scored]
            offset += stop - start
            if is_last:
                logit_rows.append(offset - 1)
                draws.append((sequence, stop))
        singles.sort(key=itemgetter(Span.START), reverse=True)  # a long context that starts last leaves the GPU idle
        self._write("step", 0, [offset, len(singles), len(chunks) // len(Span)])
        self._write("singles", 0, list(chain.from_iterable(singles)))
        self._write("chunks", 0, chunks)
        masks = _number_masks(draws)
        self._write_head(0, logit_rows, draws, masks)
        longest = singles[0][Span.START] + 1 if singles else 0
        message, heads = self._flush(), self._heads(logit_rows, draws, masks)
        return Work(self._turn, message, offset, bool(chunks), longest, heads, draws, list(masks))

    def write_tokens(self, sequence: Sequence, position: int, tokens: list[int]) -> None:
        """Has the next step put tokens into a running sequence."""
        self._write("history", sequence.row, tokens, skip=position)

    def _heads(self, logit_rows: list[int], draws: list[Place], masks: dict[Place, int]) -> list[Head]:
        heads = []
        for first in range(0, len(draws), self._head_rows):
            own = draws[first : first + self._head_rows]
            if first:
                self._write_head(first, logit_rows, draws, masks)
            needed = set(["mask"] if masks else []).union(*{sequence.stages for sequence, _ in own})
            stages = tuple(stage for stage in SAMPLING_STAGES if stage in needed)
            heads.append(Head(len(own), stages, self._flush() if first else None))
        return heads

    def _write_head(self, first: int, logit_rows: list[int], draws: list[Place], masks: dict[Place, int]) -> None:
        own = slice(first, first + self._head_rows)
        self._write("step", 0, [len(draws[own]), self._turn * self._layout.max_tokens + first], skip=Step.LOGIT_ROWS)
        self._write("logit_rows", 0, logit_rows[own])
        self._write("draws", 0, [word for sequence, position in draws[own] for word in (sequence.row, position)])
        if masks:
            self._write("mask_rows", 0, [masks.get(draw, -1) for draw in draws[own]])

    def _update(self, sequence: Sequence) -> None:
        """Sends a sequence's new pages, and all the rest if it has just been admitted."""
        if sequence.sent_pages == 0:
            biases = sequence.params.logit_bias or {}
            bans = sorted(sequence.stop_tokens)[:MAX_BANS]
            self._write("history", sequence.row, sequence.tokens)
            self._write("settings", sequence.row, _settings(sequence, len(biases), len(bans)))
            if sequence.params.adjusts_logits:
                pairs = zip(biases, _bits(list(biases.values())).tolist(), strict=True)
                self._write("biases", sequence.row, list(chain.from_iterable(pairs)))
            if bans:  # the resident loop reads them too, as the tokens that end the sequence
                self._write("bans", sequence.row, bans)
        self._write("page_table", sequence.row, sequence.pages[sequence.sent_pages :], skip=sequence.sent_pages)
        sequence.sent_pages = len(sequence.pages)

    def _write(self, array: str, row: int, words: list[int], skip: int = 0) -> None:
        """Calls no numpy, which is slow on so few words: between two steps with drafts, the device waits for this."""
        self._shifts.append(self._layout.index(array, row) + skip - len(self._words))
        self._counts.append(len(words))
        self._words += words

    def _flush(self) -> np.ndarray:
        message = np.empty((len(self._words), 2), np.int32)
        message[:, 0] = np.array(self._shifts).repeat(self._counts) + np.arange(len(message))
        message[:, 1] = self._words
        self._words, self._counts, self._shifts = [], [], []
        return message


def _number_masks(draws: list[Place]) -> dict[Place, int]:
    """The masks of one sequence are neighbours, in the order of their positions."""
    masked = [(each, at) for each, at in draws if each.params.structured_outputs and at >= each.prompt_length]
    return {draw: row for row, draw in enumerate(sorted(masked, key=lambda draw: draw[0].row))}


def _take_scored(sequence: Sequence, stop: int) -> range:
    """The prompt positions that the tokens before `stop` predict, and that have not been asked for yet."""
    assert sequence.next_scored
    positions = range(sequence.next_scored, max(sequence.next_scored, min(stop + 1, sequence.prompt_length)))
    sequence.next_scored = positions.stop if positions.stop < sequence.prompt_length else None
    return positions


def _settings(sequence: Sequence, biases: int, bans: int) -> list[int]:
    params = sequence.params
    integers = {
        Setting.PROMPT_TOKENS: sequence.prompt_length,
        Setting.SEED_LOW: sequence.seed & 0xFFFFFFFF,
        Setting.SEED_HIGH: sequence.seed >> 32 & 0xFFFFFFFF,
        Setting.CHOICE: sequence.choice,
        Setting.TOP_K: min(max(params.top_k, 0), 2**30),
        Setting.ADJUSTED: params.adjusts_logits,
        Setting.FILTERED: params.filters,
        Setting.BIASES: biases,
        Setting.BANS: bans,
        Setting.BANNED_UNTIL: min(sequence.prompt_length + params.min_tokens, sequence.max_length),
        Setting.LOGPROBS: -1 if params.logprobs is None else params.logprobs,
        Setting.PROMPT_LOGPROBS: -1 if params.prompt_logprobs is None else params.prompt_logprobs,
    }
    floats = {
        Setting.TEMPERATURE: 0 if params.is_greedy else min(params.temperature, 1e30),
        Setting.TOP_P: params.top_p,
        Setting.MIN_P: params.min_p,
        Setting.PRESENCE: params.presence_penalty,
        Setting.FREQUENCY: params.frequency_penalty,
        Setting.REPETITION: min(max(params.repetition_penalty, 1e-30), 1e30),
    }
    words = np.empty(len(Setting), np.int64)
    words[list(integers)], words[list(floats)] = list(integers.values()), _bits(list(floats.values()))
    return words.astype(np.int32).tolist()


def _bits(floats: list[float]) -> np.ndarray:
    return np.array(floats, np.float32).view(np.int32)
