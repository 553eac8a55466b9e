"""The command group. Each command is imported when it is run, so that quick ones start quickly."""

import sys
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, cast

import click

from iceveil.api import ConfigError, Options, Refusal
from iceveil.config.load import Config, load_config
from iceveil.config.plugins import installed

CHECK_FAILED = 1
BAD_CONFIGURATION = 2

_COMMANDS = ("check", "demo", "init", "serve", "share")

O = TypeVar("O", bound=Options)  # noqa: E741


@dataclass
class ConfiguredDeployment:
    """See `iceveil.api.Deployment`."""

    path: Path

    @cached_property
    def _config(self) -> Config:
        return load_config(self.path)

    @property
    def public_url(self) -> str:
        return self._config.settings.base_url

    def options(self, model: type[O]) -> dict[str, O]:
        return {spec.name: spec.options for spec in self._config.plugins if isinstance(spec.options, model)}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*_COMMANDS, *installed("commands")})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            return cast(click.Command, getattr(import_module(f"iceveil.cli.{cmd_name}"), cmd_name))
        entry_point = installed("commands").get(cmd_name)
        return entry_point.load() if entry_point else None

    def invoke(self, ctx: click.Context) -> Any:
        ctx.obj = ConfiguredDeployment
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            click.echo(error, err=True)
            sys.exit(BAD_CONFIGURATION)
        except Refusal as refusal:
            click.echo(refusal.message, err=True)
            sys.exit(CHECK_FAILED)


@click.group(cls=Commands, name="iceveil", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="iceveil")
def main() -> None:
    """Row filters, column masks, markings and an audit trail for an Iceberg REST catalog."""
