"""Chooses the FileIO settings for one table: the operator's, and an allow-list of what the catalog vends."""

from collections.abc import Mapping, Sequence

from iceveil.api import Json, Table
from iceveil.source.files import Storage
from iceveil.source.locations import parse_address

_S3_KEYS = ("s3.access-key-id", "s3.secret-access-key", "s3.session-token")
_GCS_KEYS = ("gcs.oauth2.token", "gcs.oauth2.token-expires-at")
_SAS_TOKEN = "adls.sas-token"
# What vended keys replace, so that halves of two identities are never mixed.
_S3_IDENTITY = (*_S3_KEYS, "s3.role-arn", "s3.anonymous", "client.session-token", "client.role-arn")
# The catalog may fill in a group only if the operator set none of it.
_ADDRESS_GROUPS = (("s3.endpoint",), ("s3.region", "client.region"), ("gcs.service.host",))


def storage_for(
    table: Table, load_result: Json, settings: Mapping[str, str], extra_locations: Sequence[str]
) -> Storage:
    """The storage of a table that the catalog has just loaded."""
    location = str(table.metadata.get("location") or "")
    # Catalogs echo table properties into `config`, and anyone who can commit can set those.
    properties = table.metadata.get("properties") or {}
    config = load_result.get("config") or {}
    by_prefix = {
        _spelling(entry["prefix"]): _merge(settings, {**config, **(entry.get("config") or {})}, properties)
        for entry in load_result.get("storage-credentials") or ()
    }
    vended = settings_under(by_prefix, _spelling(location.rstrip("/") + "/"))
    return Storage(vended or _merge(settings, config, properties), (location, *extra_locations), by_prefix)


def settings_under(by_prefix: Mapping[str, Mapping[str, str]], address: str) -> Mapping[str, str] | None:
    """The settings of the longest prefix that an address has."""
    prefix = max(filter(address.startswith, by_prefix), key=len, default=None)
    return None if prefix is None else by_prefix[prefix]


def _spelling(prefix: str) -> str:
    return str(parse_address(prefix) or prefix)


def _merge(settings: Mapping[str, str], config: Json, properties: Json) -> dict[str, str]:
    vended = {key: str(value) for key, value in config.items() if key not in properties and value is not None}
    merged = dict(settings)
    for group in _ADDRESS_GROUPS:
        if not any(key in settings for key in group):
            merged |= {key: vended[key] for key in group if key in vended}
    for keys, needed, replaced in ((_S3_KEYS, _S3_KEYS[:2], _S3_IDENTITY), (_GCS_KEYS, _GCS_KEYS[:1], _GCS_KEYS)):
        if all(key in vended for key in needed):
            merged = {key: value for key, value in merged.items() if key not in replaced}
            merged |= {key: vended[key] for key in keys if key in vended}
    return merged | {key: value for key, value in vended.items() if f"{key}.".startswith(f"{_SAS_TOKEN}.")}
