"""Runs `iceveil` commands in processes that are forked with the imports done, which are most of the cost of a start.

Each is still a process of its own, with the real command, supervisor, worker, sockets and signals.
"""

import gc
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

from tests.support.aws import OFFLINE_AWS

_FIRST_ENVIRONMENT = os.environ | OFFLINE_AWS


@cache
def _fork_server():
    """It only imports, so Polars and Arrow have started none of the thread pools that a fork would lose."""
    plugins = [entry.module for entry in distribution("iceveil").entry_points]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["iceveil.cli.commands.serve", "iceveil.server.worker", *plugins, __name__])
    # Whatever the first test to need it has put in the environment must not reach the others.
    with mock.patch.dict(os.environ, _FIRST_ENVIRONMENT, clear=True):
        multiprocessing.forkserver.ensure_running()
    return context


class Forked:
    """A running command, with the methods of `subprocess.Popen` that tests use. It appends its output to two files."""

    def __init__(self, arguments, env, stdout, stderr):
        self.args = [str(argument) for argument in arguments]
        self._process = _fork_server().Process(target=_command, args=(self.args, env, stdout, stderr), daemon=True)
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def run_forked(arguments, env, timeout):
    """As `subprocess.run`, with the output captured as text."""
    with tempfile.TemporaryDirectory() as directory:
        outputs = Path(directory, "stdout"), Path(directory, "stderr")
        process = Forked(arguments, env, *outputs)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(process.args, status, *(path.read_text() for path in outputs))


def _command(arguments, env, stdout, stderr):
    # A collection would write to every shared page, and so copy it.
    gc.freeze()
    os.environ.clear()
    os.environ.update(env)
    for path, stream in ((stdout, sys.stdout), (stderr, sys.stderr)):
        with path.open("ab") as file:
            os.dup2(file.fileno(), stream.fileno())
    _fork_workers()
    from iceveil.cli.main import main

    main(arguments, prog_name="iceveil")


def _fork_workers():
    """Have the supervisor fork its workers, which it would spawn."""
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _method: fork
    # A daemon may have no children.
    multiprocessing.current_process().daemon = False
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
