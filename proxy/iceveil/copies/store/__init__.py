"""Where governed objects are kept: a folder, or a bucket that replicas share."""

from iceveil.config.settings import Settings
from iceveil.copies.store.base import Entry, Store
from iceveil.copies.store.bucket import BucketStore
from iceveil.copies.store.folder import FolderStore
from iceveil.copies.store.space import Space

__all__ = ["BucketStore", "Entry", "FolderStore", "Space", "Store", "open_store"]


def open_store(settings: Settings) -> Store:
    """The store at `store.location`. Nothing is read or written yet."""
    if settings.store.location.startswith("s3://"):
        return BucketStore(settings.store.location, settings.upstream.storage | settings.store.storage)
    return FolderStore(settings.store.location)
