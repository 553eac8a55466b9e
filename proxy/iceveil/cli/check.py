"""`iceveil check`."""

import asyncio
import json
from pathlib import Path

import click

from iceveil.api import config_option
from iceveil.server.runtime import load_checked, open_runtime
from iceveil.server.worker import tls_context


@click.command()
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def check(config: Path, as_json: bool) -> None:
    """Validate the configuration and the policies, and print the policy revision."""
    revision = asyncio.run(_revision(config))
    click.echo(json.dumps({"policy_revision": revision}) if as_json else f"OK. Policy revision {revision}")


async def _revision(path: Path) -> str:
    config = await load_checked(path)
    tls_context(config)
    async with open_runtime(config, audited=False) as runtime:
        return runtime.gate.entrance.policies.revision
