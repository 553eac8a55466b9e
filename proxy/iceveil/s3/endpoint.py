"""HEAD and GET of governed files. Every other S3 request is refused, with the reason."""

import time
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web
from cachetools import LRUCache, TTLCache

from iceveil.api import Refusal
from iceveil.copies import Copies
from iceveil.gate.gate import Gate
from iceveil.gate.permits import Governed, Passage
from iceveil.gate.storage_keys import StorageKey, open_key
from iceveil.s3 import sigv4
from iceveil.s3.errors import REFUSED_LIST_SIZE, S3Refusal, disguised_refusal, error_response
from iceveil.s3.objects import ObjectResponse
from iceveil.telemetry.audit import Entry, explained


@dataclass(frozen=True, slots=True)
class _Decided:
    permit: Governed | Passage
    entry: Entry
    """That of the request which was decided, and so what a later one would have recorded."""


class S3Endpoint:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._public = urlsplit(gate.settings.base_url)
        self._keys: LRUCache[str, StorageKey] = LRUCache(4096)
        self._decided: TTLCache[str, _Decided] = TTLCache(1024, gate.settings.decision_ttl)

    async def handle(self, request: web.BaseRequest, path: str, entry: Entry) -> web.StreamResponse:
        entry.operation = _operation(request, path)
        key = self._authenticate(request, path, entry)
        permit = await self._permit(key, entry, may_reuse=entry.operation == "GetObject")
        if isinstance(permit, Passage) or permit.binding != key.binding:
            names = ", ".join(permit.verdict.resolution.applied) or "none"
            raise Refusal(f"The policies on {permit.resource} have changed (now: {names}); load the table again")
        if entry.operation in ("PutObject", "DeleteObject"):
            entry.modified, entry.accessed = entry.accessed, []
            raise permit.refusal_to_write()
        prefix = key.location.removeprefix("s3:/") + "/"
        if entry.operation == "ListObjects" or not path.startswith(prefix):
            raise Refusal(f"These keys only read the governed files of {permit.resource}, by name")
        name = path.removeprefix(prefix)
        if is_list := entry.operation == "ReadManifestList":
            entry.properties["snapshot_id"] = Copies.manifest_list_snapshot(name)
            entry.accessed[-1]["columns"] = permit.columns()
        stored = await permit.open(key.copy_id, name)
        if stored is None:
            raise S3Refusal(404, "NoSuchKey", "There is no such governed file, or it has expired; load the table again")
        response = ObjectResponse(request, stored, self._gate.settings.limits.client_timeout)
        entry.is_recorded, entry.once_per = is_list, (key.id, name)
        return response

    def refuse(self, request: web.BaseRequest, refusal: Refusal, entry: Entry) -> web.Response:
        text = explained(refusal, entry.query_id)
        if entry.operation != "ReadManifestList":
            return error_response(refusal, text)
        response = error_response(refusal, text, REFUSED_LIST_SIZE)
        entry.status = response.status
        disguised = disguised_refusal(request, text, is_authorised="snapshot_id" in entry.properties)
        return response if disguised is None else disguised

    def _authenticate(self, request: web.BaseRequest, path: str, entry: Entry) -> StorageKey:
        signature = sigv4.parse_signature(",".join(request.headers.getall("Authorization", ())))
        token = request.headers.get("x-amz-security-token", "")
        key = self._keys.get(token) or open_key(self._gate.sealer, token)
        if key is None or key.id != signature.key_id:
            raise S3Refusal(403, "InvalidAccessKeyId", "Use the keys and session token that came with the table")
        self._keys[token] = key
        # A load balancer may have taken the public path or host off the request.
        readings = [self._as_signed(request, path, host) for host in (request.headers.get("Host"), self._public.netloc)]
        if not any(sigv4.is_signed_with(reading, signature, key.secret) for reading in readings):
            raise S3Refusal(403, "SignatureDoesNotMatch", "The signature is wrong; check the keys and public_url")
        sigv4.check_time(readings[0], signature, time.time())
        entry.principal, entry.properties["storage_key_id"] = key.session.principal, key.id
        if key.expires_at <= time.time():
            entry.outcome = "denied"
            raise S3Refusal(400, "ExpiredToken", "The storage keys have expired; load the table again")
        return key

    def _as_signed(self, request: web.BaseRequest, path: str, host: str | None) -> sigv4.SignedRequest:
        def header(name: str) -> list[str]:
            return [host or ""] if name == "host" else request.headers.getall(name, [])

        return sigv4.SignedRequest(request.method, self._public.path + path, request.raw_path.partition("?")[2], header)

    async def _permit(self, key: StorageKey, entry: Entry, *, may_reuse: bool) -> Governed | Passage:
        entrance = self._gate.entrance
        decided = self._decided.get(key.id) if may_reuse else None
        if decided and decided.permit.caller.policies is entrance.policies:
            # Checked every time, so that a revocation waits for no cache.
            await entrance.identities.check_credential(key.session)
            entry.adopt(decided.entry)
            return decided.permit
        caller = await entrance.admit(entry, key.session, key.place, {})
        permit = await self._gate.read.table(caller, caller.resource(key.table), needs_keys=True)
        self._decided[key.id] = _Decided(permit, Entry().adopt(entry))
        return permit


def _operation(request: web.BaseRequest, path: str) -> str:
    if request.method not in ("GET", "HEAD"):
        return "DeleteObject" if request.method == "DELETE" or "delete" in request.query else "PutObject"
    if not path.strip("/").count("/"):
        return "ListObjects"
    is_list = Copies.manifest_list_snapshot("/".join(path.split("/")[-2:])) is not None
    return "ReadManifestList" if is_list else "GetObject"
