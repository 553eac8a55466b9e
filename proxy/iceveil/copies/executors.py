"""Where a build runs: in this process, or on a Ray cluster."""

import logging
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from iceveil.api import ConfigError, Problem, Refusal, Unavailable
from iceveil.config.settings import Builds
from iceveil.copies.build import BUILDER_VERSION, BuildTask, FileStats, build_file

log = logging.getLogger(__name__)

_RETRIES = 3
# Ray waits for ever for a worker that never comes.
_TIMEOUT = 1800


class Executor(Protocol):
    """Runs builds. Both methods block."""

    def build(self, task: BuildTask, destination: Path) -> FileStats | None: ...

    def close(self) -> None: ...


class LocalExecutor:
    """Builds in the calling thread."""

    def build(self, task: BuildTask, destination: Path) -> FileStats | None:
        return build_file(task, destination)

    def close(self) -> None:
        """There is nothing to release."""


class RayExecutor:
    """Workers send each file back, so they need to reach the source but not the store."""

    def __init__(self, address: str) -> None:
        if find_spec("ray") is None:
            raise ConfigError([Problem("", "builds.executor", "needs Ray", "pip install 'iceveil[ray]'")])
        self._address = address
        self._connecting = threading.Lock()
        self._remote: Any = None

    def build(self, task: BuildTask, destination: Path) -> FileStats | None:
        import ray

        try:
            pending = self._connect().remote(task, BUILDER_VERSION)
            try:
                outcome = ray.get(pending, timeout=_TIMEOUT)
            except ray.exceptions.GetTimeoutError:
                ray.cancel(pending)
                raise
        except (ray.exceptions.RayError, ConnectionError) as error:
            log.error("A build on Ray failed: %s", type(error).__name__)
            if isinstance(error, ConnectionError):
                self.close()
            raise Unavailable("The cluster that builds governed files is unavailable") from None
        if isinstance(outcome, Exception):
            raise outcome
        stats: FileStats | None = outcome[0]
        if stats:
            destination.write_bytes(outcome[1])
        return stats

    def close(self) -> None:
        import ray

        with self._connecting:
            if self._remote:
                ray.shutdown()
                self._remote = None

    def _connect(self) -> Any:
        import ray

        with self._connecting:
            if not self._remote:
                ray.init(self._address, ignore_reinit_error=True, log_to_driver=False, configure_logging=False)
                self._remote = ray.remote(max_retries=_RETRIES)(_build_on_worker)
            return self._remote


def open_executor(settings: Builds) -> Executor:
    """The executor that `builds.executor` names."""
    return RayExecutor(settings.ray_address) if settings.executor == "ray" else LocalExecutor()


def _build_on_worker(task: BuildTask, version: str) -> tuple[FileStats | None, pa.Buffer | None] | Exception:
    # Errors are returned: Ray would log a raised one with its message, which may quote a cell.
    if version != BUILDER_VERSION:
        return Unavailable("The Ray workers' iceveil, Polars or PyArrow is not the same version as the proxy's")
    try:
        with tempfile.TemporaryDirectory(prefix="iceveil-") as folder:
            stats = build_file(task, path := Path(folder, "governed.parquet"))
            return stats, pa.memory_map(str(path)).read_buffer() if stats else None
    except Refusal as refusal:
        return refusal
    except Exception as error:
        return RuntimeError(f"A build failed on a Ray worker with {type(error).__name__}")
