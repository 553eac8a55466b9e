"""Folds restrictions with a caller's identity, binds them to a table, and compiles them for Polars."""

from iceveil.policy.values import Evaluation, Finding, MappingTable, Program

__all__ = ["Evaluation", "Finding", "MappingTable", "Program"]
