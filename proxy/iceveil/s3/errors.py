"""Refusals in S3's shape."""

import re
from xml.sax.saxutils import escape

from aiohttp import web

from iceveil.api import Refusal

_CODES = {400: "InvalidRequest", 500: "InternalError", 503: "SlowDown"}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")


class S3Refusal(Refusal):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.error_type = status, code


def error_response(refusal: Refusal, query_id: str, *, on_manifest_list: bool) -> web.Response:
    if isinstance(refusal, S3Refusal):
        status, code = refusal.status, refusal.error_type
    else:
        status = refusal.status if refusal.status in _CODES else 503 if refusal.status > 500 else 403
        code = _CODES.get(status, "AccessDenied")
    if on_manifest_list and status in (403, 404):
        # DuckDB takes either as a sign to load the table again, and hangs.
        status = 400
    message = escape(_NOT_IN_XML.sub("?", f"{refusal.message} (query_id {query_id})"))
    error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    headers = {"Retry-After": "2"} if status == 503 else {}
    text = '<?xml version="1.0" encoding="UTF-8"?>' + error
    return web.Response(status=status, text=text, content_type="application/xml", headers=headers)
