"""The threads that read requests. Slow kinds of work have their own, so that however much comes, quick work passes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import PriorityQueue
from typing import Any, TypeVar

LARGE_BODY_BYTES = 128 << 10
# Work takes its turn as if it had come this much later, so small bodies pass and large ones still get theirs.
SECONDS_A_BYTE = 1e-4

T = TypeVar("T")


@dataclass(order=True)
class _QueuedWork:
    turn: float
    work: Callable[[], Any] | None = field(compare=False)
    result: Future[Any] = field(compare=False, default_factory=Future)


class Lane:
    """A pool of threads that takes work by its time of arrival and its size."""

    def __init__(self, threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads, f"soar-{name}")
        self._queue: PriorityQueue[_QueuedWork] = PriorityQueue()
        self.jobs: set[Future[Any]] = set()  # that wait or run

    async def run(self, nbytes: int, work: Callable[[], T]) -> T:
        """Runs the work for a body of some size. Cancelling it drops work that has not begun."""
        job = _QueuedWork(time.monotonic() + nbytes * SECONDS_A_BYTE, work)
        self.jobs.add(job.result)
        job.result.add_done_callback(self.jobs.discard)
        self._queue.put(job)
        self._pool.submit(self._run_next)
        try:
            return await asyncio.wrap_future(job.result)
        finally:
            job.work = None  # or the queue would keep the body

    def _run_next(self) -> None:
        job = self._queue.get()
        if (work := job.work) and job.result.set_running_or_notify_cancel():
            try:
                job.result.set_result(work())
            except BaseException as error:
                job.result.set_exception(error)


class Lanes:
    """The lanes of one server: for small bodies, large ones, constraints, and whatever has proved slow."""

    def __init__(self) -> None:
        self._small, self._large = Lane(2, "small"), Lane(1, "large")
        self.constraints, self.slow = Lane(2, "constraint"), Lane(1, "slow")

    def for_body(self, nbytes: int) -> Lane:
        return self._large if nbytes > LARGE_BODY_BYTES else self._small

    @property
    def jobs(self) -> int:
        return sum(len(lane.jobs) for lane in (self._small, self._large, self.constraints, self.slow))
