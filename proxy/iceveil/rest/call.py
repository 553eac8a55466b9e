"""A routed, authenticated request, as its handler receives it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel

from iceveil.api import BadRequest, Resource
from iceveil.gate.caller import Caller
from iceveil.gate.gate import Gate
from iceveil.rest.bodies import read_json
from iceveil.rest.names import checked_name, split_namespace
from iceveil.rest.routes import Route

Kind = Literal["table", "view", "namespace"]


@dataclass(frozen=True, slots=True)
class Call:
    request: web.BaseRequest
    route: Route
    caller: Caller
    gate: Gate

    @property
    def target(self) -> Resource:
        """The table or view that the path names, or else its namespace."""
        parameters = self.route.parameters
        levels = split_namespace(parameters["namespace"], self.caller.warehouse.separator)
        if "table" in parameters:
            return self.named([*levels, parameters["table"]], "table")
        if "view" in parameters:
            return self.named([*levels, parameters["view"]], "view")
        return self.named(levels, "namespace")

    def named(self, parts: Sequence[str], kind: Kind) -> Resource:
        return self.caller.resource(checked_name(parts), kind)

    def identified(self, identifier: Any, kind: Kind) -> Resource:
        """From a TableIdentifier in a body."""
        resource = self.named([*checked_name(identifier["namespace"]), identifier["name"]], kind)
        self.caller.warehouse.path_of(resource)  # Refuses a level that the catalog would split.
        return resource

    def query(self, name: str) -> str | None:
        values = self.request.query.getall(name, ())
        if len(values) > 1:
            raise BadRequest(f"The query parameter {name} is given twice")
        return values[0] if values else None

    async def body(self, shape: type[BaseModel] | None = None) -> dict[str, Any]:
        return await read_json(self.request, self.gate.settings.limits, shape)

    def url_of(self, resource: Resource, tail: str) -> str:
        return f"{self.gate.settings.base_url}/{self.caller.path_of(resource)}/{tail}"
