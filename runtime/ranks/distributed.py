"""The backend that the engine sees on rank 0. It has the workers run each step that it runs."""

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

from soar.runtime.backends.interface import Backend, StepInput, Wait
from soar.runtime.backends.launcher import Launcher
from soar.runtime.errors import LostRankError, SoarError
from soar.runtime.ranks.commands import CHECK, CHECK_SECONDS, FORWARD, PATIENCE, SAMPLE, STOP, encode_step

if TYPE_CHECKING:
    from soar.runtime.ranks.group import RankGroup
    from soar.runtime.ranks.loading import Shard

logger = logging.getLogger("soar")

T = TypeVar("T")


class DistributedBackend(Backend):
    """Runs each step on every rank. Its sizes, masks and launcher are those of rank 0's shard."""

    def __init__(self, shard: "Shard", group: "RankGroup", cleanup: ExitStack) -> None:
        """`cleanup` ends the connection and the workers."""
        self._local = backend = shard.backend
        self.layout, self.pages, self.masks = backend.layout, backend.pages, backend.masks
        self.state_slots, self.span_tokens, self.head_rows = backend.state_slots, backend.span_tokens, backend.head_rows
        self.launcher: Launcher | None = backend.launcher
        self._steps = _StepThread(shard, group, cleanup)
        self._release = weakref.finalize(self, self._steps.stop)

    def forward(self, step: StepInput) -> None:
        self._forwarded = self._steps.submit([FORWARD, encode_step(step)], partial(self._local.forward, step))

    def guesses(self, step: StepInput) -> np.ndarray:
        self._forwarded.result()
        return self._steps.trusted(partial(self._local.guesses, step))

    def sample(self, step: StepInput) -> Wait:
        wait = self._steps.submit([SAMPLE], partial(self._local.sample, step))
        return lambda: self._steps.trusted(wait.result())

    def logits(self, rows: int) -> np.ndarray:
        self.synchronise()
        return self._local.logits(rows)

    def synchronise(self) -> None:
        self._steps.check().result()
        self._steps.trusted(self._local.synchronise)

    def when_broken(self, callback: Callable[[], None]) -> None:
        self._steps.failure.add_done_callback(lambda _: callback())

    def close(self) -> None:
        self._release()


class _Task(NamedTuple):
    """One command, as every rank runs it."""

    message: list[Any]  # for the workers
    action: Callable[[], Any]  # rank 0's own part
    result: Future[Any]


class _StepThread:
    """Runs tasks off the main thread, where Ctrl-C could end a step between collectives and strand the workers."""

    def __init__(self, shard: "Shard", group: "RankGroup", cleanup: ExitStack) -> None:
        self.failure: Future[Exception] = Future()
        self._shard, self._group, self._cleanup, self._pid = shard, group, cleanup, os.getpid()
        self._is_failing = False
        self._waiting_since = math.inf
        self._tasks: SimpleQueue[_Task] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="soar-ranks", daemon=True)
        self._thread.start()

    def submit(self, message: list[Any], action: Callable[[], Any]) -> Future[Any]:
        if os.getpid() != self._pid:
            raise SoarError("A model that is split across ranks does not survive a fork. Make the LLM in the child.")
        self._tasks.put(task := _Task(message, action, Future()))
        return task.result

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
                task = self._tasks.get(timeout=CHECK_SECONDS)
            except Empty:
                self.check()
                continue
            self._do(task)
            if task.message == [STOP]:
                return self._shard.close()

    def _do(self, task: _Task) -> None:
        if not self.failure.done():
            try:
                self._group.tell(task.message)
                return task.result.set_result(task.action())
            except Exception as error:
                logger.error("The ranks are stopping. %s", error)
                self._is_failing = True
                self._shard.abort()
                self._cleanup.close()
                self.failure.set_result(error)
        return task.result.set_exception(self.failure.result())
