"""GET /v1/config, rebuilt so that it holds no credential and no way around the proxy."""

from collections.abc import Mapping

from aiohttp import web

from iceveil.api import Json
from iceveil.catalog.warehouses import Warehouse
from iceveil.rest.call import Call
from iceveil.rest.responses import json_response
from iceveil.rest.routes import Access, Operation

_KEYS = frozenset(
    {
        "namespace-separator",
        "rest-page-size",
        "rest-metrics-reporting-enabled",
        "view-endpoints-supported",
        "clients",
        "client.region",
        "s3.region",
        "s3.endpoint",
        "s3.path-style-access",
        "s3.force-virtual-addressing",
        "s3.cross-region-access-enabled",
        "gcs.project-id",
        "gcs.service.host",
        "adls.account-name",
    }
)
_KEY_PREFIXES = ("table-default.write.", "table-override.write.", "table-default.format-", "table-override.format-")
# Restricted callers read from an S3 endpoint, whatever holds the table.
_IO_THAT_READS_S3 = ("S3FileIO", "ResolvingFileIO", "PyArrowFileIO", "FsspecFileIO")

_OURS = "PlanTableScan FetchPlanningResult CancelPlanning FetchScanTasks LoadCredentials"
# What clients assume of a catalog that lists no endpoints. A list replaces these, so ours must repeat them.
_ASSUMED = (
    "ListNamespaces CreateNamespace LoadNamespaceMetadata DropNamespace UpdateProperties ListTables CreateTable "
    "LoadTable UpdateTable DropTable RegisterTable ReportMetrics RenameTable CommitTransaction"
)
_ASSUMED_FOR_VIEWS = "ListViews CreateView LoadView ReplaceView DropView RenameView"


async def get_config(call: Call) -> web.Response:
    caller = call.caller
    caller.entry.outcome = "allowed"
    config: Json = {} if caller.listing else caller.warehouse.config
    defaults, overrides = (_harmless(config.get(part) or {}) for part in ("defaults", "overrides"))
    if caller.prefix:
        overrides["prefix"] = caller.prefix
    return json_response({"defaults": defaults, "overrides": overrides, "endpoints": _endpoints(caller.warehouse)})


def _harmless(properties: Mapping[str, str]) -> dict[str, str]:
    return {
        key: value
        for key, value in properties.items()
        if key in _KEYS
        or (key.startswith(_KEY_PREFIXES) and "encryption" not in key)
        or (key in ("io-impl", "py-io-impl") and str(value).endswith(_IO_THAT_READS_S3))
    }


def _endpoints(warehouse: Warehouse) -> list[str]:
    names = _OURS.split()
    if not warehouse.config.get("endpoints"):
        names += _ASSUMED.split()
        if str(warehouse.properties.get("view-endpoints-supported")).lower() == "true":
            names += _ASSUMED_FOR_VIEWS.split()
    return [
        operation.endpoint
        for operation in Operation
        if operation.access in (Access.NAMES, Access.ROWS, Access.WRITE)
        and (operation.name in names or warehouse.offers(operation.endpoint))
    ]
