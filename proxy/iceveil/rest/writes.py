"""Handles the routes that change the catalog: parses each request, and sends what the gate permits."""

from typing import Literal

from aiohttp import web

from iceveil.api import BadRequest, Json, Resource
from iceveil.gate.permits import Relay
from iceveil.gate.views import served_view
from iceveil.rest import request_models
from iceveil.rest.credentials import redirected, without_access
from iceveil.rest.request import Kind, RestRequest
from iceveil.rest.responses import json_response, relayed


async def create_table(call: RestRequest) -> web.Response:
    """Answer createTable."""
    return await _new_table(call, await call.body(request_models.Create), "create")


async def register_table(call: RestRequest) -> web.Response:
    """Answer registerTable."""
    return await _new_table(call, await call.body(request_models.Register), "register")


async def update_table(call: RestRequest) -> web.Response:
    """Answer updateTable."""
    relay = await call.gate.write.commit(call.caller, call.target, await _commit_body(call))
    result = (await relay.send()).json()
    # Some catalogs add credentials here too, which no client reads.
    return json_response({key: result[key] for key in ("metadata-location", "metadata") if key in result})


async def commit_transaction(call: RestRequest) -> web.Response:
    """Answer commitTransaction."""
    body = await call.body(request_models.Transaction)
    commits = [(call.identified(change["identifier"], "table"), change) for change in body["table-changes"]]
    return await _forward(await call.gate.write.transaction(call.caller, commits))


async def drop(call: RestRequest) -> web.Response:
    """Answer dropTable and dropView."""
    purge = call.query("purgeRequested")
    return await _forward(await call.gate.write.drop(call.caller, call.target, purge))


async def unregister_table(call: RestRequest) -> web.Response:
    """Answer unregisterTable."""
    return await _forward(await call.gate.write.unregister(call.caller, call.target))


async def rename_table(call: RestRequest) -> web.Response:
    """Answer renameTable."""
    return await _rename(call, "table")


async def rename_view(call: RestRequest) -> web.Response:
    """Answer renameView."""
    return await _rename(call, "view")


async def create_namespace(call: RestRequest) -> web.Response:
    """Answer createNamespace."""
    body = await call.body(request_models.CreateNamespace)
    resource = call.named(body["namespace"], "namespace")
    call.caller.warehouse.path_of(resource)  # Refuses a level that the catalog would split.
    return await _forward(await call.gate.write.create_namespace(call.caller, resource, body))


async def drop_namespace(call: RestRequest) -> web.Response:
    """Answer dropNamespace."""
    return await _forward(await call.gate.write.drop_namespace(call.caller, call.target))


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


async def _rename(call: RestRequest, kind: Kind) -> web.Response:
    body = await call.body(request_models.Rename)
    source, destination = (call.identified(body[end], kind) for end in ("source", "destination"))
    return await _forward(await call.gate.write.rename(call.caller, source, destination, body))


async def _new_table(call: RestRequest, body: Json, kind: Literal["create", "register"]) -> web.Response:
    caller, resource = call.caller, _child(call, body, "table")
    creation = await call.gate.write.create(caller, resource, body, kind)
    loaded = await creation.send()
    if not creation.may_hold_credentials:
        return json_response(without_access(loaded.result))
    sign_query = (
        f"?staged={await call.gate.signing.staged_token(caller, resource, loaded)}" if creation.is_staged else ""
    )
    return json_response(redirected(call, loaded.result, resource, sign_query))
