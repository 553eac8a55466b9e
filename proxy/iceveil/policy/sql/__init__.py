"""Between SQL text and the expression tree."""

from iceveil.policy.sql.parser import parse
from iceveil.policy.sql.render import render

__all__ = ["parse", "render"]
