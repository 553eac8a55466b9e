"""Sends requests to the catalog over pooled connections."""

import logging
import re
import ssl
import time
from collections.abc import Mapping
from functools import partial
from urllib.parse import quote, urlencode

import aiohttp
from cachetools import TTLCache
from yarl import URL

from iceveil.api import Unavailable
from iceveil.catalog.auth import CallersToken, CatalogIdentity, make_identity
from iceveil.catalog.errors import OutcomeUnknown
from iceveil.catalog.reply import Reply
from iceveil.config.settings import Upstream
from iceveil.deadlines import Deadlines
from iceveil.outbound import forward_proxy
from iceveil.telemetry import metrics, traces

log = logging.getLogger(__name__)

_DURATION = metrics.histogram("upstream_duration_seconds", "Time that the catalog took to answer.")
_FAILURES = metrics.counter("upstream_failures_total", "Calls to the catalog with no answer, or a 5xx.")
_REJECTED = (401, 419)
# A shorter header is a name, such as a realm's, and hiding it would garble the log.
_SHORTEST_KEY = 12
# Answers that clients ask for in the ordinary course of things.
_ORDINARY = {"NoSuchTableException", "NoSuchViewException", "NoSuchNamespaceException", "CommitFailedException"}
_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError, aiohttp.ConnectionTimeoutError)


def open_session(upstream: Upstream) -> aiohttp.ClientSession:
    """Open the connection pool, with the catalog's timeouts and certificate authorities."""
    trusted: ssl.SSLContext | bool = True  # aiohttp has read the system's authorities already.
    if upstream.ca_file:
        trusted = ssl.create_default_context()
        trusted.load_verify_locations(upstream.ca_file)
    return aiohttp.ClientSession(
        # Idle connections go before a server would close them: a commit sent on a dead one has an unknown outcome.
        connector=aiohttp.TCPConnector(ssl=trusted, limit=512, limit_per_host=256, keepalive_timeout=4),
        timeout=aiohttp.ClientTimeout(total=upstream.timeout, connect=min(upstream.timeout / 2, 10)),
        read_bufsize=1 << 20,
        cookie_jar=aiohttp.DummyCookieJar(),
        # Not `trust_env`, which reads .netrc too, in a thread, for every call.
        middlewares=(_through_forward_proxy,),
    )


async def _through_forward_proxy(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    if proxy := _proxy_for(request.url):
        request.update_proxy(URL(proxy), None, None)
    return await send(request)


def _proxy_for(url: URL) -> str | None:
    return forward_proxy(f"{url.scheme}://{url.host_port_subcomponent}")


class Catalog:
    """The catalog's HTTP client, with the proxy's own identities."""

    def __init__(self, upstream: Upstream, http: aiohttp.ClientSession) -> None:
        self.upstream = upstream
        self._logged: TTLCache[tuple[str, int, str], bool] = TTLCache(1024, 60)
        self._base = str(URL(upstream.uri)).rstrip("/")
        self._deadlines = Deadlines(upstream.timeout)
        # The session would find the proxy and start a timer for each call.
        proxy, timeout = _proxy_for(URL(upstream.uri)), aiohttp.ClientTimeout(connect=http.timeout.connect)
        self._request = partial(http.request, allow_redirects=False, proxy=proxy, timeout=timeout, middlewares=())
        self.own = make_identity(upstream.auth, upstream.uri, http, upstream.headers)
        self.reader = (
            make_identity(upstream.read_auth, upstream.uri, http, upstream.headers) if upstream.read_auth else None
        )

    async def send(
        self,
        identity: CatalogIdentity,
        method: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        is_write: bool = False,
        start: bytes = b"",
    ) -> Reply:
        """Send a request to an encoded path. A write is sent once, whatever comes back.

        If the answer begins with `start`, the reply shares those bytes and does not copy them.
        """
        url = URL(f"{self._base}/{path}" + (f"?{urlencode(query, quote_via=quote)}" if query else ""), encoded=True)
        common = {**(headers or {}), **self.upstream.headers}
        if body is not None:
            common["Content-Type"] = "application/json"
        for may_repeat in (not is_write, False):
            credentials = await identity.headers(method, url, body)
            with traces.span("catalog", "CLIENT"):
                sent = common | traces.trace_headers() | credentials
                reply = await self._exchange(method, url, sent, body, is_write, start)
                facts = {"http.request.method": method, "http.response.status_code": reply.status}
                traces.describe(facts, has_failed=reply.status >= 500)
            if reply.status >= 400:
                self._log_refusal(method, path, reply, credentials)
            if reply.status not in _REJECTED or isinstance(identity, CallersToken):
                return reply
            if not (identity.discard(credentials) and may_repeat):
                break
        # Not a 401: that would send the caller to fix a login that is fine.
        raise Unavailable(f"The catalog rejects the proxy's own credentials with {reply.status}; see upstream.auth")

    def _log_refusal(self, method: str, path: str, reply: Reply, credentials: dict[str, str]) -> None:
        """Log the catalog's refusal without secrets or values, once a minute for each kind."""
        refusal = reply.refusal()
        kind = (method, reply.status, refusal.error_type)
        # Many catalogs have no route for views.
        is_expected = reply.status == 404 and (
            method == "HEAD" or (method == "GET" and "views" in path.split("/")[-2:])
        )
        if refusal.error_type in _ORDINARY or kind in self._logged or is_expected:
            return
        self._logged[kind] = True
        # What is said of a request's body or of a plan may quote a value, and a 500 can be any exception's text.
        text = refusal.message if method == "GET" and "/plan/" not in path and reply.status != 500 else ""
        # AWS, for one, repeats the headers of a request whose signature is wrong.
        secrets = [value.removeprefix("Bearer ") for value in credentials.values()]
        secrets += [value for value in self.upstream.headers.values() if len(value) >= _SHORTEST_KEY]
        for secret in filter(None, secrets):
            text = text.replace(secret, "***")
        route = re.sub("(/(?:s3-?sign|plan)/).*", r"\1...", path)
        log.warning("The catalog answered %s %s with %d %.80r: %.400r", method, route, *kind[1:], text)

    async def _exchange(
        self, method: str, url: URL, headers: dict[str, str], body: bytes | None, is_write: bool, start: bytes
    ) -> Reply:
        started = time.perf_counter()
        try:
            with self._deadlines:
                answer = await self._request(method, url, headers=headers, data=body)
                start, rest = await _read_after(start, answer) if start else (b"", await answer.read())
        except (aiohttp.ClientError, TimeoutError) as error:
            _FAILURES.inc()
            log.warning("The catalog gave no answer to %s: %s", method, type(error).__name__)
            if isinstance(error, _NEVER_SENT):
                raise Unavailable(f"The catalog cannot be reached: {_why_unreached(error)}") from None
            how = "timed out" if isinstance(error, TimeoutError) else "broke off its answer"
            if is_write:
                raise OutcomeUnknown(f"The catalog {how}, so it is unknown whether the change was applied") from None
            raise Unavailable(f"The catalog {how}") from None
        finally:
            _DURATION.observe(time.perf_counter() - started)
        if answer.status >= 500:
            _FAILURES.inc()
        return Reply(answer.status, rest, answer.headers.get("ETag"), start=start)


async def _read_after(start: bytes, answer: aiohttp.ClientResponse) -> tuple[bytes, bytes]:
    """Read a body as `start` and the rest, or as nothing and all of it if it begins otherwise."""
    matched = 0
    async with answer:
        async for chunk, _ in answer.content.iter_chunks():
            if not start.startswith(chunk, matched):
                last = chunk + await answer.content.read()
                if last.startswith(memoryview(start)[matched:]):
                    return start, last[len(start) - matched :]
                return b"", start[:matched] + last
            matched += len(chunk)
    return b"", start[:matched]


def _why_unreached(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return "its certificate is not trusted; see upstream.ca_file"
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        return "the forward proxy gave no connection; see HTTPS_PROXY, HTTP_PROXY and NO_PROXY"
    return "no connection"
