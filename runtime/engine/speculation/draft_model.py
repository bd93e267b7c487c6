"""Guesses with a smaller model, which has a backend and a KV pool of its own.

Each sequence has a shadow there, in the same row and with the same seed and sampling settings. So both models add the
same noise to their logits, and they tend to draw the same token at any temperature.
"""

from collections import deque
from dataclasses import dataclass, field, replace
from itertools import takewhile

from soar.runtime.artifact.state import FAILED, Result
from soar.runtime.backends import Backend
from soar.runtime.cache.kv_pool import KVPool
from soar.runtime.engine.messages import STEPS_IN_FLIGHT, Encoder, RunWait, Wait, Work
from soar.runtime.engine.scheduler import Chunk
from soar.runtime.engine.sequence import Sequence, common_length


@dataclass
class Shadow:
    sequence: Sequence  # its tokens are only those that the target has settled, so no guess enters the prefix cache
    guess: list[int] = field(default_factory=list)  # what the draft model drew after them
    sent_tokens: int = 0  # how many of them the device knows


class DraftModel:
    def __init__(self, backend: Backend, cost: float) -> None:
        self.backend, self.cost = backend, cost
        self.reset()

    def reset(self) -> None:
        self.pool = KVPool(self.backend.pages, caching=True)
        self._encoder = Encoder(self.backend.layout, self.backend.span_tokens, self.backend.head_rows)
        self._shadows: dict[Sequence, Shadow] = {}
        self.backend.synchronise()

    def close(self) -> None:
        self.backend.close()

    def propose(self, counts: dict[Sequence, int], run_wait: RunWait) -> dict[Sequence, list[int]]:
        for target in [target for target, shadow in self._shadows.items() if shadow.sequence.row != target.row]:
            self.pool.release(self._shadows.pop(target).sequence)
        room = self.backend.layout.max_length
        counts = {target: count for target, count in counts.items() if len(target.tokens) + count <= room}
        shadows = {target: self._follow(target, count) for target, count in counts.items()}
        self._draw(list(shadows.values()), run_wait)
        return {target: list(takewhile(FAILED.__ne__, shadow.guess)) for target, shadow in shadows.items()}

    def backlog(self, sequence: Sequence) -> int:
        shadow = self._shadows.get(sequence)
        return len(sequence.tokens) - (shadow.sequence.computed if shadow else 0)

    def _follow(self, target: Sequence, count: int) -> Shadow:
        """Brings a shadow up to its target's tokens. It keeps the KV of the guesses that came true."""
        if target not in self._shadows:
            self._shadows[target] = Shadow(_imitate(target))
        shadow = self._shadows[target]
        own, known = shadow.sequence, len(shadow.sequence.tokens)
        new = target.tokens[known:]
        own.tokens += new
        own.computed = min(own.computed, known + common_length(shadow.guess, new), len(own.tokens) - 1)
        own.in_flight, own.max_length, shadow.guess = 0, len(own.tokens) + count, []
        return shadow

    def _draw(self, shadows: list[Shadow], run_wait: RunWait) -> None:
        """Runs each shadow to its `max_length`. The device appends what it draws, so steps queue back to back."""
        guesses = {shadow.sequence: shadow.guess for shadow in shadows}
        in_flight: deque[tuple[Work, Wait]] = deque()
        while (batch := self._schedule(shadows)) or in_flight:
            if batch:
                work = self._encoder.encode(batch)
                self.backend.forward(work)
                in_flight.append((work, self.backend.sample(work)))
            if len(in_flight) == STEPS_IN_FLIGHT or not batch:
                work, wait = in_flight.popleft()
                for (own, _), token in zip(work.draws, run_wait(wait)[:, Result.TOKEN].tolist(), strict=True):
                    guesses[own].append(token)

    def _schedule(self, shadows: list[Shadow]) -> list[Chunk]:
        """Nothing is preempted: a shadow that finds no page just guesses less."""
        batch, budget = [], self.backend.layout.max_tokens
        for shadow in shadows:
            own = shadow.sequence
            length = len(own.tokens) + own.in_flight
            if budget and length < own.max_length and self._find_pages(own, length):
                self._send_tokens(shadow)
                start, stop = own.computed, min(length, own.computed + budget)
                batch.append(Chunk(own, start, stop, stop == length))
                own.computed, own.in_flight, budget = stop, own.in_flight + (stop == length), budget - (stop - start)
                self.pool.publish(own)
        return batch

    def _find_pages(self, own: Sequence, length: int) -> bool:
        return self.pool.cover(own, length) == length if own.pages else self.pool.admit(own, length - 1)

    def _send_tokens(self, shadow: Shadow) -> None:
        own = shadow.sequence
        if own.sent_pages:  # else the encoder sends them all
            self._encoder.write_tokens(own, shadow.sent_tokens, own.tokens[shadow.sent_tokens :])
        shadow.sent_tokens = len(own.tokens)


def _imitate(target: Sequence) -> Sequence:
    params = replace(target.params, logprobs=None, prompt_logprobs=None, structured_outputs=None)
    prompt = target.tokens[: target.prompt_length]
    same = target.max_length, target.stop_tokens, target.seed, target.choice
    return Sequence(prompt, params, *same, salt=target.salt, row=target.row)
