"""Reads what access to storage a catalog has granted in its answer."""

from collections.abc import Mapping

from iceveil.api import Json

SIGNER_ENDPOINT_KEYS = ("signer.endpoint", "s3.signer.endpoint")

_KEY_PREFIXES = ("s3.secret-access-key", "gcs.oauth2.token", "adls.sas-token", "adls.connection-string", "adls.token")


def catalogs_own_config(result: Json) -> dict[str, str]:
    """The reply's `config` without the table's properties, which some catalogs echo and any writer can set."""
    properties = result.get("metadata", {}).get("properties") or {}
    return {key: value for key, value in (result.get("config") or {}).items() if properties.get(key) != value}


def signs_remotely(config: Mapping[str, str]) -> bool:
    return str(config.get("s3.remote-signing-enabled")).lower() == "true" or "s3.signer" in config


def vends_access(result: Json) -> bool:
    """Whether a LoadTableResult lets its holder read the table's files."""
    config = catalogs_own_config(result)
    keys = [*config, *(key for entry in result.get("storage-credentials") or () for key in entry.get("config", ()))]
    return any(key.startswith(_KEY_PREFIXES) for key in keys)
