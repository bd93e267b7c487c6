"""Turns a scheduled batch into the changes that the device's state needs, as (index, word) pairs."""

from bisect import bisect_left
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from soar.runtime.artifact.plan import SAMPLING_STAGES
from soar.runtime.artifact.state import MAX_BANS, Setting, Span, Step
from soar.runtime.backends.interface import STEPS_IN_FLIGHT, Backend, HeadInput, StepInput
from soar.runtime.engine.runs import in_runs, run_arrays
from soar.runtime.engine.scheduler import Batch
from soar.runtime.engine.sequence import PendingSample, Sequence

SpanWords = tuple[int, int, int, int]  # the fields of a Span


class BuiltStep(NamedTuple):
    """A backend's input, and what the host needs to read its results."""

    input: StepInput
    samples: list[PendingSample]  # one for each row of the results
    masked: list[PendingSample]  # those that a constraint or a budget limits, in the order of their masks


class StepBuilder:
    """Builds the steps of one backend, which must run them all, in order."""

    def __init__(self, backend: Backend) -> None:
        self._layout, self._span_tokens, self._head_rows = backend.layout, backend.span_tokens, backend.head_rows
        self._buffer_set = 0
        self._words: list[int] = []  # of the next message
        self._counts: list[int] = []  # of the words in each write
        self._shifts: list[int] = []  # for each write, its words' indices less their places in the message

    def build(self, batch: Batch) -> BuiltStep:
        self._buffer_set = (self._buffer_set + 1) % STEPS_IN_FLIGHT
        for sequence in batch.admitted:
            self._write_sequence(sequence)
        chunks = batch.chunks
        if self._layout.has_states:
            chunks = in_runs(chunks)
            for array, words in run_arrays(chunks).items():
                self._write(array, 0, words)
        decodes: list[SpanWords] = []
        prefills: list[SpanWords] = []
        logit_rows: list[int] = []
        samples: list[PendingSample] = []
        offset = 0
        for chunk in chunks:
            sequence, start, stop = chunk.sequence, chunk.start, chunk.stop
            if sequence.allocation.unsent:
                self._write_tables(sequence)
            if stop - start == 1:
                decodes.append((sequence.state_index, start, 1, offset))
            else:
                for first in range(start, stop, self._span_tokens):
                    count = min(stop - first, self._span_tokens)
                    prefills.append((sequence.state_index, first, count, offset + first - start))
            if chunk.scored:
                logit_rows += [offset + position - 1 - start for position in chunk.scored]
                samples += [(sequence, position) for position in chunk.scored]
            offset += stop - start
            if chunk.samples:
                logit_rows.append(offset - 1)
                samples.append((sequence, stop))
        decodes.sort(key=itemgetter(Span.START), reverse=True)  # a long context that starts last leaves the GPU idle
        self._write("step", 0, [offset, len(decodes), len(prefills)])
        self._write("decode_spans", 0, list(chain.from_iterable(decodes)))
        self._write("prefill_spans", 0, list(chain.from_iterable(prefills)))
        self._write_rows_with_logits(logit_rows, prefills)
        masks = _number_masks(samples)
        self._write_head(0, logit_rows, samples, masks)
        longest = decodes[0][Span.START] + 1 if decodes else 0
        message = self._flush()
        heads = self._heads(logit_rows, samples, masks)
        step = StepInput(self._buffer_set, message, offset, bool(prefills), longest, heads, len(samples))
        return BuiltStep(step, samples, list(masks))

    def write_tokens(self, sequence: Sequence, position: int, tokens: list[int]) -> None:
        """Has the next step put tokens into a running sequence."""
        self._write("history", sequence.state_index, tokens, skip=position)

    def write_first_guess(self, sequence: Sequence) -> None:
        """Tells the next step that all beyond a sequence's tokens are guesses, which no checkpoint may take in."""
        if self._layout.has_states:
            self._write("first_guesses", sequence.state_index, [len(sequence.tokens)])

    def _write_rows_with_logits(self, logit_rows: list[int], prefills: list[SpanWords]) -> None:
        """Tells the last layer what it must compute. The `logit_rows` are those of all heads, in rising order."""
        spans = [span for span in prefills if _holds_any(span, logit_rows)]
        self._write("logit_rows_end", 0, [logit_rows[-1] + 1 if logit_rows else 1])
        self._write("logit_spans", 0, list(chain.from_iterable(spans)))
        self._write("logit_spans_count", 0, [len(spans)])

    def _heads(
        self, logit_rows: list[int], samples: list[PendingSample], masks: dict[PendingSample, int]
    ) -> list[HeadInput]:
        heads = []
        for first in range(0, len(samples), self._head_rows):
            own = samples[first : first + self._head_rows]
            if first:
                self._write_head(first, logit_rows, samples, masks)
            needed = set(["mask"] if masks else []).union(*{sequence.stages for sequence, _ in own})
            stages = tuple(stage for stage in SAMPLING_STAGES if stage in needed)
            heads.append(HeadInput(len(own), stages, self._flush() if first else None))
        return heads

    def _write_head(
        self, first: int, logit_rows: list[int], samples: list[PendingSample], masks: dict[PendingSample, int]
    ) -> None:
        own = samples[first : first + self._head_rows]
        self._write("step", 0, [len(own), self._buffer_set * self._layout.max_tokens + first], skip=Step.LOGIT_ROWS)
        self._write("logit_rows", 0, logit_rows[first : first + self._head_rows])
        self._write("samples", 0, [word for sequence, position in own for word in (sequence.state_index, position)])
        if masks:
            self._write("mask_rows", 0, [masks.get(sample, -1) for sample in own])

    def _write_sequence(self, sequence: Sequence) -> None:
        """Sends the tokens and the settings of a sequence that has just been admitted."""
        index, biases = sequence.state_index, sequence.params.logit_bias or {}
        bans = sorted(sequence.stop_tokens)[:MAX_BANS]
        self._write("history", index, sequence.tokens)
        self._write("settings", index, _settings(sequence, len(biases), len(bans)))
        if sequence.params.adjusts_logits:
            pairs = zip(biases, _bits(list(biases.values())).tolist(), strict=True)
            self._write("biases", index, list(chain.from_iterable(pairs)))
        if bans:  # the resident loop reads them too, as the tokens that end the sequence
            self._write("bans", index, bans)

    def _write_tables(self, sequence: Sequence) -> None:
        for array, first, words in sequence.allocation.unsent:
            self._write(array, sequence.state_index, words, skip=first)
        sequence.allocation.unsent.clear()

    def _write(self, array: str, row: int, words: list[int], skip: int = 0) -> None:
        """Adds words to the message. numpy is slow on so few, and between steps with drafts the device waits."""
        self._shifts.append(self._layout.index(array, row) + skip - len(self._words))
        self._counts.append(len(words))
        self._words += words

    def _flush(self) -> np.ndarray:
        message = np.empty((len(self._words), 2), np.int32)
        message[:, 0] = np.array(self._shifts).repeat(self._counts) + np.arange(len(message))
        message[:, 1] = np.fromiter(self._words, np.int32, len(message))  # quicker than assigning the list
        self._words, self._counts, self._shifts = [], [], []
        return message


def _holds_any(span: SpanWords, rows: list[int]) -> bool:
    *_, count, offset = span
    return bisect_left(rows, offset) < bisect_left(rows, offset + count)


def _number_masks(samples: list[PendingSample]) -> dict[PendingSample, int]:
    """Returns the mask row of each constrained sample. Those of a sequence are neighbours, ordered by position."""
    limited = [(each, at) for each, at in samples if each.params.structured_outputs or each.budget]
    masked = [(each, at) for each, at in limited if each.is_masked_at(at)]
    if not masked:
        return {}
    masked.sort(key=lambda sample: sample[0].state_index)
    return {sample: row for row, sample in enumerate(masked)}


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
    words[list(integers)] = list(integers.values())
    words[list(floats)] = _bits(list(floats.values()))
    return words.astype(np.int32).tolist()


def _bits(floats: list[float]) -> np.ndarray:
    return np.array(floats, np.float32).view(np.int32)
