"""The marks by which identity plugins know a credential that is meant for iceveil alone."""

from collections.abc import Mapping

OWN_PREFIX = "iceveil_"
TOKEN_PREFIX = f"{OWN_PREFIX}pat_"
WORKLOAD_HEADERS = ("x-iceveil-workload-identity-provider", "x-snowflake-workload-identity-provider")


def names_workload_provider(headers: Mapping[str, str]) -> bool:
    """Whether the caller says that its credential is a workload's."""
    return WORKLOAD_HEADERS[0] in headers or WORKLOAD_HEADERS[1] in headers
