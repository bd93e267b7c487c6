"""Runs steps of a chosen shape on a backend, with no scheduler."""

import re
from typing import NamedTuple

import numpy as np

from soar.runtime.backends import Backend
from soar.runtime.cache.spec import pages_for
from soar.runtime.engine.messages import Encoder, Work
from soar.runtime.engine.scheduler import Chunk
from soar.runtime.engine.sequence import Sequence
from soar.runtime.errors import SoarError
from soar.runtime.sampling.params import SamplingParams


class StepShape(NamedTuple):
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
        rows_fit = self.sequences <= layout.max_seqs and self.sequences * self.tokens <= layout.max_tokens
        return rows_fit and self.context + self.tokens < layout.max_length and self.pages <= backend.pages


class Stepper:
    """Each sequence that it makes has its whole text from the start, and pages from all over the pool."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self._rows = backend, 0
        self._encoder = Encoder(backend.layout, backend.span_tokens, backend.head_rows)
        self._pages = np.random.default_rng(0).permutation(backend.pages).tolist()

    def sequence(self, tokens: list[int]) -> Sequence:
        assert self._rows < self.backend.layout.max_seqs and len(tokens) <= self.backend.layout.max_length
        sequence = Sequence(tokens, SamplingParams(temperature=0), len(tokens) + 1)
        sequence.row, sequence.pages = self._rows, [self._pages.pop() for _ in range(pages_for(len(tokens)))]
        self._rows += 1
        return sequence

    def run(self, batch: list[Chunk]) -> Work:
        work = self._encoder.encode(batch)
        self.backend.forward(work)
        self.backend.sample(work)()
        return work


def run_step(backend: Backend, shape: StepShape, vocab_size: int) -> Work:
    """Leaves the device's state as for this step, so that its programs can be replayed."""
    stepper, rng, batch = Stepper(backend), np.random.default_rng(0), []
    for start in shape.contexts:
        stop = start + shape.tokens
        batch.append(Chunk(stepper.sequence(rng.integers(vocab_size, size=stop + 1).tolist()), start, stop, True))
    return stepper.run(batch)
