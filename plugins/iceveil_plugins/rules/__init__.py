"""The `rules` policy plugin: grants, denies, masks, row filters and hidden columns from one YAML file."""

from iceveil_plugins.rules.plugin import RulesOptions, RulesPolicy

__all__ = ["RulesOptions", "RulesPolicy"]
