"""The step loop: schedules a step, queues it, and then reads the results of the step before."""

import logging
import operator
import random
import threading
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from soar.runtime.artifact.state import FAILED, Result
from soar.runtime.backends import Backend
from soar.runtime.cache.kv_pool import KVPool
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.engine.messages import Encoder, Place, RunWait, Wait, Work
from soar.runtime.engine.scheduler import Scheduler
from soar.runtime.engine.sequence import Sequence
from soar.runtime.engine.speculation.speculator import Speculator
from soar.runtime.errors import SoarError, TooManyTokensError
from soar.runtime.options import EngineOptions
from soar.runtime.outputs import Logprob
from soar.runtime.sampling.params import SamplingParams
from soar.runtime.text.detokenizer import Detokenizer
from soar.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from soar.runtime.sampling.grammar import Grammars

logger = logging.getLogger("soar")


class Engine:
    def __init__(
        self,
        backend: Backend,
        options: EngineOptions,
        vocab_size: int,
        eos_token_ids: Iterable[int] = (),
        tokenizer: Tokenizer | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self.backend, self.options, self.vocab_size, self.tokenizer = backend, options, vocab_size, tokenizer
        self.speculator = speculator
        self.max_length = _context_that_fits(backend, options)
        self.eos_token_ids = frozenset(eos_token_ids)
        self._seeds = random.Random(options.seed)
        self._grammars: Grammars | None = None
        self._starting_grammars = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Forgets every sequence and the prefix cache, whatever state an interruption left them in."""
        self._in_flight: Work | None = None  # the newest step, whose results have not been read
        self._wait: Wait | None = None  # for those results
        layout, pool = self.backend.layout, KVPool(self.backend.pages, self.options.enable_prefix_caching)
        self.scheduler = Scheduler(pool, layout.max_seqs, layout.max_tokens)
        self._encoder = Encoder(layout, self.backend.span_tokens, self.backend.head_rows)
        if self.speculator:
            self.speculator.reset()
        self.backend.synchronise()  # last, since a second Ctrl-C may come while it waits

    def close(self) -> None:
        self.backend.close()
        if self._grammars:
            self._grammars.close()
        if self.speculator:
            self.speculator.proposer.close()

    def make_sequences(self, prompt: list[int], params: SamplingParams, salt: str | None = None) -> list[Sequence]:
        """Checks a request, and makes one sequence for each of its choices. Nothing runs until they are added."""
        params = replace(params)  # a copy, checked again: the caller may have changed a field, or may yet
        self._check(prompt, params)
        length = min(len(prompt) + (params.max_tokens or self.max_length), self.max_length)
        stop_tokens = frozenset(chain(params.stop_token_ids or (), () if params.ignore_eos else self.eos_token_ids))
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        sequences = [
            Sequence(list(prompt), params, length, stop_tokens, seed, choice, self._detokenizer(prompt, params), salt)
            for choice in range(params.n)
        ]
        if params.structured_outputs:
            matchers = self.grammars().matchers(params.structured_outputs, params.n)
            for sequence, matcher in zip(sequences, matchers, strict=True):
                sequence.matcher = matcher
        return sequences

    def grammars(self) -> "Grammars":
        """Made on first use, since indexing a large vocabulary takes about a second."""
        from soar.runtime.sampling.grammar import Grammars

        if self.tokenizer is None:
            raise SoarError("structured_outputs needs a tokenizer, and none is loaded.")
        if self.backend.masks is None:
            raise SoarError("This artifact has no kernel for structured_outputs. Rebuild it: soar compile DIR -o DIR")
        with self._starting_grammars:
            self._grammars = self._grammars or Grammars(self.tokenizer, self.vocab_size, self.eos_token_ids)
        return self._grammars

    def _check(self, prompt: list[int], params: SamplingParams) -> None:
        if not prompt:
            raise SoarError("The prompt is empty. It needs at least one token.")
        if len(prompt) >= self.max_length:
            raise TooManyTokensError(len(prompt), self.max_length)
        named = {"the prompt": prompt, "stop_token_ids": params.stop_token_ids, "logit_bias": params.logit_bias}
        for name, ids in named.items():
            if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
                outside = min(ids) if min(ids) < 0 else max(ids)
                raise SoarError(f"Token id {outside} in {name} is outside the vocabulary of {self.vocab_size}.")
        if max(params.logprobs or 0, params.prompt_logprobs or 0) > self.vocab_size:
            raise SoarError(f"logprobs cannot exceed the vocabulary of {self.vocab_size}.")
        if params.stop and self.tokenizer is None:
            raise SoarError("Stop strings need a tokenizer, and none is loaded. Use stop_token_ids.")

    def _detokenizer(self, prompt: list[int], params: SamplingParams) -> Detokenizer | None:
        if self.tokenizer is None or not params.detokenize:
            return None
        return Detokenizer(
            self.tokenizer,
            prompt,
            stop=params.stop or (),
            skip_special_tokens=params.skip_special_tokens,
            include_stop_str_in_output=params.include_stop_str_in_output,
            keep_first_space=params.structured_outputs is not None,  # the constraint has counted it
        )

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def abort(self, sequence: Sequence) -> None:
        if sequence.finish_reason is None:
            self._finish(sequence, "abort")

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._in_flight)

    def step(self, run_wait: RunWait = operator.call) -> list[Sequence]:
        """Returns the sequences that gained tokens or failed. It waits for the device through `run_wait`."""
        advanced = self._settle_drafts(run_wait)
        earlier, wait = self._in_flight, self._wait
        work = self._in_flight = self._start_step(run_wait)
        if work and not work.masked:
            self._wait = self.backend.sample(work)
        if earlier and wait:
            advanced = self._read(earlier.draws, run_wait(wait))
        if work and work.masked:  # a mask needs the token before it, so it is made while the body runs
            assert self._grammars and self.backend.masks is not None
            self._grammars.fill_masks(
                self.backend.masks, work.masked, self.speculator.drafts if self.speculator else {}
            )
            self._wait = self.backend.sample(work)
        return advanced

    def _settle_drafts(self, run_wait: RunWait) -> list[Sequence]:
        """No step can be queued behind one with drafts, since their fate decides where each sequence goes on."""
        if not (self.speculator and self.speculator.drafts):
            return []
        work, self._in_flight = self._in_flight, None
        assert work and self._wait
        work, results = self.speculator.settle(work, run_wait(self._wait))
        return list(dict.fromkeys(self._read(work.draws, results)))

    def _start_step(self, run_wait: RunWait) -> Work | None:
        if not (batch := self.scheduler.schedule()):
            return None
        if self.speculator:
            batch += self.speculator.draft(batch, self.scheduler.pool, self._encoder, run_wait)
        work = self._encoder.encode(batch)
        self.backend.forward(work)
        return work

    def _read(self, draws: list[Place], results: np.ndarray) -> list[Sequence]:
        advanced, tokens = [], results[:, Result.TOKEN].tolist()
        for index, (sequence, position) in enumerate(draws):
            if sequence.finish_reason:  # it ended while this step was in flight
                continue
            params, token = sequence.params, tokens[index]
            if sequence.void_draws:
                sequence.void_draws -= 1
            elif token == FAILED and sequence.has_borrowed:
                self._restart(sequence, draws[index + 1 :])
            elif token == FAILED:
                advanced.append(
                    self._fail(sequence, RuntimeError(f"The logits at position {position} are not finite."))
                )
            elif position < sequence.prompt_length:
                sequence.prompt_logprobs.append(self._logprobs(sequence, results[index], params.prompt_logprobs))
            elif sequence.matcher and (failure := sequence.matcher.take(token)):
                advanced.append(self._fail(sequence, failure))
            else:
                if params.logprobs is not None:
                    sequence.logprobs.append(self._logprobs(sequence, results[index], params.logprobs))
                if reason := sequence.append(token):
                    self._finish(sequence, reason)
                advanced.append(sequence)
        return advanced

    def _restart(self, sequence: Sequence, unread: list[Place]) -> None:
        """The fault may be another request's: as 0 * NaN is NaN, a bad token spoils the KV of its whole span."""
        draws = chain(unread, self._in_flight.draws if self._in_flight else ())
        sequence.void_draws = sum(owner is sequence for owner, _ in draws)
        self.scheduler.restart(sequence)

    def _fail(self, sequence: Sequence, failure: Exception) -> Sequence:
        sequence.failure = failure
        logger.error("A request failed. %s", failure)
        self._finish(sequence, "error")
        return sequence

    def _finish(self, sequence: Sequence, reason: str) -> None:
        self.scheduler.finish(sequence, reason)
        if sequence.detokenizer:
            sequence.detokenizer.finish()

    def _logprobs(self, sequence: Sequence, result: np.ndarray, top: int | None) -> dict[int, Logprob]:
        """The position's own token first, then the likeliest."""
        words, floats = result.tolist(), result.view(np.float32)
        entries = {words[Result.TOKEN]: Logprob(float(floats[Result.LOGPROB]), words[Result.RANK])}
        for rank in range(top or 0):
            entries[words[Result.TOP_TOKENS + rank]] = Logprob(float(floats[Result.TOP_LOGPROBS + rank]), rank + 1)
        if self.tokenizer and sequence.detokenizer:
            for token, entry in entries.items():
                entry.decoded_token = self.tokenizer.token_bytes(token).decode(errors="replace")
        return entries


def _context_that_fits(backend: Backend, options: EngineOptions) -> int:
    """The one bound on a sequence's length. Any sequence within it runs, at worst alone."""
    wanted, pool = backend.layout.max_length, backend.pages * PAGE_TOKENS
    if wanted > pool and options.max_model_len is not None:
        raise SoarError(
            f"max_model_len is {wanted}, but the KV pool holds {pool} tokens. "
            "Lower max_model_len, or raise gpu_memory_utilization or kv_cache_tokens."
        )
    if wanted > pool:
        logger.warning(
            "The KV pool holds %d tokens, so the context is %d instead of the model's %d.", pool, pool, wanted
        )
    return min(wanted, pool)
