"""Governed copies: their metadata, plans and manifests, and the building and keeping of their files."""

from iceveil.copies.copy import Copy
from iceveil.copies.objects import StoredObject
from iceveil.copies.query import selected_fields, source_filter
from iceveil.copies.scan import Scan, parse_scan
from iceveil.copies.service import Copies

__all__ = ["Copies", "Copy", "Scan", "StoredObject", "parse_scan", "selected_fields", "source_filter"]
