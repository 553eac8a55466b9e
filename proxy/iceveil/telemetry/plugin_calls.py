"""Calls plugins with a timeout and checks their answers. Any failure refuses the request."""

import logging
import time
import types
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from iceveil.api import Refusal, Unavailable
from iceveil.deadlines import Deadlines
from iceveil.telemetry import metrics

log = logging.getLogger(__name__)

_DURATION = metrics.histogram("plugin_duration_seconds", "Time in a plugin.", ["kind", "plugin"])
_FAILURES = metrics.counter("plugin_failures_total", "Plugin calls that gave no usable answer.", ["kind", "plugin"])

P = TypeVar("P", covariant=True)
A = TypeVar("A")
R = TypeVar("R")


@dataclass
class RunningPlugin(Generic[P]):
    """A started plugin."""

    kind: str
    name: str
    plugin: P
    timeout: float

    def __post_init__(self) -> None:
        self._deadlines = Deadlines(self.timeout)
        self._observe = _DURATION.labels(self.kind, self.name).observe
        _FAILURES.labels(self.kind, self.name)

    async def call(self, method: Callable[[A], Awaitable[R]], argument: A, is_valid: Callable[[R], bool]) -> R:
        """Call one of the plugin's methods. A timeout, an exception or an invalid answer raises `Unavailable`."""
        started = time.perf_counter()
        try:
            # Most answers are ready at once, and a timer costs more than they do.
            steps = method(argument).__await__()
            try:
                waiting_on = next(steps)
            except StopIteration as ready:
                answer: R = ready.value
            else:
                with self._deadlines:
                    answer = await _resumed(steps, waiting_on)
            if is_valid(answer):
                return answer
            raise self._failed("gave a malformed answer")
        except Unavailable:
            _FAILURES.labels(self.kind, self.name).inc()
            raise
        except Refusal:
            raise
        except Exception as error:
            _FAILURES.labels(self.kind, self.name).inc()
            raise self._failed("timed out" if isinstance(error, TimeoutError) else "failed") from None
        finally:
            self._observe(time.perf_counter() - started)

    def _failed(self, how: str) -> Unavailable:
        log.error("The %s plugin %s %s", self.kind, self.name, how, exc_info=True)
        return Unavailable(f"The {self.kind} plugin {self.name} {how}, so the request is refused")


@types.coroutine
def _resumed(steps: Generator[Any, None, R], waiting_on: object) -> Generator[Any, None, R]:
    """Await a coroutine that has already run up to its first wait, passing a cancellation on to it."""
    while True:
        try:
            try:
                yield waiting_on
            except BaseException as thrown:
                waiting_on = steps.throw(thrown)
            else:
                waiting_on = next(steps)
        except StopIteration as done:
            answer: R = done.value
            return answer
