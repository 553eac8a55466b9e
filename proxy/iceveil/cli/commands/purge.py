"""`iceveil purge`: erases a table's governed files from the store."""

import asyncio
from pathlib import Path
from uuid import UUID

import click
from rich.filesize import decimal

from iceveil.api import Name, Refusal, Resource, config_option, format_name
from iceveil.cli.deployment import audited, open_deployment, table_name, warehouse_option
from iceveil.cli.output import json_option, print_json, print_line
from iceveil.runtime.build import Runtime


@click.command()
@click.argument("table", required=False)
@click.option("--uuid", type=click.UUID, help="In place of TABLE, for one that was dropped: its audited objectId.")
@warehouse_option
@config_option
@json_option
def purge(table: str | None, uuid: UUID | None, warehouse: str | None, config: Path, as_json: bool) -> None:
    """Erase every governed file of TABLE. The table is not touched, and a later read prepares them anew."""
    target = uuid if table is None else table_name(table)
    if target is None or (table and uuid):
        raise click.UsageError("Give either TABLE or --uuid")
    table_uuid, freed = asyncio.run(_purge(config, target, warehouse))
    if as_json:
        print_json({"ok": True, "uuid": table_uuid, "bytes": freed})
    elif freed:
        print_line(f"Erased the governed files of {table or table_uuid}: {decimal(freed)}.")
    else:
        print_line(f"The store holds no governed file of {table or table_uuid}.")


async def _purge(path: Path, target: Name | UUID, warehouse: str | None) -> tuple[str, int]:
    async with open_deployment(path, warehouse) as (runtime, _), audited(runtime, "Purge") as audit:
        entry = audit.entry
        entry.warehouse = warehouse or runtime.upstream.warehouses.names[0]
        name = str(target) if isinstance(target, UUID) else format_name(target)
        entry.modified.append({"objectDomain": "TABLE", "objectName": name, "objectId": None, "columns": []})
        uuid = str(target) if isinstance(target, UUID) else await _uuid(runtime, Resource(target, "table", warehouse))
        entry.modified[0]["objectId"], entry.outcome = uuid, "allowed"
        await audit.announce()
        return uuid, await runtime.governed.purge(uuid)


async def _uuid(runtime: Runtime, resource: Resource) -> str:
    loaded = await runtime.upstream.tables.load(resource)
    if loaded is None:
        raise Refusal(f"The catalog has no table {resource}. If it was dropped, give --uuid: its audited objectId")
    return loaded.table.uuid
