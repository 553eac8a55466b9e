"""The `markings` policy plugin: mandatory labels that follow data from table to table."""

from iceveil_plugins.markings.plugin import MarkingsOptions, MarkingsPolicy

__all__ = ["MarkingsOptions", "MarkingsPolicy"]
