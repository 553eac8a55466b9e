"""The life cycle of a plugin, and the services that the core gives it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from iceveil.api.policy import Dialect, Json, Resource, Table

if TYPE_CHECKING:  # Slow to import, and every command imports this module.
    from aiohttp import ClientSession
    from prometheus_client import Counter, Gauge


class Context(Protocol):
    """The core's services, given to a plugin's `start`. A failed catalog call raises `Refusal`."""

    @property
    def http(self) -> "ClientSession":
        """The shared, pooled HTTP session. It trusts `upstream.ca_file` too, and keeps no cookies."""

    @property
    def catalog_uri(self) -> str:
        """The upstream catalog's URI."""

    @property
    def decision_ttl(self) -> float:
        """For how many seconds a remote answer may be reused."""

    def check_expression(self, sql: str, dialect: Dialect = "iceveil") -> None:
        """Raise `ExpressionError` unless the core can run this SQL."""

    def seal(self, value: bytes) -> str:
        """Encrypt and sign, so that only this plugin, in any replica, can open the result."""

    def unseal(self, sealed: str) -> bytes | None:
        """Decrypt and verify what `seal` returned."""

    def counter(self, name: str, description: str, labels: Sequence[str] = ()) -> "Counter":
        """Return the counter `iceveil_<name>`, made on first use. No label may hold what a caller can make up."""

    def gauge(self, name: str, description: str, labels: Sequence[str] = ()) -> "Gauge":
        """Return a gauge, named as a counter is. With several workers, a scrape shows the highest live value."""

    async def load_table(self, resource: Resource) -> Table | None:
        """Load a table as the proxy, bypassing every policy. Returns None if there is no such table."""

    async def create_table(self, resource: Resource, request: Json) -> Table:
        """Create as the proxy, and the namespace too. `request` is Iceberg's CreateTableRequest without `name`."""

    async def commit_table(self, resource: Resource, requirements: Sequence[Json], updates: Sequence[Json]) -> Table:
        """Commit as the proxy, once and unreviewed. Raises `Conflict` if a requirement fails."""

    async def storage_settings(self, resource: Resource) -> Mapping[str, str]:
        """Return the PyIceberg FileIO settings with which the proxy reaches this table's files."""
