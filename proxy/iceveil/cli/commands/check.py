"""`iceveil check`: validates the configuration and lints the policies."""

import asyncio
from dataclasses import replace
from pathlib import Path

import click

from iceveil.api import Refusal, config_option
from iceveil.cli.output import json_option, progress_bar, report
from iceveil.rest.request import checked_name
from iceveil.runtime.build import Runtime, load_checked, open_runtime
from iceveil.server.worker import tls_context
from iceveil.steward.catalog_index import index_catalog
from iceveil.steward.findings import CheckFinding
from iceveil.steward.lint import lint_catalog, lint_offline, unreadable_tables

_PATIENCE = 30


@click.command()
@click.option("--catalog", "with_catalog", is_flag=True, help="Fail if the policies do not fit the catalog's tables.")
@click.option("--all", "every_table", is_flag=True, help="As --catalog, and also try to read every table's files.")
@click.option("--offline", is_flag=True, help="Do not call the catalog.")
@config_option
@json_option
def check(config: Path, with_catalog: bool, every_table: bool, offline: bool, as_json: bool) -> None:
    """Validate the configuration and the policies, and print the policy revision."""
    if offline and (with_catalog or every_table):
        raise click.UsageError("--catalog and --all need the catalog, so they do not go with --offline")
    revision, findings = asyncio.run(_check(config, with_catalog or every_table, every_table, offline))
    unchecked = ". Names were not checked against the catalog" if offline else ""
    report(findings, f"Policy revision {revision}{unchecked}", as_json=as_json, policy_revision=revision)


async def _check(path: Path, with_catalog: bool, every_table: bool, offline: bool) -> tuple[str, list[CheckFinding]]:
    config = await load_checked(path)
    tls_context(config)
    async with open_runtime(config, audited=False) as runtime:
        policies = runtime.policies
        findings = await lint_offline(policies)
        if with_catalog:
            try:
                findings += await lint_catalog(runtime)
                findings += await _try_every_table(runtime) if every_table else []
            except Refusal as refusal:
                findings.append(CheckFinding("error", "catalog", refusal.message, "run `iceveil doctor`"))
        elif not offline:
            findings += await _look_at_catalog(runtime)
        return policies.revision, list(dict.fromkeys(findings))


async def _look_at_catalog(runtime: Runtime) -> list[CheckFinding]:
    """Lint against the catalog if it answers, with only warnings: the exit status depends on the files alone."""
    try:
        async with asyncio.timeout(_PATIENCE):
            found = await lint_catalog(runtime)
    except (Refusal, TimeoutError) as error:
        cause = str(error) or f"It took more than {_PATIENCE} seconds"
        message = f"the names of tables and columns were not checked, and a misspelt one protects nothing. {cause}"
        return [CheckFinding("warning", "catalog", message, "run `iceveil check --catalog` where the catalog answers")]
    return [replace(each, severity="warning") for each in found]


async def _try_every_table(runtime: Runtime) -> list[CheckFinding]:
    index = await index_catalog(runtime.upstream)
    tables = index.tables
    with progress_bar("Reading", always=True) as progress:
        faults = await unreadable_tables(runtime, tables, checked_name, progress)
    if faults:
        return [*faults, CheckFinding("note", "tables", f"the proxy cannot serve {len(faults)} of {len(tables)}")]
    which = " that it may list" if index.closed else ""
    return [CheckFinding("ok", "tables", f"the proxy can read all {len(tables)}{which}")]
