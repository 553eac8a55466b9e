"""Tells from a file's status whether it has changed, and whether it arrived whole."""

from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    target: Path
    """Changes with a symlink swap."""
    inode: int
    modified: int
    size: int


def stamp_of(path: Path) -> Stamp | None:
    try:
        status = path.stat()
        return Stamp(path.resolve(), status.st_ino, status.st_mtime_ns, status.st_size)
    except OSError:
        return None


def arrived_whole(before: Stamp | None, now: Stamp | None) -> bool:
    """Whether a changed file was put there by a rename or a symlink swap."""
    if before is None or now is None:
        return False
    if before.target != now.target:
        return True
    # Getting its name changes the folder. A file that was written after that was made there anew, not renamed.
    folder = stamp_of(now.target.parent)
    return before.inode != now.inode and folder is not None and now.modified <= folder.modified
