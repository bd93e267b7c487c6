"""Runs steps of a chosen shape on a backend, with no scheduler, for timing, tuning and checking kernels."""

import re
from typing import NamedTuple

import numpy as np

from soar.runtime.backends.interface import Backend, StepInput, empty_cache
from soar.runtime.cache.spec import pages_for
from soar.runtime.engine.scheduler import Batch, Chunk
from soar.runtime.engine.sequence import Sequence
from soar.runtime.engine.step_builder import BuiltStep, StepBuilder
from soar.runtime.errors import SoarError
from soar.runtime.sampling.params import SamplingParams


class StepShape(NamedTuple):
    """The size of a step, written as SEQUENCESxTOKENS+CONTEXT."""

    sequences: int
    tokens: int  # of each
    context: int  # the tokens that each already has in the pool
    ragged: bool = False  # then only the first has so many, and the others down to a quarter of that

    def __str__(self) -> str:
        return f"{self.sequences}x{self.tokens}+{self.context}"

    @classmethod
    def parse(cls, text: str) -> "StepShape":
        found = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)\+(\d+)", text)
        if not found:
            raise SoarError(f"A step is SEQUENCESxTOKENS+CONTEXT, such as 32x1+200 or 1x512+0, not {text!r}.")
        sequences, tokens, context = map(int, found.groups())
        return cls(sequences, tokens, context)

    @property
    def contexts(self) -> list[int]:
        least = self.context // 4 if self.ragged else self.context
        return np.linspace(self.context, least, self.sequences, dtype=int).tolist()

    @property
    def pages(self) -> int:
        return sum(pages_for(context + self.tokens + 1) for context in self.contexts)

    def fits(self, backend: Backend) -> bool:
        layout = backend.layout
        most = min(layout.max_seqs, backend.state_slots) if layout.has_states else layout.max_seqs
        rows_fit = self.sequences <= most and self.sequences * self.tokens <= layout.max_tokens
        return rows_fit and self.context + self.tokens < layout.max_length and self.pages <= backend.pages


class SyntheticSteps:
    """Runs the chunks that its caller chooses. A sequence has its whole text at once, and pages all over the pool.

    With states, it has one slot, and its results are right only if its chunks come in order.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._builder = backend, StepBuilder(backend)
        self._indices = iter(range(backend.layout.max_seqs))
        self._admitted: list[Sequence] = []  # since the last step
        self.cache = empty_cache(backend, prefix_caching=False)
        self.cache.take_back(np.random.default_rng(0).permutation(self.cache.lend(backend.pages)).tolist())

    def sequence(self, tokens: list[int]) -> Sequence:
        sequence = Sequence(tokens, SamplingParams(temperature=0), len(tokens) + 1, state_index=next(self._indices))
        hit = self.cache.admit(sequence.allocation, 0)
        assert hit is not None and len(tokens) <= self._backend.layout.max_length
        room = self.cache.reserve(sequence.allocation, len(tokens))  # no window slides
        assert room == len(tokens)
        self._admitted.append(sequence)
        return sequence

    def run(self, chunks: list[Chunk]) -> BuiltStep:
        step = self._builder.build(Batch(chunks, self._admitted))
        self._admitted = []
        self._backend.forward(step.input)
        self._backend.sample(step.input)()
        return step


def run_step(backend: Backend, shape: StepShape, vocab_size: int) -> StepInput:
    """Runs one step, and leaves the device's state as it was for that step, so that its programs can be replayed."""
    steps = SyntheticSteps(backend)
    rng = np.random.default_rng(0)
    chunks = []
    for start in shape.contexts:
        stop = start + shape.tokens
        chunks.append(Chunk(steps.sequence(rng.integers(vocab_size, size=stop + 1).tolist()), start, stop, True))
    return steps.run(chunks).input
