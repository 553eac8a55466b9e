"""`iceveil serve`: runs the proxy."""

import asyncio
import sys
from pathlib import Path

import click

from iceveil.api import config_option
from iceveil.config.load import BrokenConfig, load_config
from iceveil.server.supervisor import run


@click.command()
@config_option
def serve(config: Path) -> None:
    """Run the proxy until SIGTERM. SIGHUP reloads the policies."""
    try:
        loaded = load_config(config, groups=())  # The workers check the plugins' entries.
    except BrokenConfig:
        # It reports the mistakes in the other files too, but imports all that the supervisor should not hold.
        from iceveil.runtime.build import load_checked

        loaded = asyncio.run(load_checked(config))
    sys.exit(run(loaded))
