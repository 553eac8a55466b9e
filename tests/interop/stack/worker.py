"""Call the functions of a `workers` module in another interpreter, which has other packages and can be killed."""

import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from tests.interop.stack.process import environment, kill, tail
from tests.support.aws import OFFLINE_AWS

ROOT = Path(__file__).parents[3]


class EngineError(Exception):
    """What the engine would have printed to its user."""


@dataclass(frozen=True)
class Worker:
    process: subprocess.Popen
    pipe: Connection
    log: Path

    def call(self, function: str, *arguments: object, timeout: float = 300):
        """The function's result. A worker that hangs is killed."""
        self.pipe.send((function, arguments))
        if not self.pipe.poll(timeout):
            kill(self.process)
            raise TimeoutError(f"No answer to {function}{arguments} in {timeout} s\n{tail(self.log)}")
        try:
            error, result = self.pipe.recv()
        except EOFError:
            raise RuntimeError(f"The worker died\n{tail(self.log)}") from None
        if error:
            raise EngineError(error)
        return result


@contextmanager
def worker(python: Path, module: str, folder: Path, env: Mapping[str, str] | None = None) -> Iterator[Worker]:
    """Run `workers/<module>.py` under `python`, in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / f"{module}.log"
    ours, theirs = Pipe()
    with log.open("ab") as output, theirs:
        process = subprocess.Popen(
            [python, "-m", "tests.interop.stack.workers.serve", module, str(theirs.fileno())],
            cwd=folder,
            env=environment({**OFFLINE_AWS, "PYTHONPATH": str(ROOT), "TZ": "UTC", **(env or {})}),
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield Worker(process, ours, log)
    finally:
        kill(process)
        ours.close()
