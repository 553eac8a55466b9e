"""Reads a table's own files exactly: manifests, deletes and data."""

from iceveil.source.files import DeleteFile, ManifestOrigin, Source, SourceFile, Storage

__all__ = ["DeleteFile", "ManifestOrigin", "Source", "SourceFile", "Storage"]
