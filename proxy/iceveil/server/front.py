"""The one path of every request on the data port: answer or refuse, audit, measure, and only then respond."""

import logging
import time
from collections.abc import Sequence
from functools import cache
from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import Protocol
from urllib.parse import urlsplit

from aiohttp import web
from prometheus_client import Counter, Histogram

from iceveil.api import Refusal
from iceveil.catalog.errors import CatalogRefusal, OutcomeUnknown
from iceveil.gate.gate import Gate
from iceveil.rest.api import CatalogApi
from iceveil.s3.endpoint import S3Endpoint
from iceveil.telemetry import logs, metrics
from iceveil.telemetry.audit import AuditTrail, Entry

log = logging.getLogger(__name__)

_REQUESTS = metrics.counter("requests_total", "Requests, by what was decided.", ["operation", "outcome"])
_RESPONSES = metrics.counter("responses_total", "Responses, by HTTP status.", ["operation", "status"])
_DURATION = metrics.histogram("request_duration_seconds", "Time until the response began.", ["operation"])
_UNAUTHENTICATED = metrics.counter("authentication_failures_total", "Requests whose credential was refused.")
_DENIALS = (401, 403, 429)


class Service(Protocol):
    async def handle(self, request: web.BaseRequest, path: str, entry: Entry) -> web.StreamResponse: ...

    def refuse(self, refusal: Refusal, entry: Entry) -> web.Response: ...


class InternalError(Refusal):
    status = 500
    error_type = "InternalServerError"


class Front:
    def __init__(self, gate: Gate, audit: AuditTrail, bucket: str) -> None:
        self._gate, self._audit = gate, audit
        self._api, self._s3 = CatalogApi(gate), S3Endpoint(gate)
        self._base_path = urlsplit(gate.settings.base_url).path
        self._bucket_path = f"/{bucket}/"
        self.in_flight = 0
        self.is_draining = False

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        started = time.perf_counter()
        entry = self._begin(request)
        path = request.raw_path.partition("?")[0]
        if self._base_path and path.startswith(self._base_path + "/"):
            path = path.removeprefix(self._base_path)
        service: Service = self._s3 if self._is_for_storage(request, path) else self._api
        self.in_flight += 1
        try:
            response = await self._audited(service, entry, await self._answer(service, request, path, entry))
        finally:
            self.in_flight -= 1
        response.headers["X-Iceveil-Query-Id"] = entry.query_id
        if self.is_draining:
            response.force_close()
        requests, responses, duration = _meters(entry.operation, entry.outcome, response.status)
        requests.inc()
        responses.inc()
        duration.observe(time.perf_counter() - started)
        return response

    def _begin(self, request: web.BaseRequest) -> Entry:
        entry = Entry(
            client_address=client_address(request, self._gate.settings.trusted_proxies),
            policy_revision=self._gate.entrance.policies.revision,
            properties={"user_agent": _as_text(request.headers.get("User-Agent", "")[:512]) or None},
        )
        logs.query_id.set(entry.query_id)
        return entry

    def _is_for_storage(self, request: web.BaseRequest, path: str) -> bool:
        if (path + "/").startswith(self._bucket_path):
            return not path.startswith("/iceveil/v1/")
        # An S3 client that was sent to another bucket should hear why in its own language.
        return not path.startswith("/v1/") and request.headers.get("Authorization", "").startswith("AWS4-")

    async def _answer(self, service: Service, request: web.BaseRequest, path: str, entry: Entry) -> web.StreamResponse:
        try:
            return await service.handle(request, path, entry)
        except Refusal as refusal:
            return _refused(service, entry, refusal)
        except Exception:
            log.exception("%s failed", entry.operation)
            if entry.has_intent:
                return _refused(service, entry, OutcomeUnknown("iceveil failed, and the change may have been applied"))
            return _refused(service, entry, InternalError("iceveil failed; its log has the cause under this query_id"))

    async def _audited(self, service: Service, entry: Entry, response: web.StreamResponse) -> web.StreamResponse:
        try:
            await self._audit.conclude(entry, response.status)
        except Refusal as refusal:
            entry.outcome = "error"
            if entry.has_intent:
                unknown = OutcomeUnknown("The change may have been applied, but its result cannot be audited")
                return service.refuse(unknown, entry)
            return service.refuse(refusal, entry)
        return response


@cache
def _meters(operation: str, outcome: str, status: int) -> tuple[Counter, Counter, Histogram]:
    return _REQUESTS.labels(operation, outcome), _RESPONSES.labels(operation, status), _DURATION.labels(operation)


def _refused(service: Service, entry: Entry, refusal: Refusal) -> web.Response:
    refusal.message = _as_text(refusal.message)
    # The catalog's own text may quote a filter or a cell.
    reason = f"The catalog answered {refusal.error_type}" if isinstance(refusal, CatalogRefusal) else refusal.message
    entry.reason = entry.reason or reason
    if refusal.status in _DENIALS:
        entry.outcome = "denied"
        if refusal.status != 403 or entry.principal is None:
            _UNAUTHENTICATED.inc()
    elif refusal.status >= 500:
        log.warning("%s: %s", entry.operation, entry.reason)
    return service.refuse(refusal, entry)


def _as_text(text: str) -> str:
    """Bytes that were not UTF-8 reach Python as surrogates, which JSON cannot hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def client_address(request: web.BaseRequest, trusted: Sequence[IPv4Network | IPv6Network]) -> str | None:
    """The nearest hop that is not a trusted load balancer."""
    address = request.remote
    if not trusted or not address:
        return address
    hops = ",".join(request.headers.getall("X-Forwarded-For", ())).split(",")
    while hops and any(ip_address(address) in network for network in trusted):
        try:
            address = str(ip_address(hops.pop().strip().partition("%")[0]))
        except ValueError:
            break
    return address
