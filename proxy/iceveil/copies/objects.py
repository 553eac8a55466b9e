"""An object of a copy, ready to be served."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from iceveil.copies.scheduling import Pool
from iceveil.copies.store import Store

# The real time would tell what other reads have built and used. A name never changes its bytes, so any time will do.
_MODIFIED = 1_704_067_200.0


@dataclass(frozen=True, slots=True)
class StoredObject:
    """It was whole when it was opened."""

    store: Store = field(repr=False)
    pool: Pool = field(repr=False)
    name: str
    size: int
    etag: str
    """Without quotes."""
    modified: float = _MODIFIED

    @property
    def path(self) -> Path | None:
        """The file, if the store is a folder."""
        return self.store.local_path(self.name)

    async def read(self, start: int, end: int) -> AsyncIterator[bytes]:
        """The bytes from `start` up to but not including `end`. Unavailable if they are no longer all there."""
        chunks = self.store.read(self.name, start, end)
        while chunk := await self.pool.run(lambda: next(chunks, b"")):
            yield chunk
