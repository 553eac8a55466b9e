"""`iceveil explain`, `preview` and `warm`: the commands that ask for a table as a described caller."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal

from iceveil.api import ConfigError, Refusal, Unavailable, config_option, format_name
from iceveil.cli.deployment import audited, check_revision, open_deployment, table_name, warehouse_option
from iceveil.cli.output import CHECK_FAILED, counted, json_option, print_json, print_line, print_table, progress_bar
from iceveil.gate.permits import DirectAccess, GovernedAccess, PassThrough
from iceveil.runtime.build import Runtime
from iceveil.steward.decisions import principal_of, source_of
from iceveil.steward.explanation import (
    Explanation,
    SimulatedRequest,
    explain_access,
    explanation_json,
    with_inferred_listing,
)
from iceveil.steward.findings import KIND_NAMES
from iceveil.steward.rows import Row, first_rows
from iceveil.telemetry.audit import audited_columns

_CALLER_OPTIONS = (
    click.option("--user", required=True, metavar="NAME", help="With its identity entry's user_prefix, if any."),
    click.option("--role", "roles", multiple=True, metavar="ROLE", help="A role of the credential. Repeatable."),
    click.option("--tag", "tags", multiple=True, metavar="KEY=VALUE", help="A tag of the credential. Repeatable."),
    click.option("--role-bound", is_flag=True, help="As for an access token: `users` in the policies adds no role."),
    warehouse_option,
    click.option("--listing", metavar="NAME", help="Ask as its consumer. Default: inferred for --role external."),
)


def _pass_simulated_request(command: Callable[..., None]) -> Callable[..., None]:
    """Add TABLE, the caller's options and --config, and pass on the config's path and a `SimulatedRequest`."""

    @wraps(command)
    def with_request(
        table: str,
        user: str,
        roles: tuple[str, ...],
        tags: tuple[str, ...],
        role_bound: bool,
        warehouse: str | None,
        listing: str | None,
        config: Path,
        **others: Any,
    ) -> None:
        if not user:
            raise click.UsageError("--user is empty")
        if listing and warehouse:
            raise click.UsageError("A listing has its own warehouse; give --listing or --warehouse")
        principal = principal_of(user, roles, _tags(tags), role_bound=role_bound, is_consumer=listing is not None)
        command(config, SimulatedRequest(table_name(table), principal, warehouse, listing), **others)

    decorated: Callable[..., None] = with_request
    for decorate in reversed((click.argument("table"), *_CALLER_OPTIONS, config_option)):
        decorated = decorate(decorated)
    return decorated


def _tags(pairs: Iterable[str]) -> dict[str, tuple[str, ...]]:
    tags: dict[str, tuple[str, ...]] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise click.UsageError(f"--tag {pair!r} is not KEY=VALUE")
        tags[key] = tuple(dict.fromkeys((*tags.get(key, ()), value)))
    return tags


@asynccontextmanager
async def _simulating(
    path: Path, asked: SimulatedRequest
) -> AsyncIterator[tuple[Runtime, SimulatedRequest, list[str]]]:
    """Open the deployment, infer the request's listing, and note why a real caller might get another answer."""
    async with open_deployment(path, asked.warehouse, asked.listing) as (runtime, notes):
        try:
            asked = with_inferred_listing(asked, runtime.config.settings)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        if (revision := await check_revision(runtime)).severity == "warning":
            notes.append(f"Callers may get another answer: {revision.message} ({revision.hint}).")
        yield runtime, asked, notes


@click.command()
@_pass_simulated_request
@json_option
def explain(config: Path, simulated: SimulatedRequest, as_json: bool) -> None:
    """Show whether a caller could read and write TABLE, and what each policy folds to for them."""
    explanation = asyncio.run(_explain(config, simulated))
    if as_json:
        print_json({"ok": True, **explanation_json(explanation)})
    else:
        _print_explanation(explanation)


async def _explain(config: Path, simulated: SimulatedRequest) -> Explanation:
    async with _simulating(config, simulated) as (runtime, asked, notes):
        explanation = await explain_access(runtime, asked, notes)
        try:
            async with audited(runtime, "Explain") as audit:
                audit.describe(explanation)
        except (ConfigError, Unavailable) as error:
            # It reads no row of the table, and is often run away from the proxy's disks.
            print_line(f"This was not audited: {error}", err=True)
        return explanation


@click.command()
@_pass_simulated_request
@click.option("--limit", type=click.IntRange(0, 100_000), default=20, show_default=True, help="The most rows to show.")
@json_option
def preview(config: Path, simulated: SimulatedRequest, limit: int, as_json: bool) -> None:
    """As `explain`, and show the first rows that the caller would read from TABLE. Prepares no file."""
    explanation, columns, found = asyncio.run(_preview(config, simulated, limit + 1))
    if explanation.permit is None:
        reason = explanation.access.read_refusal or explanation.notes[-1]
        if as_json:
            print_json({"ok": False, "error": reason, **explanation_json(explanation)})
        else:
            _print_explanation(explanation)
        print_line(f"There are no rows to show. {reason}", err=True)
        sys.exit(CHECK_FAILED)
    rows, has_more = found[:limit], len(found) > limit
    if as_json:
        print_json({"ok": True, **explanation_json(explanation), "columns": columns, "rows": rows, "more": has_more})
        return
    _print_explanation(explanation)
    print_line()
    print_table([columns, *([_text(cell) for cell in row.values()] for row in rows)])
    print_line(f"({counted(len(rows), 'row')}{'; raise --limit for more' if has_more else ''})")


async def _preview(config: Path, simulated: SimulatedRequest, count: int) -> tuple[Explanation, list[str], list[Row]]:
    async with _simulating(config, simulated) as (runtime, asked, notes), audited(runtime, "Preview") as audit:
        explanation = await explain_access(runtime, asked, notes)
        audit.describe(explanation)
        permit = explanation.permit
        if permit is None:
            audit.entry.status = 403
            return explanation, [], []
        redaction = permit.verdict.resolution.redaction
        audit.entry.accessed[0]["columns"] = audited_columns(redaction.visible_schema(permit.table.schema))
        return explanation, *await asyncio.to_thread(first_rows, source_of(permit), redaction, count)


def _text(cell: Any) -> str:
    is_plain = isinstance(cell, str) and cell not in ("", "null") and cell == cell.strip()
    return str(cell) if is_plain else json.dumps(cell, ensure_ascii=False)


@click.command()
@_pass_simulated_request
@click.option("--snapshot", type=int, metavar="ID", help="Default: the current snapshot.")
@json_option
def warm(config: Path, simulated: SimulatedRequest, snapshot: int | None, as_json: bool) -> None:
    """Prepare a caller's governed files of TABLE, however large. All whose policies fold alike share them."""
    size, table = asyncio.run(_warm(config, simulated, snapshot)), format_name(simulated.table)
    if as_json:
        print_json({"ok": True, "table": table, "has_copy": size is not None, "bytes": size or 0})
    elif size is None:
        print_line(f"Nothing to prepare: {simulated.principal.user} reads {table} itself.")
    else:
        print_line(f"The governed files of {table} are ready: {decimal(size)}.")


async def _warm(config: Path, simulated: SimulatedRequest, snapshot_id: int | None) -> int | None:
    async with _simulating(config, simulated) as (runtime, asked, notes), audited(runtime, "Warm") as audit:
        if asked.listing:
            print_line(asked.listing_note, err=True)
        explanation = await explain_access(runtime, asked, notes)
        audit.describe(explanation)
        permit = explanation.permit
        if permit is None:
            raise Refusal(f"Nothing was prepared. {explanation.access.read_refusal or explanation.notes[-1]}")
        if isinstance(permit, DirectAccess | PassThrough):
            return None
        audit.entry.properties["snapshot_id"] = snapshot_id
        await audit.announce()
        with progress_bar("Preparing", "files", always=True) as progress:
            return await runtime.governed.warm(permit.governed, snapshot_id, progress)


def _print_explanation(explanation: Explanation) -> None:
    """Print the decision and a table of the evaluated policies."""
    print_table((label, text) for label, text in _facts(explanation) if text)
    print_line()
    rows = [(p.name, KIND_NAMES[p.kind], p.column or "", p.effect, p.folded or "") for p in explanation.policies]
    if rows:
        print_table([("POLICY", "KIND", "COLUMN", "EFFECT", "FOLDS TO"), *rows])
    else:
        print_line(f"No policy is attached to this {explanation.verdict.resource.kind}.")


def _facts(explanation: Explanation) -> Iterator[tuple[str, str | None]]:
    who, verdict, access = explanation.principal, explanation.verdict, explanation.access
    roles = (f"{role} (inherited)" if role in who.inherited_roles else role for role in sorted(who.roles))
    yield verdict.resource.kind.capitalize(), str(verdict.resource)
    yield "Warehouse", verdict.resource.warehouse
    yield "User", who.user
    yield "Roles", ", ".join(roles) or "none"
    yield "Tags", ", ".join(f"{key}={value}" for key, values in who.tags.items() for value in values)
    yield "Privileges", ", ".join(sorted(verdict.privileges)) or "none"
    yield "Verdict", explanation.answer
    yield "Read", f"no: {access.read_refusal}" if access.read_refusal else _how_read(explanation)
    yield "Write", f"no: {access.write_refusal}" if access.write_refusal else "yes"
    if explanation.shadow_verdict:
        fault = verdict.resolution.shadow_fault
        yield "Shadow", f"{explanation.shadow_verdict}, were shadow policies enforced. {fault or ''}"
    for note in explanation.notes:
        yield "Note", note


def _how_read(explanation: Explanation) -> str:
    if explanation.verdict.resource.kind == "view":
        return "its SQL; its rows as on the tables that it reads"
    if isinstance(explanation.permit, PassThrough):
        return "yes, the table's own files through iceveil"
    is_governed = explanation.access.verdict == "restricted" or isinstance(explanation.permit, GovernedAccess)
    return "yes, from governed files" if is_governed else "yes"
