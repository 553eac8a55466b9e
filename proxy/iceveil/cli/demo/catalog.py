"""A small REST server over PyIceberg's SQLite catalog, for the demo and tests. It has no access control."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from aiohttp import web
from pyiceberg import exceptions
from pyiceberg.catalog.rest import CreateTableRequest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC
from pyiceberg.table import CommitTableRequest, StagedTable, Table
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER

from iceveil.api import Json, Name

_ERRORS: dict[type[Exception], tuple[int, str]] = {
    exceptions.NoSuchTableError: (404, "NoSuchTableException"),
    exceptions.NoSuchNamespaceError: (404, "NoSuchNamespaceException"),
    exceptions.TableAlreadyExistsError: (409, "AlreadyExistsException"),
    exceptions.NamespaceAlreadyExistsError: (409, "AlreadyExistsException"),
    exceptions.NamespaceNotEmptyError: (409, "NamespaceNotEmptyException"),
    exceptions.CommitFailedException: (409, "CommitFailedException"),
    ValueError: (400, "BadRequestException"),
}
_N = "/namespaces/{namespace}"
_T = _N + "/tables/{table}"

Operation = Callable[[Name, Any], Json | None]


class EmbeddedCatalog:
    def __init__(self, directory: Path, **storage: str) -> None:
        (directory / "warehouse").mkdir(parents=True, exist_ok=True)
        defaults = {"uri": f"sqlite:///{directory}/catalog.db", "warehouse": f"file://{directory}/warehouse"}
        self.sql = SqlCatalog("embedded", **defaults | storage)

    def application(self) -> web.Application:
        """Build the aiohttp application that serves the catalog."""
        operations: list[tuple[str, str, Operation]] = [
            ("GET", "/config", lambda *_: {"defaults": {}, "overrides": {}}),
            ("GET", "/namespaces", lambda parent, _: {"namespaces": self.sql.list_namespaces(parent)}),
            ("POST", "/namespaces", self._create_namespace),
            ("GET", _N, self._load_namespace),
            ("DELETE", _N, lambda name, _: self.sql.drop_namespace(name)),
            ("POST", _N + "/properties", self._update_properties),
            ("GET", _N + "/tables", self._list_tables),
            ("POST", _N + "/tables", self._create_table),
            ("POST", _N + "/register", self._register_table),
            ("GET", _T, lambda name, _: _loaded(self.sql.load_table(name))),
            ("POST", _T, self._commit),
            ("DELETE", _T, lambda name, _: self.sql.drop_table(name)),
            ("POST", _T + "/metrics", lambda *_: None),
            ("POST", "/tables/rename", self._rename),
            ("POST", "/transactions/commit", self._commit_each),
        ]
        application = web.Application(client_max_size=64 << 20)
        application.add_routes(web.route(method, "/v1" + path, _handler(run)) for method, path, run in operations)
        return application

    def _create_namespace(self, _: Name, body: Json) -> Json:
        self.sql.create_namespace(tuple(body["namespace"]), body.get("properties") or {})
        return self._load_namespace(tuple(body["namespace"]), None)

    def _load_namespace(self, name: Name, _: None) -> Json:
        return {"namespace": name, "properties": self.sql.load_namespace_properties(name)}

    def _update_properties(self, name: Name, body: Json) -> Json:
        done = self.sql.update_namespace_properties(name, set(body.get("removals") or ()), body.get("updates") or {})
        return {"updated": done.updated, "removed": done.removed, "missing": done.missing}

    def _list_tables(self, namespace: Name, _: None) -> Json:
        return {"identifiers": [{"namespace": name[:-1], "name": name[-1]} for name in self.sql.list_tables(namespace)]}

    def _create_table(self, namespace: Name, body: Json) -> Json:
        request = CreateTableRequest.model_validate(
            {"location": None, "partition-spec": None, "write-order": None, **body}
        )
        folder = "/".join(quote(part, safe="").replace("%", "_") for part in (*namespace, request.name))
        arguments = (
            (*namespace, request.name),
            request.table_schema,
            request.location or f"{self.sql.properties['warehouse']}/{folder}",
            request.partition_spec or UNPARTITIONED_PARTITION_SPEC,
            request.write_order or UNSORTED_SORT_ORDER,
            request.properties,
        )
        if request.stage_create:
            return {"metadata": _metadata(self.sql.create_table_transaction(*arguments).table_metadata), "config": {}}
        return _loaded(self.sql.create_table(*arguments))

    def _register_table(self, namespace: Name, body: Json) -> Json:
        return _loaded(self.sql.register_table((*namespace, body["name"]), body["metadata-location"]))

    def _commit(self, name: Name, body: Json) -> Json:
        request = CommitTableRequest.model_validate({**body, "identifier": {"namespace": name[:-1], "name": name[-1]}})
        # The catalog reads only the name of the table that it is given.
        named = StagedTable(name, None, "", None, self.sql)  # type: ignore[arg-type]
        result = self.sql.commit_table(named, request.requirements, request.updates)
        return {"metadata-location": result.metadata_location, "metadata": _metadata(result.metadata)}

    def _commit_each(self, _: Name, body: Json) -> None:
        """Commit to each table in turn, and so not atomically."""
        for change in body["table-changes"]:
            self._commit(_identified(change["identifier"]), change)

    def _rename(self, _: Name, body: Json) -> None:
        self.sql.rename_table(_identified(body["source"]), _identified(body["destination"]))


def _identified(identifier: Json) -> Name:
    return (*identifier["namespace"], identifier["name"])


def _metadata(metadata: Any) -> Json:
    return dict(metadata.model_dump(mode="json"))


def _loaded(table: Table) -> Json:
    return {"metadata-location": table.metadata_location, "metadata": _metadata(table.metadata), "config": {}}


def _handler(run: Operation) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        namespace = request.match_info.get("namespace") or request.query.get("parent")
        name = (*(namespace.split("\x1f") if namespace else ()), *filter(None, [request.match_info.get("table")]))
        body = await request.json() if request.can_read_body else None
        try:
            result = await asyncio.to_thread(run, name, body)
        except tuple(_ERRORS) as error:
            status, error_type = next(answer for kind, answer in _ERRORS.items() if isinstance(error, kind))
            return web.json_response(
                {"error": {"message": str(error), "type": error_type, "code": status}}, status=status
            )
        return web.Response(status=204) if result is None else web.json_response(result)

    return handle
