"""Builds HTTP responses, with errors in Iceberg's shape."""

import orjson
from aiohttp import web

from iceveil.api import Json, Refusal
from iceveil.catalog.errors import CatalogRefusal, NotFound
from iceveil.catalog.reply import Reply
from iceveil.telemetry.audit import explained

_JSON = {"Content-Type": "application/json", "Cache-Control": "private, no-store"}
_LARGE = 1 << 17


class _LargeResponse(web.Response):
    """Sends its headers apart, since aiohttp would copy the body to join it to them."""

    _send_headers_immediately = True


def raw_response(body: bytes, status: int = 200) -> web.Response:
    """A response of JSON that is already encoded."""
    return (web.Response if len(body) < _LARGE else _LargeResponse)(body=body, status=status, headers=_JSON)


def json_response(body: Json, status: int = 200) -> web.Response:
    """A JSON response that no cache may keep."""
    return raw_response(orjson.dumps(body, default=dict), status)


def no_content() -> web.Response:
    """An empty 204 response."""
    return web.Response(status=204)


def relayed(reply: Reply) -> web.Response:
    """The catalog's answer. One that failed is raised, so that it is audited and shaped like any refusal."""
    if not reply.ok:
        raise reply.refusal()
    return raw_response(reply.body, reply.status) if reply.body else web.Response(status=reply.status)


def error_response(refusal: Refusal, query_id: str, *, may_retry: bool) -> web.Response:
    """Render a refusal as an Iceberg error, with the query id of its audit record."""
    # Engines print only the message, so it holds the id too, unless they parse it.
    is_parsed = isinstance(refusal, NotFound | CatalogRefusal) and refusal.status in (400, 404, 409)
    message = refusal.message if is_parsed else explained(refusal, query_id)
    error = {"message": message, "type": refusal.error_type, "code": refusal.status, "query_id": query_id}
    response = json_response({"error": error}, refusal.status)
    if refusal.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if refusal.status in (429, 503) and may_retry:
        response.headers["Retry-After"] = "2"
    return response
