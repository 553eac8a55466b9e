"""Handles the routes that show names: lists, existence, namespaces, views and functions."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from aiohttp import web

from iceveil.api import BadRequest, Resource
from iceveil.catalog.errors import missing
from iceveil.catalog.reply import Reply
from iceveil.gate.permits import ListAccess
from iceveil.rest.bodies import json_response, no_content, relayed
from iceveil.rest.request import RestRequest, checked_name, split_namespace

_PURPOSE = "page token"
_MAX_PAGES = 100_000


async def list_namespaces(call: RestRequest) -> web.Response:
    """Answer listNamespaces with those that the caller may see."""
    gate, caller = call.gate.read, call.caller
    text = call.query("parent")
    levels = checked_name(split_namespace(text, caller.warehouse.separator)) if text else ()
    parent = caller.resource(levels, "namespace")

    async def is_shown(levels: Any) -> bool:
        return await gate.is_listed(caller, caller.resource(tuple(levels), "namespace"))

    return await _page(call, parent, "namespaces", await gate.namespaces(caller, parent), is_shown)


async def list_children(kind: Literal["table", "view"], call: RestRequest) -> web.Response:
    """Answer listTables and listViews with those that the caller may see."""
    gate, caller = call.gate.read, call.caller

    async def is_shown(identifier: Any) -> bool:
        return await gate.is_listed(caller, caller.resource((*identifier["namespace"], identifier["name"]), kind))

    return await _page(call, call.target, "identifiers", await gate.children(caller, call.target, kind), is_shown)


async def list_functions(call: RestRequest) -> web.Response:
    """Answer listFunctions."""
    permit = await call.gate.read.children(call.caller, call.target, "function")

    async def is_shown(_: Any) -> bool:
        return call.gate.read.shows_functions(call.caller)

    return await _page(call, call.target, "identifiers", permit, is_shown)


async def load_function(call: RestRequest) -> web.Response:
    """Answer loadFunction."""
    (name,) = checked_name([call.route.parameters["function"]])
    relay = await call.gate.read.function(call.caller, call.target, name)
    return relayed(await relay.send())


async def exists(call: RestRequest) -> web.Response:
    """Answer tableExists, viewExists and namespaceExists."""
    relay = await call.gate.read.exists(call.caller, call.target)
    _successful(call, call.target, await relay.send())
    return no_content()


async def load_namespace(call: RestRequest) -> web.Response:
    """Answer loadNamespaceMetadata."""
    relay = await call.gate.read.namespace(call.caller, call.target)
    reply = _successful(call, call.target, await relay.send())
    # A namespace's properties name its place in storage.
    return json_response({"namespace": call.target.name, "properties": {}}) if call.caller.listing else relayed(reply)


async def load_view(call: RestRequest) -> web.Response:
    """Answer loadView."""
    return json_response(await call.gate.read.view(call.caller, call.target))


def _successful(call: RestRequest, resource: Resource, reply: Reply) -> Reply:
    if reply.status == 404 and resource.name:
        raise missing(resource)
    if not reply.ok:
        raise reply.refusal(quote=call.caller.listing is None)
    return reply


async def _page(
    call: RestRequest, parent: Resource, key: str, permit: ListAccess, is_shown: Callable[[Any], Awaitable[bool]]
) -> web.Response:
    """Answer with one full page and a sealed token. A short page or the catalog's token would tell of hidden names."""
    size = _page_size(call)
    token, skip = await _position(call, parent)
    shown: list[Any] = []
    for _ in range(_MAX_PAGES):
        page = _successful(call, parent, await permit.page(token, size).send()).json()
        for index, item in enumerate((page.get(key) or [])[skip:], start=skip):
            if not await is_shown(item):
                continue
            if size and len(shown) == size:
                following = await call.gate.references.put(
                    _PURPOSE, call.caller, parent, {"token": token, "skip": index}
                )
                return json_response({key: shown, "next-page-token": following})
            shown.append(item)
        previous, token, skip = token, page.get("next-page-token") or "", 0
        if not token or token == previous:
            return json_response({key: shown, "next-page-token": None})
    raise BadRequest(f"The catalog's list runs past {_MAX_PAGES} pages; ask for a larger pageSize")


def _page_size(call: RestRequest) -> int | None:
    text = call.query("pageSize")
    if text is not None and not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) > 0):
        raise BadRequest("pageSize must be a positive whole number")
    return int(text) if text else None


async def _position(call: RestRequest, parent: Resource) -> tuple[str, int]:
    """The catalog's token for the page to go on from, and how many of its items to skip."""
    if not (token := call.query("pageToken")):
        return "", 0
    position = await call.gate.references.get(_PURPOSE, call.caller, parent, token)
    if position is None:
        raise BadRequest("The pageToken is not one that this list gave you, or it has expired")
    return position["token"], position["skip"]
