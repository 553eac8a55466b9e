"""Runs blocking work off the event loop: once for all who ask, in bounded pools, and fairly between callers."""

import asyncio
import contextvars
import os
import sys
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Generic, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from iceveil.api import Unavailable
from iceveil.config.settings import Builds
from iceveil.telemetry.metrics import gauge

QUEUE = gauge("build_queue_length", "Reads that are waiting for files to be built.", across_workers="livesum")

P = ParamSpec("P")
T = TypeVar("T")


class Pool(ThreadPoolExecutor):
    """A thread pool that can be awaited."""

    async def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `work` with the caller's context, so that its log lines carry the request's id."""
        context = contextvars.copy_context()
        return await asyncio.get_running_loop().run_in_executor(self, lambda: context.run(work, *args, **kwargs))


class Shared(Generic[T]):
    """Work that is done once however many wait for it, and goes on if they all leave."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[T]] = {}

    async def join(self, key: Hashable, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """The outcome of the work under `key`, which `start` begins if none is running."""
        task = self._running.get(key)
        if task is None:
            task = self._running[key] = asyncio.create_task(start())
            task.add_done_callback(lambda done: self._finish(key, done))
        # Unlike a shield, this does not log a failure whose waiter has left.
        await asyncio.wait([task])
        return task.result()

    async def cancel(self) -> None:
        """Stop everything that is running."""
        tasks = list(self._running.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _finish(self, key: Hashable, task: asyncio.Task[T]) -> None:
        del self._running[key]
        if not task.cancelled():
            task.exception()


class BuildQueue:
    """The pool is first come, first served, and a caller may have only as many builds in it as it has threads."""

    def __init__(self, settings: Builds) -> None:
        self._settings = settings
        self.pool = Pool(settings.concurrency, "iceveil-build", _yield_to_requests)
        self._reads: Counter[str] = Counter()
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @contextmanager
    def admit(self, caller: str) -> Iterator[None]:
        """Hold a place for one read that has files to build."""
        if self._reads[caller] >= self._settings.per_caller:
            raise Unavailable("You have too many reads waiting for governed files to be built (builds.per_caller)")
        if self._reads.total() >= self._settings.queue:
            raise Unavailable("Too many reads are waiting for governed files to be built (builds.queue)")
        self._reads[caller] += 1
        try:
            with QUEUE.track_inprogress():
                yield
        finally:
            self._reads -= Counter([caller])

    async def run(self, caller: str, build: Callable[[], T]) -> T:
        """Run one build in the caller's turn."""
        async with self._turns.setdefault(caller, asyncio.Semaphore(self._settings.concurrency)):
            return await self.pool.run(build)


def _yield_to_requests() -> None:
    """Lower this thread's priority. Only Linux keeps one for each thread."""
    if sys.platform == "linux":
        os.nice(10)
