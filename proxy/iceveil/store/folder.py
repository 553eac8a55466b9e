"""A store in a local folder, which the workers of one machine share."""

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from iceveil.store.base import ObjectInfo, ObjectStore, disk_errors

_ATTEMPTS = 3
# No write takes this long, so its process was killed.
_ABANDONED_SECONDS = 600


class FolderStore(ObjectStore):
    """Objects are files, and a file's modification time is its last use."""

    bucket = "iceveil-governed"
    url = f"s3://{bucket}"
    remote = False

    def __init__(self, location: str) -> None:
        self._root = str(Path(location))

    def stat(self, name: str) -> ObjectInfo | None:
        with disk_errors(), suppress(FileNotFoundError):
            found = os.stat(self._path(name))
            return ObjectInfo(name, found.st_size, found.st_mtime)
        return None

    def get(self, name: str) -> bytes | None:
        with disk_errors(), suppress(FileNotFoundError), open(self._path(name), "rb", buffering=0) as file:
            return file.readall()
        return None

    def put(self, name: str, content: bytes | Path, *, replace: bool = False) -> bool:
        data = content.read_bytes() if isinstance(content, Path) else content
        with disk_errors():
            # Eviction removes a folder that it finds empty.
            for _ in range(_ATTEMPTS):
                with suppress(FileNotFoundError):
                    return self._write(self._path(name), data, replace)
                for folder in (Path(self._root, "scratch"), Path(self._root, name).parent):
                    _make_private(folder)
            raise FileNotFoundError

    def touch(self, name: str) -> bool:
        with disk_errors(), suppress(FileNotFoundError):
            os.utime(self._path(name))
            return True
        return False

    def delete(self, name: str) -> None:
        with disk_errors():
            Path(self._root, name).unlink(missing_ok=True)
        with suppress(OSError):
            for emptied in Path(name).parents[:-2]:
                Path(self._root, emptied).rmdir()

    def entries(self, folder: str, prefix: str = "") -> Iterator[ObjectInfo]:
        with disk_errors(), suppress(FileNotFoundError), os.scandir(self._path(folder)) as children:
            for child in children:
                if not child.name.startswith(prefix):
                    continue
                if child.is_dir(follow_symlinks=False):
                    yield from self.entries(f"{folder}/{child.name}")
                elif entry := self.stat(f"{folder}/{child.name}"):
                    yield entry

    def remove_leftovers(self) -> None:
        for entry in self.entries("scratch"):
            if re.match("scratch/[0-9a-f]{32}", entry.name) and time.time() - entry.modified > _ABANDONED_SECONDS:
                self.delete(entry.name)

    def _path(self, name: str) -> str:
        """As text, since making a `Path` takes longer than reading a small file."""
        return f"{self._root}/{name}"

    def _write(self, target: str, content: bytes, replace: bool) -> bool:
        draft = self._path(f"scratch/{uuid.uuid4().hex}")
        with ExitStack() as drafted:
            with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
                drafted.callback(os.unlink, draft)
                file.write(content)
            if replace:
                os.replace(draft, target)
                drafted.pop_all()
                return True
            with suppress(FileExistsError):
                os.link(draft, target)
                return True
        return False


def _make_private(folder: Path) -> None:
    """Create a folder and its missing parents for this user alone."""
    if not folder.parent.exists():
        _make_private(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
