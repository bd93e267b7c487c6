"""The backend that the engine sees on rank 0. It has the followers run each step that it runs."""

import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from soar.runtime.backends import Backend
from soar.runtime.engine.messages import Wait, Work
from soar.runtime.errors import LostRankError, SoarError
from soar.runtime.ranks.commands import CHECK, CHECK_SECONDS, FORWARD, PATIENCE, SAMPLE, STOP, encode_work

if TYPE_CHECKING:
    from soar.runtime.ranks.group import Group
    from soar.runtime.ranks.loading import Share

logger = logging.getLogger("soar")

T = TypeVar("T")


class Leader:
    def __init__(self, share: "Share", group: "Group", cleanup: ExitStack) -> None:
        """`cleanup` ends the connection and the followers."""
        self.own = backend = share.backend
        self.layout, self.pages, self.masks = backend.layout, backend.pages, backend.masks
        self.span_tokens, self.head_rows = backend.span_tokens, backend.head_rows
        self._steps = _StepThread(share, group, cleanup)
        self._release = weakref.finalize(self, self._steps.stop)

    def forward(self, work: Work) -> None:
        self._steps.submit([FORWARD, encode_work(work)], partial(self.own.forward, work))

    def sample(self, work: Work) -> Wait:
        wait = self._steps.submit([SAMPLE], partial(self.own.sample, work))
        return lambda: self._steps.trusted(wait.result())

    def logits(self, rows: int) -> np.ndarray:
        self.synchronise()
        return self.own.logits(rows)

    def synchronise(self) -> None:
        self._steps.check().result()
        self._steps.trusted(self.own.synchronise)

    def when_broken(self, callback: Callable[[], None]) -> None:
        """Calls back, from any thread, if a rank is lost. From then on every wait raises the cause."""
        self._steps.failure.add_done_callback(lambda _: callback())

    def close(self) -> None:
        self._release()


def on_this_rank(backend: Backend) -> Backend:
    return backend.own if isinstance(backend, Leader) else backend


class _Job(NamedTuple):
    message: list[Any]  # for the followers
    action: Callable[[], Any]  # rank 0's own part
    result: Future[Any]


class _StepThread:
    """Ctrl-C reaches only the main thread. There it could end a step between two collectives, and strand the others."""

    def __init__(self, share: "Share", group: "Group", cleanup: ExitStack) -> None:
        self.failure: Future[Exception] = Future()
        self._share, self._group, self._cleanup, self._pid = share, group, cleanup, os.getpid()
        self._is_failing, self._waiting_since = False, math.inf
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="soar-ranks", daemon=True)
        self._thread.start()

    def submit(self, message: list[Any], action: Callable[[], Any]) -> Future[Any]:
        if os.getpid() != self._pid:
            raise SoarError("A model that is split across ranks does not survive a fork. Make the LLM in the child.")
        self._jobs.put(job := _Job(message, action, Future()))
        return job.result

    def check(self) -> Future[Any]:
        return self.submit([CHECK], self._check)

    def _check(self) -> None:
        self._group.exchange()
        if time.monotonic() - self._waiting_since > PATIENCE.total_seconds():
            raise LostRankError(f"A step has waited {PATIENCE} for the GPU of another rank.")

    def trusted(self, wait: Callable[[], T]) -> T:
        """Waits for the device, which also stops waiting, with wrong results, if a rank is lost."""
        self._waiting_since = time.monotonic()
        try:
            result = wait()
        finally:
            self._waiting_since = math.inf
        if self._is_failing:
            raise self.failure.result()
        return result

    def stop(self) -> None:
        if os.getpid() != self._pid:  # the ranks are the parent's
            return
        self.submit([STOP], self._cleanup.close)
        if threading.current_thread() is not self._thread:  # the garbage collector may call from there
            self._thread.join()

    def _run(self) -> None:
        self._cleanup.enter_context(self._group.sharing_cores())
        while True:
            try:
                job = self._jobs.get(timeout=CHECK_SECONDS)
            except Empty:
                self.check()
                continue
            self._do(job)
            if job.message == [STOP]:
                return self._share.close()

    def _do(self, job: _Job) -> None:
        if not self.failure.done():
            try:
                self._group.tell(job.message)
                return job.result.set_result(job.action())
            except Exception as error:
                logger.error("The ranks are stopping. %s", error)
                self._is_failing = True
                self._share.abort()
                self._cleanup.close()
                self.failure.set_result(error)
        return job.result.set_exception(self.failure.result())
