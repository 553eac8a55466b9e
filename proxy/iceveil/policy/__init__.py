"""Folds restrictions with a caller's identity, binds them to a table, and compiles them for Polars."""
