"""Handles the routes that change the catalog: parses each request, and sends what the gate permits."""

from typing import Any, Literal

from aiohttp import web

from iceveil.api import BadRequest, Json, Resource
from iceveil.gate.permits import Relay
from iceveil.gate.views import served_view
from iceveil.rest import request_models
from iceveil.rest.bodies import json_response, relayed
from iceveil.rest.credentials import redirected
from iceveil.rest.request import Kind, RestRequest
from iceveil.rest.routes import Operation


async def new_table(kind: Literal["create", "register"], call: RestRequest) -> web.Response:
    """Answer createTable and registerTable."""
    body = await call.body(request_models.Create if kind == "create" else request_models.Register)
    caller, resource = call.caller, _child(call, body, "table")
    creation = await call.gate.write.create(caller, resource, body, kind)
    loaded = await creation.send()
    if not creation.may_hold_credentials:
        return json_response(_metadata_alone(loaded.result) | {"config": {}})
    token = await call.gate.signing.staged_token(caller, resource, loaded) if creation.is_staged else None
    return json_response(redirected(call, loaded.result, resource, f"?staged={token}" if token else ""))


async def update_table(call: RestRequest) -> web.Response:
    """Answer updateTable."""
    relay = await call.gate.write.commit(call.caller, call.target, await _commit_body(call))
    # Some catalogs add credentials here too, which no client reads.
    return json_response(_metadata_alone((await relay.send()).json()))


async def commit_transaction(call: RestRequest) -> web.Response:
    """Answer commitTransaction."""
    body = await call.body(request_models.Transaction)
    commits = [(call.identified(change["identifier"], "table"), change) for change in body["table-changes"]]
    return await _forward(await call.gate.write.transaction(call.caller, commits))


async def drop(call: RestRequest) -> web.Response:
    """Answer dropTable, dropView and dropNamespace."""
    purge = None if call.route.operation is Operation.DropNamespace else call.query("purgeRequested")
    return await _forward(await call.gate.write.drop(call.caller, call.target, purge))


async def unregister_table(call: RestRequest) -> web.Response:
    """Answer unregisterTable."""
    return await _forward(await call.gate.write.unregister(call.caller, call.target))


async def rename(kind: Kind, call: RestRequest) -> web.Response:
    """Answer renameTable and renameView."""
    body = await call.body(request_models.Rename)
    source, destination = (call.identified(body[end], kind) for end in ("source", "destination"))
    return await _forward(await call.gate.write.rename(call.caller, source, destination, body))


async def create_namespace(call: RestRequest) -> web.Response:
    """Answer createNamespace."""
    body = await call.body(request_models.CreateNamespace)
    resource = call.named(body["namespace"], "namespace")
    call.caller.warehouse.path_of(resource)  # Refuses a level that the catalog would split.
    return await _forward(await call.gate.write.create_namespace(call.caller, resource, body))


async def update_properties(call: RestRequest) -> web.Response:
    """Answer updateProperties, of a namespace."""
    body = await call.body(request_models.NamespaceProperties)
    return await _forward(await call.gate.write.update_namespace(call.caller, call.target, body))


async def create_view(call: RestRequest) -> web.Response:
    """Answer createView."""
    body = await call.body(request_models.Create)
    return await _forward_view(await call.gate.write.create_view(call.caller, _child(call, body, "view"), body))


async def register_view(call: RestRequest) -> web.Response:
    """Answer registerView."""
    body = await call.body(request_models.Register)
    return await _forward_view(await call.gate.write.register_view(call.caller, _child(call, body, "view"), body))


async def replace_view(call: RestRequest) -> web.Response:
    """Answer replaceView."""
    body = await _commit_body(call)
    return await _forward_view(await call.gate.write.replace_view(call.caller, call.target, body))


async def _forward(relay: Relay) -> web.Response:
    return relayed(await relay.send())


async def _forward_view(relay: Relay) -> web.Response:
    return json_response(served_view((await relay.send()).json()))


def _child(call: RestRequest, body: Json, kind: Kind) -> Resource:
    return call.named([*call.target.name, body["name"]], kind)


async def _commit_body(call: RestRequest) -> Json:
    body = await call.body(request_models.Commit)
    target = call.target
    if body.get("identifier") and call.identified(body["identifier"], target.kind) != target:
        raise BadRequest(f"The body's identifier is not {target}, which the path names")
    return body


def _metadata_alone(result: Json) -> dict[str, Any]:
    return {key: result[key] for key in ("metadata-location", "metadata") if key in result}
