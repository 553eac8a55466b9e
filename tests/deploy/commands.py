"""Runs a program to its end."""

import subprocess
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def attempt(*command, **options) -> subprocess.CompletedProcess:
    """Its status and output, whatever they are."""
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False, **options)


def output(*command, **options) -> str:
    """Its stdout. It must succeed."""
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{done.args} failed:\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout
