"""Holds and parses an answer of the catalog."""

from typing import Any, NamedTuple

import orjson

from iceveil.api import Unavailable
from iceveil.catalog.errors import CatalogRefusal


class Reply(NamedTuple):
    """The catalog's answer, read whole."""

    status: int
    rest: bytes
    etag: str | None = None
    hint: str = ""
    """For a failure: its likely cause, in words that any caller may read."""
    start: bytes = b""
    """What comes before `rest` in the body, and is shared with earlier replies."""

    @property
    def body(self) -> bytes:
        """The whole body."""
        return self.start + self.rest

    @property
    def ok(self) -> bool:
        """Whether the status is 2xx."""
        return 200 <= self.status < 300

    def json(self) -> dict[str, Any]:
        """The body of a successful reply."""
        if not self.ok:
            raise self.refusal()
        try:
            value = orjson.loads(self.body)
        except orjson.JSONDecodeError:
            value = None
        if not isinstance(value, dict):
            raise Unavailable("The catalog's answer is not a JSON object; is upstream.uri right?")
        return value

    def refusal(self, *, quote: bool = True) -> CatalogRefusal:
        """A failed reply in Iceberg's shape. Without `quote` its text is left out, as it may name source files."""
        status = self.status if self.status >= 400 else 502
        try:
            error = orjson.loads(self.body)["error"]
            message, error_type = str(error["message"]), str(error["type"])
        except (ValueError, LookupError, TypeError):
            message, error_type = "", "RESTException"
        message = message if quote and message else f"The catalog answered with {self.status}"
        return CatalogRefusal(f"{message}. {self.hint}" if self.hint else message, status, error_type)
