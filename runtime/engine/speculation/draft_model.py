"""Guesses with a smaller model, which has a backend and a KV pool of its own.

Each sequence has a shadow there, with the same state index, seed and sampling settings. So both models add the
same noise to their logits, and they tend to sample the same token at any temperature.
"""

from dataclasses import dataclass, field, replace
from itertools import takewhile

from soar.runtime.artifact.state import FAILED, Result
from soar.runtime.backends.interface import Backend, empty_cache
from soar.runtime.cache.allocation import common_length
from soar.runtime.engine.scheduler import Batch, rewind, schedule_exactly
from soar.runtime.engine.sequence import Sequence
from soar.runtime.engine.stepper import RunWait, StepQueue


@dataclass
class Shadow:
    """The draft model's copy of a sequence."""

    sequence: Sequence  # its tokens are only those that the target has settled, so no guess enters the prefix cache
    guess: list[int] = field(default_factory=list)  # what the draft model sampled after them
    sent_tokens: int = 0  # how many of them the device knows


class DraftModel:
    """The proposer that runs a model. Nothing is preempted in its cache: a shadow that finds no room guesses less."""

    def __init__(self, backend: Backend, cost: float) -> None:
        self.backend, self.cost = backend, cost
        self.reset()

    def reset(self) -> None:
        self.cache = empty_cache(self.backend, prefix_caching=True)
        self._queue = StepQueue(self.backend)
        self._shadows: dict[Sequence, Shadow] = {}
        self.backend.synchronise()

    def close(self) -> None:
        self.backend.close()

    def propose(self, counts: dict[Sequence, int], run_wait: RunWait) -> dict[Sequence, list[int]]:
        for target, shadow in list(self._shadows.items()):
            if shadow.sequence.state_index != target.state_index:
                del self._shadows[target]
                self.cache.release(shadow.sequence.allocation, shadow.sequence.computed)
        room = self.backend.layout.max_length
        counts = {target: count for target, count in counts.items() if len(target.tokens) + count <= room}
        shadows = {target: self._follow(target, count) for target, count in counts.items()}
        self._sample({shadow.sequence: shadow for shadow in shadows.values()}, run_wait)
        return {target: list(takewhile(FAILED.__ne__, shadow.guess)) for target, shadow in shadows.items()}

    def backlog(self, sequence: Sequence) -> int:
        shadow = self._shadows.get(sequence)
        return len(sequence.tokens) - (shadow.sequence.computed if shadow else 0)

    def _follow(self, target: Sequence, count: int) -> Shadow:
        """Brings a shadow up to its target's tokens. It keeps the KV of the guesses that came true.

        With no new token its guess stands. So it never computes a settled token twice, which a state could not.
        """
        if target not in self._shadows:
            self._shadows[target] = Shadow(_imitate(target))
        shadow = self._shadows[target]
        own, known = shadow.sequence, len(shadow.sequence.tokens)
        new = target.tokens[known:]
        if new or not shadow.guess:
            own.tokens += new
            rewind(own, valid=known + common_length(shadow.guess, new))
            shadow.guess = []
        own.max_length = len(own.tokens) + count
        return shadow

    def _sample(self, shadows: dict[Sequence, Shadow], run_wait: RunWait) -> None:
        """Runs each shadow to its `max_length`. The device appends what it samples, so steps queue back to back."""
        while (batch := self._schedule(shadows)).chunks or self._queue.in_flight:
            for samples, results in self._queue.submit(batch, run_wait):
                for (own, _), token in zip(samples, results[:, Result.TOKEN].tolist(), strict=True):
                    shadows[own].guess.append(token)

    def _schedule(self, shadows: dict[Sequence, Shadow]) -> Batch:
        batch = schedule_exactly(shadows, self.backend.layout.max_tokens, self.cache)
        for own in batch.admitted:  # the step sends all their tokens
            shadows[own].sent_tokens = len(own.tokens)
        for own in (chunk.sequence for chunk in batch.chunks if chunk.start < len(chunk.sequence.tokens)):
            self._queue.builder.write_first_guess(own)
            if (sent := shadows[own].sent_tokens) < len(own.tokens):
                self._queue.builder.write_tokens(own, sent, own.tokens[sent:])
                shadows[own].sent_tokens = len(own.tokens)
        return batch


def _imitate(target: Sequence) -> Sequence:
    unmasked = replace(target.params, structured_outputs=None, thinking_token_budget=None)
    params = replace(unmasked, logprobs=None, prompt_logprobs=None)
    prompt = target.tokens[: target.prompt_length]
    same = target.max_length, target.stop_tokens, target.seed, target.choice
    return Sequence(prompt, params, *same, salt=target.allocation.salt, state_index=target.state_index)
