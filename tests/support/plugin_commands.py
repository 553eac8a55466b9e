"""Runs a plugin's command against given options, without the rest of a configuration."""

from types import SimpleNamespace

from click.testing import CliRunner


def run_command(command, entries, *arguments):
    """`entries` holds the plugin's options by entry name. A `ConfigError` is raised, not printed."""
    deployment = SimpleNamespace(
        options=lambda model: {name: model(**options) for name, options in entries.items()},
        listings_of=lambda _user, _entry: [],
    )
    return CliRunner().invoke(command, arguments, obj=lambda _path: deployment, catch_exceptions=False)
