"""The threads that read requests. Slow kinds of work have their own, so that however much comes, quick work passes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

LARGE_BODY_BYTES = 128 << 10

T = TypeVar("T")


class Lane:
    def __init__(self, threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads, f"soar-{name}")
        self.jobs: set[Future[Any]] = set()  # that wait or run

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Cancelling it drops work that has not begun, and what that refers to: the pool's queue would keep it."""
        job = [partial(work, *arguments)]
        future = self._pool.submit(lambda: job[0]())
        self.jobs.add(future)
        future.add_done_callback(self.jobs.discard)
        try:
            return await asyncio.wrap_future(future)
        finally:
            job.clear()


class Lanes:
    def __init__(self) -> None:
        self._small, self._large = Lane(2, "small"), Lane(1, "large")
        self.constraints, self.slow_constraints = Lane(2, "constraint"), Lane(1, "slow-constraint")

    def for_body(self, nbytes: int) -> Lane:
        return self._large if nbytes > LARGE_BODY_BYTES else self._small

    @property
    def jobs(self) -> int:
        return sum(len(lane.jobs) for lane in (self._small, self._large, self.constraints, self.slow_constraints))
