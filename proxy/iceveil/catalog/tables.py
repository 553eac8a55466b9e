"""Loads tables with the storage access that comes with them, keys or a signer, and makes the proxy's own changes."""

import asyncio
import re
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import orjson

from iceveil import aws
from iceveil.api import Conflict, Json, Resource, Table, Unavailable
from iceveil.catalog.auth import CATALOG_THREADS, CallersToken, CatalogIdentity
from iceveil.catalog.client import Catalog
from iceveil.catalog.listed_names import ANY_AGE, ListedNames
from iceveil.catalog.reply import Reply
from iceveil.catalog.warehouses import Warehouse, Warehouses
from iceveil.memory import SizedCache
from iceveil.source import Source, storage_for
from iceveil.source.storage.locations import parse_address
from iceveil.source.storage.s3 import SignerReply, object_url

T = TypeVar("T")

DELEGATION = "X-Iceberg-Access-Delegation"
SIGNER_ENDPOINT_KEYS = ("signer.endpoint", "s3.signer.endpoint")

_SIGNER_PATH = re.compile(r"(?:^|/)(v1/(?:[^?#]*/)?(?:sign|s3sign/[^/?#]+|s3-sign/[^/?#]+))$")
LARGE_BODY = 1 << 18
_PARSED_BYTES_PER_BYTE = 6
_RENEWAL_TIMEOUT = 30
_CANNOT_DELEGATE = (400, 406)
_DELEGATION_HINTS = {
    403: "Storage access was asked for too, which needs a privilege on the table's data, such as TABLE_READ_DATA",
    **dict.fromkeys(
        (*_CANNOT_DELEGATE, 503),
        "It may be unable to vend storage credentials for this table; see upstream.access_delegation",
    ),
}
_NO_RESTRICTION = {
    ("required-row-filter", b"true"),
    ("required-row-filter", b'{"type":"true"}'),
    ("required-column-projections", b"[]"),
}

_KEY_PREFIXES = ("s3.secret-access-key", "gcs.oauth2.token", "adls.sas-token", "adls.connection-string", "adls.token")


def catalogs_own_config(result: Json) -> dict[str, str]:
    """The reply's `config` without the table's properties, which some catalogs echo and any writer can set."""
    properties = result.get("metadata", {}).get("properties") or {}
    return {key: value for key, value in (result.get("config") or {}).items() if properties.get(key) != value}


def signs_remotely(config: Mapping[str, str]) -> bool:
    """Whether this configuration has a client ask for S3 signatures."""
    return str(config.get("s3.remote-signing-enabled")).lower() == "true" or "s3.signer" in config


def signer_path(catalog_uri: str, warehouse: Warehouse, resource: Resource, result: Json) -> str:
    """Where the catalog signs for a loaded table. It is always called at upstream.uri, whatever host it names."""
    config = {**warehouse.properties, **catalogs_own_config(result)}
    endpoint = next((config[key] for key in SIGNER_ENDPOINT_KEYS if key in config), None)
    if endpoint is None and "remote-signing-config" not in result and "s3.signer.uri" in config:
        endpoint = "v1/aws/s3/sign"
    path = urlsplit(endpoint or "").path.removeprefix(urlsplit(catalog_uri).path)
    match = _SIGNER_PATH.search(path)
    if match and ".." not in match[1] and "/namespaces/" not in match[1]:
        return match[1]
    return warehouse.path_of(resource) + "/sign"


class TableSigner(NamedTuple):
    """Asks for signatures under the identity that loaded the table."""

    catalog: Catalog
    identity: CatalogIdentity
    warehouse: Warehouse
    resource: Resource
    reload: Callable[[], Coroutine[Any, Any, Reply]]
    loop: asyncio.AbstractEventLoop

    def is_offered(self, result: Json) -> bool:
        """Whether a LoadTableResult tells its holder to have requests signed."""
        config = {**self.warehouse.properties, **catalogs_own_config(result)}
        return signs_remotely(config) or "remote-signing-config" in result

    async def ask(self, result: Json, url: str, region: str) -> Reply:
        """The catalog's answer to a request to sign a GET."""
        given = result.get("remote-signing-config") or {}
        body = {"region": region, "uri": url, "method": "GET", "headers": {}}
        body |= {"properties": given["properties"]} if given.get("properties") else {}
        path = signer_path(self.catalog.upstream.uri, self.warehouse, self.resource, result)
        headers = _joined(given.get("headers") or {})
        return await self.catalog.send(self.identity, "POST", path, headers=headers, body=orjson.dumps(body))

    async def sign(self, result: Json, url: str, region: str) -> SignerReply:
        """A signed GET. Raises `Unavailable`."""
        reply = await self.ask(result, url, region)
        # Nessie's signing URLs expire.
        if 400 <= reply.status < 500 and (again := await self.reload()).ok:
            reply = await self.ask(await CATALOG_THREADS.run(again.json), url, region)
        if not reply.ok:
            raise Unavailable(
                f"The catalog refuses to sign a read of this table's files, with {reply.status} "
                f"{reply.refusal().error_type}; let the proxy's login read them, or put keys in upstream.storage"
            )
        match reply.json():
            case {"uri": str(uri), "headers": dict(headers)}:
                return SignerReply(uri, _joined(headers))
        raise Unavailable("The catalog's signer answered with no signed request")


def _joined(headers: Mapping[str, list[str]]) -> dict[str, str]:
    return {name: ",".join(values) for name, values in headers.items()}


class _Head(NamedTuple):
    """The start of a loadTable reply, up to its credentials. It stays the same from one commit to the next."""

    text: bytes
    members: Json

    @classmethod
    def of(cls, body: bytes, result: Json) -> "_Head | None":
        """None if the reply's metadata does not come before its credentials."""
        config = body.find(b'"config"')
        end = body.rfind(b"}") if config < 0 else body.rfind(b",", 0, config)
        rest = _members_after(body, end)
        if rest is None or "metadata" in rest:
            return None
        return cls(body[:end], {key: value for key, value in result.items() if key not in rest})

    def parse(self, reply: Reply) -> Json | None:
        """Parse a reply that starts with this head, at the cost of its credentials alone. None for any other."""
        if reply.start is self.text:
            rest = _members_after(reply.rest, 0)
        else:
            rest = _members_after(reply.body, len(self.text)) if reply.body.startswith(self.text) else None
        return None if rest is None else {**self.members, **rest}


def _members_after(body: bytes, end: int) -> dict[str, Any] | None:
    """The rest of a JSON object. None unless `end` is where the value of one of its own members ends."""
    try:
        members: dict[str, Any] = orjson.loads(b'{"":null' + body[end:])
    except orjson.JSONDecodeError:
        return None
    del members[""]
    return members


class LoadedTable(NamedTuple):
    """A parsed loadTable reply."""

    table: Table
    result: Json
    """The whole LoadTableResult, credentials included."""
    reply: Reply
    signer: TableSigner | None = None
    """Reaches the catalog's signer, which it may not offer, and loads the table again for fresh credentials."""
    head: _Head | None = None
    is_signed_for: bool = False
    """The catalog has signed a read of its files for the identity that loaded it."""

    def encode(self, result: Json) -> tuple[bytes, bytes]:
        """The JSON of a reply made from this one, in two parts. Metadata that it leaves alone is not encoded again."""
        head = self.head
        if result is self.result:
            return self.reply.start, self.reply.rest
        if not head or any(result.get(key, head) is not value for key, value in head.members.items()):
            return b"", orjson.dumps(result, default=dict)
        rest = {key: value for key, value in result.items() if key not in head.members}
        return head.text, b"," + orjson.dumps(rest, default=dict)[1:] if rest else b"}"


async def parse_loaded(reply: Reply, signer: TableSigner | None = None, head: _Head | None = None) -> LoadedTable:
    """Parse a loadTable reply, raising the catalog's refusal if it failed. `head` is that of the table's last reply."""
    result = head.parse(reply) if head else None
    if result is None:
        result = await asyncio.to_thread(reply.json) if len(reply.body) > LARGE_BODY else reply.json()
        head = _Head.of(reply.body, result)
    metadata = result.get("metadata")
    if not isinstance(metadata, dict) or not (metadata.get("schemas") or metadata.get("schema")):
        raise Unavailable("The catalog's answer holds no table metadata")
    restrictions = _restrictions(result.get("read-restrictions"))
    table = Table(metadata, result.get("metadata-location"), restrictions, _field_labels(result))
    return LoadedTable(table, result, reply, signer, head)


def _field_labels(result: Json) -> dict[int, dict[str, str]] | None:
    labels: dict[int, dict[str, str]] = {}
    try:
        for each in (result.get("labels") or {}).get("fields") or ():
            labels.setdefault(int(each["field-id"]), {}).update(each.get("labels") or {})
    except (AttributeError, KeyError, TypeError, ValueError):
        return None  # Only a policy that goes by labels refuses the table for this.
    return labels


class Tables:
    """Loads, creates and commits to tables at the catalog."""

    def __init__(self, catalog: Catalog, warehouses: Warehouses) -> None:
        self._catalog, self._warehouses = catalog, warehouses
        self.listed_names = ListedNames(catalog)
        self._heads: SizedCache[_Head] = SizedCache(lambda head: _PARSED_BYTES_PER_BYTE * len(head.text))

    async def fetch(
        self, identity: CatalogIdentity, warehouse: Warehouse, resource: Resource, headers: Mapping[str, str]
    ) -> LoadedTable | Reply:
        """Load a table with every snapshot, or return the reply that failed. The catalog is asked every time."""
        path = warehouse.path_of(resource)
        send = partial(self._send_load, identity, path, headers)
        known = self._heads.get(path)
        reply = await send(known.text if known and len(known.text) > LARGE_BODY else b"")
        if not reply.ok:
            return reply
        signer = TableSigner(self._catalog, identity, warehouse, resource, send, asyncio.get_running_loop())
        loaded = await parse_loaded(reply, signer, known)
        if loaded.head and loaded.head is not known:
            self._heads.put(path, loaded.head)
        return loaded

    async def _send_load(
        self, identity: CatalogIdentity, path: str, headers: Mapping[str, str], start: bytes = b""
    ) -> Reply:
        for sent in self._ways_to_ask(identity, headers):
            reply = await self._catalog.send(identity, "GET", path, headers=sent, start=start)
            if reply.status not in _CANNOT_DELEGATE:
                break
        hint = DELEGATION in sent and _DELEGATION_HINTS.get(reply.status)
        return reply._replace(hint=hint) if hint else reply

    def asking_for_access(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        """The headers for a load after which the proxy itself reads the table's files."""
        mode = self._catalog.upstream.access_delegation
        return headers if mode == "none" or mode in headers.get(DELEGATION, "") else {**headers, DELEGATION: mode}

    def _ways_to_ask(self, identity: CatalogIdentity, headers: Mapping[str, str]) -> list[Mapping[str, str]]:
        """The headers to try, in order. Gravitino rejects a list of modes, and it and Polaris a mode that they lack."""
        if DELEGATION not in headers:
            return [headers]
        mode = self._catalog.upstream.access_delegation
        plain = {name: value for name, value in headers.items() if name != DELEGATION}
        if mode == "none":
            return [plain]
        ways = [{**plain, DELEGATION: each} for each in dict.fromkeys([headers[DELEGATION], mode])]
        return [*ways] if isinstance(identity, CallersToken) else [*ways, plain]

    def source(self, loaded: LoadedTable) -> Source:
        """The table with the storage settings by which the proxy reads its files."""
        upstream = self._catalog.upstream
        table, result, signer = loaded.table, loaded.result, loaded.signer
        reload = (lambda: _wait(signer.reload(), signer.loop).json()) if signer else None
        storage = storage_for(table, result, upstream.storage, upstream.extra_locations, reload)
        if signer and signer.is_offered(result):
            storage = replace(storage, signer=lambda url, region: _wait(signer.sign(result, url, region), signer.loop))
        return Source(table, storage)

    async def with_signing_checked(self, loaded: LoadedTable) -> LoadedTable:
        """Ask a catalog that vends no keys whether it signs reads for this identity. Offering to is no proof."""
        signer, address = loaded.signer, parse_address(loaded.table.metadata_location or "")
        if not (signer and address and address.scheme == "s3"):
            return loaded
        if vends_access(loaded.result) or not signer.is_offered(loaded.result):
            return loaded
        settings = self.source(loaded).storage.settings
        settings = {**settings, "s3.region": aws.region(settings) or "us-east-1"}
        url = object_url(address.authority, address.path[1:], settings)
        reply = await signer.ask(loaded.result, url, settings["s3.region"])
        if reply.status >= 500:
            raise reply.refusal(quote=False)
        return loaded._replace(is_signed_for=reply.ok and "headers" in reply.json())

    async def load(self, resource: Resource, *, for_reading: bool = False) -> LoadedTable | None:
        """Load a table as the proxy. None if there is no such table."""
        headers = self.asking_for_access({}) if for_reading else {}
        warehouse = await self._warehouse(resource)
        loaded = await self.fetch(self._catalog.own, warehouse, resource, headers)
        if isinstance(loaded, Reply):
            if loaded.status == 404:
                return None
            answer = f"The catalog answered the proxy's own load of {resource} with {loaded.status}"
            raise Unavailable(f"{answer}. {loaded.hint}" if loaded.hint else answer)
        # Otherwise a caller could put a table of their own in its place, under a spelling that nothing guards.
        find = partial(self.listed_names.find, self._catalog.own, warehouse, resource)
        if not (await find(ANY_AGE) or await find(time.monotonic())):
            raise Unavailable(f"The catalog answers to the name {resource}, but lists no such table to the proxy")
        return loaded

    async def create(self, resource: Resource, request: Json) -> Table:
        """Create a table as the proxy, and its namespace if need be."""
        warehouse = await self._warehouse(resource)
        namespace = resource.name[:-1]
        # A refusal here means that it exists, or else shows when the table is created.
        await self._post(warehouse.path("namespaces"), {"namespace": namespace, "properties": {}})
        tables = warehouse.path_of(Resource(namespace, "namespace")) + "/tables"
        return await _changed_table(await self._post(tables, {**request, "name": resource.name[-1]}))

    async def commit(self, resource: Resource, requirements: Sequence[Json], updates: Sequence[Json]) -> Table:
        """Commit to a table as the proxy."""
        path = (await self._warehouse(resource)).path_of(resource)
        identifier = {"namespace": resource.name[:-1], "name": resource.name[-1]}
        body = {"identifier": identifier, "requirements": requirements, "updates": updates}
        return await _changed_table(await self._post(path, body))

    async def _warehouse(self, resource: Resource) -> Warehouse:
        return await self._warehouses.named(resource.warehouse, self._catalog.own)

    async def _post(self, path: str, body: Json) -> Reply:
        encoded = orjson.dumps(body, default=dict)
        return await self._catalog.send(self._catalog.own, "POST", path, body=encoded, is_write=True)


async def _changed_table(reply: Reply) -> Table:
    if reply.status == 409:
        raise Conflict(reply.refusal().message)
    return (await parse_loaded(reply)).table


def _wait(call: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """Run a call to the catalog from a thread that reads files."""
    try:
        return asyncio.run_coroutine_threadsafe(call, loop).result(_RENEWAL_TIMEOUT)
    except (TimeoutError, CancelledError, RuntimeError):
        raise Unavailable("The catalog could not be asked in time") from None


def _restrictions(given: object) -> Json | None:
    """The parts of `read-restrictions` that restrict anything. What is not understood is taken to."""
    if given is None:
        return None
    if not isinstance(given, dict):
        raise Unavailable("The catalog's read-restrictions are not a JSON object")
    return {
        key: value
        for key, value in given.items()
        if value is not None and (key, orjson.dumps(value)) not in _NO_RESTRICTION
    } or None


def vends_access(result: Json) -> bool:
    """Whether a LoadTableResult lets its holder read the table's files."""
    config = catalogs_own_config(result)
    keys = [*config, *(key for entry in result.get("storage-credentials") or () for key in entry.get("config", ()))]
    return any(key.startswith(_KEY_PREFIXES) for key in keys)
