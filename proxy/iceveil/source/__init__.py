"""Reads a table's own files exactly: manifests, deletes and data."""
