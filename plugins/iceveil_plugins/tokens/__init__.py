"""The `tokens` identity plugin, and the command `iceveil token`."""

from iceveil_plugins.tokens.plugin import TokenIdentity

__all__ = ["TokenIdentity"]
